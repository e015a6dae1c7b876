// The CPU backend, as the ops see it.
#pragma once

#include <functional>

#include "core/job.h"

namespace fused_optim::cpu {

// Calls `work` on up to `wanted` threads at once, and returns when all have ended.
using Threads = void (*)(int64_t wanted, const std::function<void()>& work);

// The instruction set in use: the best that the processor has, or the one that the environment
// variable FUSED_OPTIM_CPU names. Null if that one is unknown or cannot run here.
const char* instruction_set();

void step(Batch& batch, const std::vector<Settings>& settings, const Controls& controls,
          Threads threads);

double sum_of_squares(const std::vector<NormInput>& inputs, Threads threads);

// Converts between float32 states and 8-bit states, rounding to nearest.
struct BlockArrays {
  int64_t size;
  float* values[kMaxStates];
  uint8_t* codes[kMaxStates];
  float* scales[kMaxStates];
};
void pack_blocks(RuleId rule, const BlockArrays& arrays);
void unpack_blocks(RuleId rule, const BlockArrays& arrays);

}  // namespace fused_optim::cpu
