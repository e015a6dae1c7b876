// The CPU backend, as the host sees it.
#pragma once

#include <functional>

#include "core/duplicates.h"
#include "core/matrices.h"

namespace fused_optim::cpu {

// Calls `work` on up to `wanted` threads at once, and returns when all have ended.
using Threads = void (*)(int64_t wanted, const std::function<void()>& work);

enum class InstructionSet { kNone, kBaseline, kAvx2, kAvx512 };

// The instruction set in use: the best that the processor has, or the one that the environment
// variable FUSED_OPTIM_CPU names. None, and a null name, if that one is unknown or cannot run here.
InstructionSet chosen_set();
const char* instruction_set();

void step(Batch& batch, const Controls& controls, Threads threads);

double sum_of_squares(const std::vector<MaskedNormInput>& inputs, Threads threads);

void sum_duplicates(const Duplicates& duplicates, Threads threads);

void move_matrices(const MatrixBatch& matrices, const MatrixOffsets& offsets, bool goes_in,
                   Threads threads);

// A rule's moments as float32 values, and as codes with a scale for every `block_size` of them.
struct BlockArrays {
  int64_t size;
  int64_t block_size;  // at most kBlockSize
  int64_t width;       // a new block begins after so many
  float* values[kMostMoments];
  uint8_t* codes[kMostMoments];
  float* scales[kMostMoments];
};

// Packs the values, rounding to nearest, or unpacks the codes.
void convert_blocks(MomentKinds kinds, const BlockArrays& arrays, bool packs);

}  // namespace fused_optim::cpu
