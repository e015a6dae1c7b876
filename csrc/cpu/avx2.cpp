#ifdef __x86_64__
#define FO_TARGET __attribute__((target("avx2")))
#define FO_PREFETCHES_DENSE false  // a burst of prefetches costs Zen 3 a quarter of its speed
#include "traversals.h"

const fused_optim::cpu::Kernels fused_optim::cpu::kAvx2 = kKernels;
#endif
