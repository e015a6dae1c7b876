#ifdef __x86_64__
#define FO_TARGET __attribute__((target("avx2")))
#include "traversals.h"

const fused_optim::cpu::Kernels fused_optim::cpu::kAvx2 = kKernels;
#endif
