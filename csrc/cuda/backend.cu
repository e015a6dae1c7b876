// Splits a batch into launches, says whether a device can run them, and pins memory.
#include "table.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int64_t kMaxBlocks = 0x7fffffff;

__global__ void probe() {}

// At the memory's peak, for each multiprocessor: 13 on an H100, and 18 on an H200.
double bytes_per_cycle() {
  int device = 0;
  cudaGetDevice(&device);
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 1;
    cudaDeviceGetAttribute(&value, attribute, device);
    return double(value);
  };
  const double bits = 2 * ask(cudaDevAttrMemoryClockRate) * ask(cudaDevAttrGlobalMemoryBusWidth);
  return bits / 8 / (ask(cudaDevAttrClockRate) * ask(cudaDevAttrMultiProcessorCount));
}

}  // namespace

bool has_fast_memory() {
  static const bool is_fast = bytes_per_cycle() > 16;
  return is_fast;
}

Error check_device() {
  // Only a success is remembered, and a device does not stop being able to run a binary.
  thread_local uint64_t checked_devices = 0;
  int device = 0;
  cudaError_t error = cudaGetDevice(&device);
  const uint64_t device_bit = device < 64 ? uint64_t(1) << device : 0;
  if (error == cudaSuccess && (checked_devices & device_bit)) return {};

  int driver = 0;
  cudaDriverGetVersion(&driver);
  const auto dotted = [](int a, int b) { return std::to_string(a) + "." + std::to_string(b); };
  const auto version = [&](int number) { return dotted(number / 1000, number % 1000 / 10); };
  // An older driver runs the probe, which has no arguments, and then refuses a step's.
  if (driver < kOldestDriver) {
    return "fused-optim needs a driver for CUDA " + version(kOldestDriver) +
           " or newer (release 530), but this one is for CUDA " + version(driver);
  }

  cudaFuncAttributes attributes;
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, probe);
  if (error == cudaSuccess) {
    checked_devices |= device_bit;
    return {};
  }
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return "this build of fused-optim (CUDA " + version(CUDART_VERSION) +
         ") cannot run on a GPU of compute capability " + dotted(major, minor) +
         " with a driver for CUDA " + version(driver) +
         ". It needs a driver of at least its own major version, and a capability that its "
         "metadata.json lists. " +
         describe(error);
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

Error pin(void* memory, int64_t bytes, void*& on_device) {
  const cudaError_t error =
      cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
  return describe(error == cudaSuccess ? cudaHostGetDevicePointer(&on_device, memory, 0) : error);
}

Error unpin(void* memory) {
  const cudaError_t error = cudaDeviceSynchronize();
  return describe(error == cudaSuccess ? cudaHostUnregister(memory) : error);
}

bool is_pinned(const void* address) {
  cudaPointerAttributes attributes;
  return describe(cudaPointerGetAttributes(&attributes, address)).empty() &&
         attributes.type == cudaMemoryTypeHost && attributes.devicePointer;
}

int64_t step_workspace_bytes(size_t jobs, int64_t measured) {
  const int64_t tasks = smaller<size_t>(jobs, kMaxTasks);
  const int64_t blocks = measured > 0 ? measured / kMeasuredElements + tasks : 0;
  return sizeof(TaskIndex) + tasks * sizeof(Task) + blocks * kMostSums * sizeof(double);
}

Error step(Batch& batch, const Controls& controls, Queue queue) {
  const Launches launches = launch_finders[batch.kernel.rule](batch.kernel);
  auto* index = static_cast<TaskIndex*>(queue.workspace);
  Task* tasks = reinterpret_cast<Task*>(index + 1);
  // Launches share the workspace; the stream keeps them in order.
  Table table{index, tasks,
              reinterpret_cast<double*>(tasks + smaller<size_t>(batch.jobs.size(), kMaxTasks)), 0};

  for (size_t first = 0; first < batch.jobs.size(); first += table.count) {
    int64_t tiles = 0;
    for (table.count = 0; table.count < kMaxTasks && first + table.count < batch.jobs.size();
         ++table.count) {
      Job& job = batch.jobs[first + table.count];
      job.first_tile = uint32_t(tiles);
      tiles += launches.count_blocks(job);
    }
    // Over 2^40 elements, more than any GPU holds.
    if (tiles > kMaxBlocks) return "too many elements for one launch";

    cudaError_t error = fill_table(table, batch, first, controls, launches.plans, queue.stream);
    if (error == cudaSuccess) error = launches.run(batch, table, tiles, queue.stream);
    if (error != cudaSuccess) return describe(error);
  }
  return {};
}

}  // namespace fused_optim::cuda
