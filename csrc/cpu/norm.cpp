// The sum of the squares of many gradients.
#include <numeric>
#include <utility>

#include "instruction_sets.h"
#include "memory.h"
#include "tile_queue.h"

namespace fused_optim::cpu {
namespace {

// Fills `run` with the elements from `first` on, where hidden ones are zero. False if all are.
template <class Bits>
FO_INLINE bool gather_visible(const MaskedNormInput& input, int64_t first, LoopIndex count,
                              Bits* run) {
  bool is_any_visible = false;
  int64_t row = first / input.width;
  for (int64_t start = row * input.width - first; start < count; start += input.width, ++row) {
    if (!input.mask[row]) continue;
    if (!std::exchange(is_any_visible, true)) std::fill_n(run, count, Bits(0));
    const Bits* from = static_cast<const Bits*>(input.data) + input.strides.at(row, 0);
    for (int64_t i = larger<int64_t>(start, 0); i < smaller<int64_t>(start + input.width, count);
         ++i) {
      run[i] = from[(i - start) * input.strides.column];
    }
  }
  return is_any_visible;
}

// The order of the additions is written out, so every instruction set gives the same bits.
template <class Storage, class Real>
FO_INLINE void sum_tile(const MaskedNormInput& input, int64_t tile, double& total) {
  constexpr LoopIndex kLanes = 64, kRun = 16 * kLanes;
  using Bits = typename Storage::Bits;
  const LoopIndex count = smaller(kTileElements, input.size - tile * kTileElements);
  double totals[kLanes] = {};
  for (LoopIndex run = 0; run < count; run += kRun) {
    const int64_t start = tile * kTileElements + run;
    const LoopIndex length = smaller(kRun, count - run);
    Bits visible[kRun];
    if (input.mask && !gather_visible(input, start, length, visible)) continue;
    const Bits* data = input.mask ? visible : static_cast<const Bits*>(input.data) + start;
    Real sums[kLanes] = {};
    for (LoopIndex first = 0; first < length; first += kLanes) {
      prefetch<kFirstLevel>(data, first + kRun, kLanes);
      const LoopIndex lanes = smaller(kLanes, length - first);
      FO_INDEPENDENT
      for (LoopIndex lane = 0; lane < lanes; ++lane) {
        const Real value = Storage::load(data[first + lane]);
        sums[lane] += value * value;
      }
    }
    for (LoopIndex lane = 0; lane < kLanes; ++lane) totals[lane] += sums[lane];
  }
  total = 0;
  for (double lane_total : totals) total += lane_total;
}

template <class Storage, class Real>
double sum_in(const MaskedNormInput& input, int64_t tile) {
  double sum;
  with_chosen_set([]<class Set>(Set) { return compiled<Set, sum_tile<Storage, Real>>; })(input,
                                                                                         tile, sum);
  return sum;
}

// Squares can overflow float32 where their root does not. Such a tile is summed again in double.
template <class Storage>
double sum_without_overflow(const MaskedNormInput& input, int64_t tile) {
  const double sum = sum_in<Storage, float>(input, tile);
  return sum == INFINITY ? sum_in<Storage, double>(input, tile) : sum;
}

double sum_of_tile(const MaskedNormInput& input, int64_t tile) {
  if (input.storage == StorageId::kFloat64) return sum_in<Float64, double>(input, tile);
  if (input.storage == StorageId::kFloat32) return sum_without_overflow<Float32>(input, tile);
  if (input.storage == StorageId::kFloat16) return sum_in<Float16, float>(input, tile);
  return sum_without_overflow<BFloat16>(input, tile);
}

}  // namespace

double sum_of_squares(const std::vector<MaskedNormInput>& inputs, Threads threads) {
  TileQueue queue;
  for (const NormInput& input : inputs) queue.add(ceil_div(input.size, kTileElements), input.size);
  // A sum per tile, added in order, does not depend on which thread took which.
  std::vector<double> sums(queue.size());
  queue.run(threads, [&](size_t i, int64_t tile, int64_t number) {
    sums[number] = sum_of_tile(inputs[i], tile);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace fused_optim::cpu
