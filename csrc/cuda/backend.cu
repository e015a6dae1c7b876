// Splits a batch into launches, and says whether a device can run them.
#include "table.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int64_t kMaxBlocks = 0x7fffffff;

__global__ void probe() {}

}  // namespace

Error check_device() {
  // Only a success is remembered, and a device does not stop being able to run a binary.
  thread_local uint64_t checked_devices = 0;
  int device = 0;
  cudaError_t error = cudaGetDevice(&device);
  const uint64_t device_bit = device < 64 ? uint64_t(1) << device : 0;
  if (error == cudaSuccess && (checked_devices & device_bit)) return {};

  cudaFuncAttributes attributes;
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, probe);
  if (error == cudaSuccess) {
    checked_devices |= device_bit;
    return {};
  }
  int major = 0, minor = 0, driver = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  cudaDriverGetVersion(&driver);
  cudaGetLastError();
  const auto dotted = [](int a, int b) { return std::to_string(a) + "." + std::to_string(b); };
  return "this build of fused-optim (CUDA " +
         dotted(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10) +
         ") cannot run on a GPU of compute capability " + dotted(major, minor) +
         " with a driver for CUDA " + dotted(driver / 1000, driver % 1000 / 10) +
         ". It needs a driver of at least its own major version, and a capability that its "
         "metadata.json lists. " +
         describe(error);
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

int64_t step_workspace_bytes(size_t jobs) {
  return sizeof(TaskIndex) + smaller<size_t>(jobs, kMaxTasks) * sizeof(Task);
}

Error step(Batch& batch, const std::vector<Settings>& settings, const Controls& controls,
           Queue queue) {
  const int64_t tile_elements = batch.by_rows ? 0 : dense_tile_elements(batch);
  auto* index = static_cast<TaskIndex*>(queue.workspace);
  // Launches share the workspace; the stream keeps them in order.
  Table table{index, reinterpret_cast<Task*>(index + 1), 0};

  for (size_t first = 0; first < batch.jobs.size(); first += table.count) {
    int64_t tiles = 0;
    for (table.count = 0; table.count < kMaxTasks && first + table.count < batch.jobs.size();
         ++table.count) {
      Job& job = batch.jobs[first + table.count];
      const int64_t more = batch.by_rows ? count_row_tiles(job) : ceil_div(job.size, tile_elements);
      job.first_tile = uint32_t(tiles);
      tiles += more;
    }
    // Over 2^40 elements, more than any GPU holds.
    if (tiles > kMaxBlocks) return "too many elements for one launch";

    cudaError_t error =
        fill_table(table, batch, &batch.jobs[first], settings, controls, queue.stream);
    if (error == cudaSuccess) {
      error = (batch.by_rows ? launch_rows : launch_dense)(batch, table, tiles, queue.stream);
    }
    if (error != cudaSuccess) return describe(error);
  }
  return {};
}

}  // namespace fused_optim::cuda
