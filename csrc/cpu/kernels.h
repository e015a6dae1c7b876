// The entry points that are compiled once for each instruction set.
#pragma once

#include "tiles.h"

namespace fused_optim::cpu {

// Steps one tile. `plan` is the PlanFor its kernel.
using TileKernel = void (*)(const Job& job, const void* plan, int64_t tile);

struct Kernels {
  TileKernel (*find)(KernelId id);
  double (*sum_of_squares)(const MaskedNormInput& input, int64_t tile);
};

extern const Kernels kBaseline;
#ifdef __x86_64__
extern const Kernels kAvx2;
extern const Kernels kAvx512;
#endif

}  // namespace fused_optim::cpu
