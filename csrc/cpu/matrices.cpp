// Norms and casts around Muon's iteration. Its products take far longer, so these are plain loops.
#include <numeric>

#include "backend.h"
#include "tile_queue.h"

namespace fused_optim::cpu {
namespace {

template <class From, class To>
void rescale(const void* from, void* to, int64_t begin, int64_t end, float root) {
  FO_INDEPENDENT
  for (int64_t i = begin; i < end; ++i) {
    static_cast<typename To::Bits*>(to)[i] =
        rescaled<From, To>(static_cast<const typename From::Bits*>(from)[i], root);
  }
}

template <class From>
void rescale_lines(const LineFactors factors, int64_t matrix, const void* from, uint16_t* to,
                   int64_t begin, int64_t end, float root) {
  for (int64_t row = begin / factors.width, first; (first = row * factors.width) < end; ++row) {
    for (int64_t i = larger(begin, first); i < smaller(end, first + factors.width); ++i) {
      to[i] = rescaled<From, BFloat16>(static_cast<const typename From::Bits*>(from)[i], root,
                                       factors.at(matrix, row, i - first));
    }
  }
}

double sum_squares(const uint16_t* values, int64_t begin, int64_t end) {
  constexpr int kLanes = 8;
  double sums[kLanes] = {};
  for (; end - begin >= kLanes; begin += kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += square_of_bfloat16(values[begin + i]);
  }
  for (; begin < end; ++begin) sums[0] += square_of_bfloat16(values[begin]);
  return std::accumulate(sums, sums + kLanes, 0.0);
}

template <class Storage>
void move(const MatrixBatch& matrices, const MatrixOffsets& offsets, bool goes_in,
          Threads threads) {
  const int64_t size = matrices.size, part_size = matrices.part_size();
  TileQueue queue;
  for (size_t i = 0; i < offsets.size(); ++i) queue.add(matrices.parts(), size);
  const auto end_of = [&](int64_t part) { return smaller((part + 1) * part_size, size); };

  if (goes_in) {
    queue.run(threads, [&](size_t i, int64_t part, int64_t) {
      matrices.sums[i * kMostMatrixParts + part] =
          sum_squares(matrices.directions + offsets[i], part * part_size, end_of(part));
    });
  }
  queue.run(threads, [&](size_t i, int64_t part, int64_t) {
    const double* sums = matrices.sums + i * kMostMatrixParts;
    const double norm = sqrt(std::accumulate(sums, sums + matrices.parts(), 0.0));
    uint16_t* direction = matrices.directions + offsets[i];
    void* slot = static_cast<typename Storage::Bits*>(matrices.batch) + i * size;
    if (goes_in) {
      rescale<BFloat16, Storage>(direction, slot, part * part_size, end_of(part),
                                 matrices.scaling.root_going_in(norm));
    } else if (matrices.factors.values) {
      rescale_lines<Storage>(matrices.factors, i, slot, direction, part * part_size, end_of(part),
                             matrices.scaling.root_coming_out(norm));
    } else {
      rescale<Storage, BFloat16>(slot, direction, part * part_size, end_of(part),
                                 matrices.scaling.root_coming_out(norm));
    }
  });
}

}  // namespace

void move_matrices(const MatrixBatch& matrices, const MatrixOffsets& offsets, bool goes_in,
                   Threads threads) {
  (matrices.is_half ? move<Float16> : move<Float32>)(matrices, offsets, goes_in, threads);
}

}  // namespace fused_optim::cpu
