#define FO_TARGET
#include "traversals.h"

const fused_optim::cpu::Kernels fused_optim::cpu::kBaseline = kKernels;
