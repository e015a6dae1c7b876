// What all kernels share: launching, the sizes of their arguments, and a block's sum.
#pragma once

#include <cuda_runtime.h>

#include "backend.h"

namespace fused_optim::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// Threads on a multiprocessor at once. More leave too few registers, and 7.5 holds only 1,024.
#if __CUDA_ARCH__ == 750
constexpr int kMostResident = 1024;
#else
constexpr int kMostResident = 1152;
#endif

// What a kernel's arguments may take together, from CUDA 12.1 on.
constexpr size_t kArgumentBytes = 32764;
constexpr int kOldestDriver = 12010;

// A launch copies all of its argument space, used or not, so tables come in several sizes.
template <class Visitor>
cudaError_t visit_argument_size(size_t bytes, Visitor visitor) {
  if (bytes <= 4096) return visitor(std::integral_constant<size_t, 4096>{});
  if (bytes <= 12288) return visitor(std::integral_constant<size_t, 12288>{});
  return visitor(std::integral_constant<size_t, kArgumentBytes>{});
}

// Whether the GPU's memory is fast for its multiprocessors, as an H200's is and an H100's is not.
// It changes no result, so the first GPU that is asked answers for all.
bool has_fast_memory();

// Asks for the 64-byte sector at this address.
__device__ __forceinline__ void prefetch_sector(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
constexpr int kSectorBytes = 64;

// In a fixed order. The first lane gets the sum.
template <class Number>
__device__ Number sum_over_warp(Number value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_down_sync(kAllLanes, value, distance);
  }
  return value;
}

// In a fixed order. Every thread gets the sum. A second call needs a barrier before it.
template <int Threads>
__device__ double sum_over_block(double value) {
  __shared__ double warp_sums[Threads / kWarp];
  value = sum_over_warp(value);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  double sum = warp_sums[0];
  for (int warp = 1; warp < Threads / kWarp; ++warp) sum += warp_sums[warp];
  return sum;
}

// Unlike <<<>>> with cudaGetLastError, this cannot report an error that other code left behind.
template <int SharedBytes = 0, class... Args>
cudaError_t launch(void (*kernel)(Args...), unsigned blocks, unsigned threads, void* stream,
                   const Args&... args) {
  if (blocks == 0) return cudaSuccess;
  void* pointers[] = {const_cast<Args*>(&args)...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                          pointers, SharedBytes, static_cast<cudaStream_t>(stream));
}

// It also clears the error. torch may share our CUDA runtime, and would report it again as its own.
inline Error describe(cudaError_t error) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();
  return Error("CUDA error: ") + cudaGetErrorString(error);
}

}  // namespace fused_optim::cuda
