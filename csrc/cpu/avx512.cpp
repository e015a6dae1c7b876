#ifdef __x86_64__
#define FO_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define FO_PREFETCHES_DENSE true  // it helps on Zen 4 and Xeons, and costs nothing on Zen 5
#include "traversals.h"

const fused_optim::cpu::Kernels fused_optim::cpu::kAvx512 = kKernels;
#endif
