#include "backends.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/backend.h"
#ifdef CUDA_KERNEL
#include "cuda/backend.h"
#endif

namespace fused_optim::host {
namespace {

void torch_threads(int64_t wanted, const std::function<void()>& work) {
  if (wanted == 1) return work();
  const auto call = [](int64_t, int64_t, void* work) {
    (*static_cast<const std::function<void()>*>(work))();
  };
  check(torch_parallel_for(0, wanted, 1, call, const_cast<std::function<void()>*>(&work)),
        "start its threads");
}

#ifdef CUDA_KERNEL
void* current_stream(Device device) {
  void* stream = nullptr;
  check(aoti_torch_get_current_cuda_stream(device.index, &stream), "give the current stream");
  return stream;
}

// Makes the device current for `work`, which returns a cuda::Error.
template <class Work>
void on_gpu(Device device, Work work) {
  CUDAGuardHandle handle = nullptr;
  check(aoti_torch_create_cuda_guard(device.index, &handle), "select a GPU");
  const std::unique_ptr<CUDAGuardOpaque, AOTITorchError (*)(CUDAGuardHandle)> guard(
      handle, aoti_torch_delete_cuda_guard);
  const cuda::Error error = work();
  if (!error.empty()) throw Error{device.name() + ": " + error};
}
#endif

}  // namespace

void require_backend(Device device) {
  if (device.is_cpu() && !cpu::instruction_set()) {
    Label{"FUSED_OPTIM_CPU"}.refuse("baseline, or avx2 or avx512 on a processor that has it",
                                    std::getenv("FUSED_OPTIM_CPU"));
  }
#ifdef CUDA_KERNEL
  if (!device.is_cpu()) on_gpu(device, cuda::check_device);
#endif
}

bool is_capturing([[maybe_unused]] Device device) {
  bool capturing = false;
#ifdef CUDA_KERNEL
  if (!device.is_cpu()) {
    on_gpu(device, [&] {
      capturing = cuda::is_capturing(current_stream(device));
      return cuda::Error();
    });
  }
#endif
  return capturing;
}

Workspace step_workspace([[maybe_unused]] Device device, [[maybe_unused]] size_t most_jobs,
                         [[maybe_unused]] int64_t measured, [[maybe_unused]] bool some_travel) {
#ifdef CUDA_KERNEL
  if (!device.is_cpu()) {
    return {allocate_bytes(cuda::step_workspace_bytes(most_jobs, measured), device),
            some_travel ? allocate_bytes(cuda::slots_bytes(), device) : nullptr};
  }
#endif
  return {};
}

void run_batch(Device device, Batch& batch, const Controls& controls,
               [[maybe_unused]] const Workspace& workspace) {
  if (device.is_cpu()) return cpu::step(batch, controls, torch_threads);
#ifdef CUDA_KERNEL
  on_gpu(device, [&] {
    const cuda::Queue queue{current_stream(device), data_of(workspace.table)};
    const auto is_offloaded = [](const Job& job) { return job.state_on_host || job.grad_on_host; };
    if (std::ranges::none_of(batch.jobs, is_offloaded)) {
      return cuda::step(batch, controls, queue);
    }
    void* slots = workspace.slots ? data_of(workspace.slots) : nullptr;
    return cuda::step_offloaded(batch, controls, queue, slots);
  });
#endif
}

void run_sort([[maybe_unused]] Device gpu, [[maybe_unused]] const int64_t* rows,
              [[maybe_unused]] int count, [[maybe_unused]] int64_t* sorted,
              [[maybe_unused]] int64_t* order) {
#ifdef CUDA_KERNEL
  on_gpu(gpu, [&] { return cuda::sort_rows(rows, count, sorted, order, current_stream(gpu)); });
#endif
}

void run_duplicates(Device device, const Duplicates& duplicates) {
  if (device.is_cpu()) return cpu::sum_duplicates(duplicates, torch_threads);
#ifdef CUDA_KERNEL
  on_gpu(device, [&] { return cuda::sum_duplicates(duplicates, current_stream(device)); });
#endif
}

void run_matrices(Device device, const MatrixBatch& matrices, const MatrixOffsets& offsets,
                  bool goes_in) {
  if (device.is_cpu()) return cpu::move_matrices(matrices, offsets, goes_in, torch_threads);
#ifdef CUDA_KERNEL
  on_gpu(device,
         [&] { return cuda::move_matrices(matrices, offsets, goes_in, current_stream(device)); });
#endif
}

void run_symmetric([[maybe_unused]] Device gpu, [[maybe_unused]] const SymmetricProduct& product) {
#ifdef CUDA_KERNEL
  on_gpu(gpu, [&] { return cuda::multiply_symmetric(product, current_stream(gpu)); });
#else
  throw Error{"this build has no CUDA kernels"};
#endif
}

void* pin([[maybe_unused]] Device gpu, [[maybe_unused]] void* memory,
          [[maybe_unused]] int64_t bytes) {
#ifdef CUDA_KERNEL
  void* on_device = nullptr;
  on_gpu(gpu, [&] { return cuda::pin(memory, bytes, on_device); });
  return on_device;
#else
  throw Error{"this build has no CUDA kernels"};
#endif
}

void unpin([[maybe_unused]] Device gpu, [[maybe_unused]] void* memory) {
#ifdef CUDA_KERNEL
  on_gpu(gpu, [&] { return cuda::unpin(memory); });
#endif
}

bool is_pinned([[maybe_unused]] Device gpu, [[maybe_unused]] const Tensor& tensor) {
  bool pinned = false;
#ifdef CUDA_KERNEL
  on_gpu(gpu, [&] {
    pinned = cuda::is_pinned(tensor.data) && cuda::is_pinned(tensor.data + tensor.extent - 1);
    return cuda::Error();
  });
#endif
  return pinned;
}

void run_norm(Device device, const std::vector<MaskedNormInput>& inputs, const NormOutput& output) {
  if (device.is_cpu()) return output.write(cpu::sum_of_squares(inputs, torch_threads));
#ifdef CUDA_KERNEL
  const Handle workspace = allocate_bytes(cuda::norm_workspace_bytes(inputs), device);
  on_gpu(device,
         [&] { return cuda::norm(inputs, output, {current_stream(device), data_of(workspace)}); });
#endif
}

}  // namespace fused_optim::host
