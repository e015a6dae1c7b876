#ifdef __x86_64__
#define FO_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#include "traversals.h"

const fused_optim::cpu::Kernels fused_optim::cpu::kAvx512 = kKernels;
#endif
