// What the kernels of the row traversal share.
#pragma once

#include "core/row_tiles.h"
#include "core/rules.h"
#include "table.cuh"

#ifndef T_ROW_THREADS
#define T_ROW_THREADS 256
#endif
#ifndef T_WORDS
#define T_WORDS 1
#endif
#ifndef T_ROW_RES
#define T_ROW_RES 1024
#endif

namespace fused_optim::cuda {

constexpr int kRowThreads = T_ROW_THREADS;
constexpr int kRowTileElements = kRowThreads * 32 * T_WORDS;
using Tiles = RowTiles<kRowTileElements>;

// Division of a tile's element number by its width, as a multiplication.
struct Divider {
  uint32_t inverse;
  __device__ explicit Divider(int divisor) : inverse(0x7fffffffu / divisor + 1) {}
  __device__ int operator()(int dividend) const { return __umulhi(2 * dividend, inverse); }
  static_assert(kRowTileElements <= 1 << 15, "exact while dividend * divisor < 2^31");
};

// Reserves `wanted` places in a block's list and returns the first. The whole warp must call it.
// Warps append in any order; no result depends on it.
__device__ __forceinline__ int reserve(int& length, int wanted) {
  const int lane = threadIdx.x % kWarp;
  int end = wanted;
  FO_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += before;
  }
  const int start = lane == kWarp - 1 ? atomicAdd(&length, end) : 0;
  return __shfl_sync(kAllLanes, start, kWarp - 1) + end - wanted;
}

using RowKernel = void (*)(Table);

// For dense gradients and one step counter per tensor.
RowKernel masked_kernel(FormatId format);

}  // namespace fused_optim::cuda
