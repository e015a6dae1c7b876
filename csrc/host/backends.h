// Runs work on the backend of a device: torch's threads on the CPU, the current stream on a GPU.
#pragma once

#include "core/duplicates.h"
#include "core/matrices.h"
#include "tensor.h"

namespace fused_optim::host {

// Fails if this build cannot run on the device.
void require_backend(Device device);

// Whether work for the device is being recorded into a CUDA graph.
bool is_capturing(Device device);

// What a GPU's step needs beside its tensors. The slots are for jobs that travel.
struct Workspace {
  Handle table, slots;
};
Workspace step_workspace(Device device, size_t most_jobs, int64_t measured, bool some_travel);

void run_batch(Device device, Batch& batch, const Controls& controls, const Workspace& workspace);

void run_norm(Device device, const std::vector<MaskedNormInput>& inputs, const NormOutput& output);

void run_sort(Device gpu, const int64_t* rows, int count, int64_t* sorted, int64_t* order);

void run_duplicates(Device device, const Duplicates& duplicates);

void run_matrices(Device device, const MatrixBatch& matrices, const MatrixOffsets& offsets,
                  bool goes_in);

void run_symmetric(Device gpu, const SymmetricProduct& product);

// Lets a GPU's kernels reach host memory, at the address that it gives. Unpinning waits for that
// GPU.
void* pin(Device gpu, void* memory, int64_t bytes);
void unpin(Device gpu, void* memory);
bool is_pinned(Device gpu, const Tensor& tensor);

}  // namespace fused_optim::host
