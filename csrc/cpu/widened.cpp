// The traversals of the formats that are widened to float32, and the average. No rule adds to them.
#include "widened.h"

#include "core/average.h"
#include "core/slices.h"
#include "visible_rows.h"

namespace fused_optim::cpu {
namespace {

template <class Set>
FO_INLINE void widen_span(const Job& job, const AnyPlan& plan, SpanKernel kernel, MomentKinds kinds,
                          int64_t start, int64_t end, void* out) {
  Widened widened(job, plan.as<PlanHead>(), kinds);
  const auto before = array_bytes(job, start), lengths = array_bytes(job, kWidenedElements);
  char* arrays[kCopy + 1];
  for (int array = 0; array <= kCopy; ++array)
    arrays[array] = job.array<char>(array) + before[array];
  for (int64_t first = start;;) {
    const LoopIndex count = smaller(kWidenedElements, end - first);
    for (int array = 0; Set::kPrefetches && array <= kCopy; ++array) {
      const bool is_narrow = job.element_bytes(array) < 4;  // the kernel asks for the others
      if (is_narrow) prefetch(arrays[array], lengths[array], lengths[array]);
    }
    widened.load(arrays, count);
    widened.wide.first_element = job.first_element + first;
    kernel(widened.wide, plan, 0, count, out);
    if (!only_sums(job.stage)) {
      for (LoopIndex i = 0; i < count; ++i) widened.indices[i] = uint32_t(first + i);
      widened.store(arrays, count);
    }
    if ((first += count) == end) return;
    for (int array = 0; array <= kCopy; ++array) arrays[array] += lengths[array];
  }
}

// Neighbouring elements of one row, and where they lie among those that were gathered. With 8-bit
// states they are a block.
struct Piece {
  SpanStart start;
  int64_t row, column;
  int first, count;
};

// Gathers pieces of visible rows until there are enough to widen, steps them, and puts them back.
class GatheredRows {
 public:
  FO_INLINE GatheredRows(const Job& job, const AnyPlan& plan, RowKernel kernel, MomentKinds kinds)
      : job_(job), plan_(plan), kernel_(kernel), widened_(job, plan.as<PlanHead>(), kinds) {
    widened_.block_lengths = lengths_;
  }

  FO_INLINE bool has_room(int count) const { return used_ + count <= kWidenedElements; }

  FO_INLINE void add(SpanStart start, int64_t row, int64_t column, int count) {
    lengths_[count_] = uint8_t(count);
    pieces_[count_++] = {start, row, column, used_, count};
    used_ += count;
  }

  FO_INLINE void step() {
    char* arrays[kCopy + 1] = {};
    for (int array = 0; array <= kResidual; ++array) arrays[array] = move(array, false);
    widened_.load(arrays, used_);
    for (const Piece& piece : std::span(pieces_, count_)) {
      kernel_(widened_.wide, plan_, piece.first, piece.count, piece.row, piece.column);
      for (LoopIndex i = 0; i < piece.count; ++i) {
        widened_.indices[piece.first + i] = uint32_t(piece.start.element + i);
      }
    }
    widened_.store(arrays, used_);
    for (int array = 0; array <= kResidual; ++array) {
      if (array != kGrad || plan_.as<PlanHead>().writes_grad) move(array, true);
    }
    used_ = count_ = 0;
  }

 private:
  // Gives the gathered array.
  FO_INLINE char* move(int array, bool goes_back) {
    if (array >= kScale && array < kResidual) return move_scales(array, goes_back);
    const int64_t bytes = job_.arrays[array] ? job_.element_bytes(array) : 0;
    if (bytes == 0) return nullptr;
    char* gathered = gathered_[array == kResidual ? kScale : array];
    const auto place = array == kWeight ? &SpanStart::weight
                       : array == kGrad ? &SpanStart::grad
                                        : &SpanStart::state;
    const int64_t stride = (array == kWeight ? job_.weight_strides
                            : array == kGrad ? job_.grad_strides
                                             : job_.state_strides)
                               .column;
    for (const Piece& piece : std::span(pieces_, count_)) {
      char *home = job_.array<char>(array) + piece.start.*place * bytes,
           *own = gathered + piece.first * bytes;
      const int64_t run = stride == 1 ? piece.count * bytes : bytes;
      for (int64_t done = 0; done < piece.count * bytes; done += run, home += stride * bytes) {
        memcpy(goes_back ? home : own + done, goes_back ? own + done : home, run);
      }
    }
    return gathered;
  }

  FO_INLINE char* move_scales(int array, bool goes_back) {
    float* gathered = scales_[array - kScale];
    for (int i = 0; job_.arrays[array] && i < count_; ++i) {
      const int64_t block =
          pieces_[i].row * job_.blocks_in_a_row() + pieces_[i].column / kBlockSize;
      float& home = job_.array<float>(array)[block];
      goes_back ? home = gathered[i] : gathered[i] = home;
    }
    return reinterpret_cast<char*>(gathered);
  }

  const Job& job_;
  const AnyPlan& plan_;
  RowKernel kernel_;
  Widened widened_;
  Piece pieces_[kWidenedElements];
  uint8_t lengths_[kWidenedElements];
  float scales_[kMostMoments][kWidenedElements];
  int count_ = 0, used_ = 0;
  alignas(kCacheLine) char gathered_[kScale + 1][kWidenedElements * sizeof(float)];
};

FO_INLINE void widen_rows(const Job& job, const AnyPlan& plan, RowKernel kernel, MomentKinds kinds,
                          int64_t index) {
  const RowTile tile = RowTile::at(job, uint32_t(index));
  const RowSelection selection = RowSelection::of(job);
  uint16_t visible[kMaxTileRows];
  const int rows = list_visible_rows(selection, tile, visible);
  const int64_t end = tile.first_column + tile.columns;
  GatheredRows gathered(job, plan, kernel, kinds);
  // One more turn steps what is left, so that the step is compiled only once.
  for (int64_t listed = 0, column = tile.first_column;;) {
    const int count = int(smaller<int64_t>(kBlockSize, end - column));
    if (listed == rows || !gathered.has_room(count)) gathered.step();
    if (listed == rows) return;
    const int64_t candidate = tile.first_candidate + visible[listed],
                  row = selection.row(candidate);
    gathered.add(SpanStart::in_row(job, candidate, row, column), row, column, count);
    if ((column += count) == end) column = tile.first_column, ++listed;
  }
}

FO_INLINE void move_averages(const Job& job, float rate, int64_t tile) {
  const StorageId storage = job.format.weight;
  const int64_t end = smaller((tile + 1) * kTileElements, job.size);
  for (int64_t first = tile * kTileElements; first < end; first += kWidenedElements) {
    const LoopIndex count = smaller(kWidenedElements, end - first);
    const char* stored = job.array<char>(kWeight) + first * bytes_of(storage);
    alignas(kCacheLine) float weights[kWidenedElements];
    if (storage == StorageId::kFloat64) {
      for (LoopIndex i = 0; i < count; ++i)
        weights[i] = float(load_unaligned<double>(stored + 8 * i));
    } else if (storage == StorageId::kFloat32) {
      memcpy(weights, stored, count * sizeof(float));
    } else {
      const uint16_t* residuals = job.array<uint16_t>(kResidual);
      decode(storage, stored, residuals ? residuals + first : nullptr, count, weights);
    }
    float* averages = job.array<float>(kAverage) + first;
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i)
      averages[i] = moved_average(averages[i], weights[i], rate);
  }
}

}  // namespace

void widened_span(const Job& job, const AnyPlan& plan, SpanKernel kernel, MomentKinds kinds,
                  int64_t first, int64_t end, void* out) {
  const auto run = with_chosen_set([]<class Set>(Set) { return compiled<Set, widen_span<Set>>; });
  run(job, plan, kernel, kinds, first, end, out);
}

void widened_rows(const Job& job, const AnyPlan& plan, RowKernel kernel, MomentKinds kinds,
                  int64_t tile) {
  const auto run = with_chosen_set([]<class Set>(Set) { return compiled<Set, widen_rows>; });
  run(job, plan, kernel, kinds, tile);
}

void average_tile(const Job& job, float rate, int64_t tile) {
  with_chosen_set([]<class Set>(Set) { return compiled<Set, move_averages>; })(job, rate, tile);
}

}  // namespace fused_optim::cpu
