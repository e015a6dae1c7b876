#define FO_TARGET
#define FO_PREFETCHES_DENSE false
#include "traversals.h"

const fused_optim::cpu::Kernels fused_optim::cpu::kBaseline = kKernels;
