// The CUDA backend, as the host sees it. All calls use the current device and only enqueue work.
#pragma once

#include <string>

#include "core/duplicates.h"
#include "core/matrices.h"

namespace fused_optim::cuda {

struct Queue {
  void* stream;
  void* workspace;
};

// Empty on success.
using Error = std::string;

// Fails if the GPU or its driver cannot run this build.
Error check_device();

bool is_capturing(void* stream);

// For batches of so many jobs, whose Measure stages have so many elements.
int64_t step_workspace_bytes(size_t jobs, int64_t measured);
Error step(Batch& batch, const Controls& controls, Queue queue);

// The same, where some jobs have arrays on the host. If none travels, it needs no slots.
int64_t slots_bytes();
Error step_offloaded(const Batch& batch, const Controls& controls, Queue queue, void* slots);

int64_t norm_workspace_bytes(const std::vector<MaskedNormInput>& inputs);
Error norm(const std::vector<MaskedNormInput>& inputs, const NormOutput& output, Queue queue);

// A stable sort, for a few thousand rows. `order` gets the place that each came from.
Error sort_rows(const int64_t* rows, int count, int64_t* sorted, int64_t* order, void* stream);
Error sum_duplicates(const Duplicates& duplicates, void* stream);

Error move_matrices(const MatrixBatch& matrices, const MatrixOffsets& offsets, bool goes_in,
                    void* stream);

// Only for capability 9.0. Both sizes of the operands are multiples of 8.
Error multiply_symmetric(const SymmetricProduct& product, void* stream);

// Lets kernels and copy engines reach host memory, the former at `on_device`. Unpinning waits for
// the device.
Error pin(void* memory, int64_t bytes, void*& on_device);
Error unpin(void* memory);
bool is_pinned(const void* address);

}  // namespace fused_optim::cuda
