// Matrix products that are known to be symmetric: only the lower tiles are computed, and mirrored.
//
// A cluster of two blocks takes one 256 x 256 tile after another. In each block, one thread feeds a
// ring of stages, and two warpgroups each multiply a strip of 64 rows. A finished strip waits in
// registers and is stored during the next, since all blocks storing at once would stall them all.
#include <cuda_fp16.h>
#include <dlfcn.h>

#include "cuda/launch.cuh"
#include "instructions.cuh"

namespace fused_optim::cuda {
namespace {

using namespace hopper;

constexpr int kBlocks = 2, kStrips = 2;  // in a cluster, and in a block
constexpr int kTileBoxes = kBlocks * kStrips, kTile = kTileBoxes * kBox;
constexpr int kThreads = (kStrips + 1) * kWarpgroup;
constexpr int kStages = 4, kStageBytes = (kStrips + kTileBoxes) * kBoxBytes;
constexpr int kOutputBoxes = 2;  // for each strip
constexpr int kSwizzleBytes = 8 * kBoxRowBytes;
constexpr int kBoxesBytes = kStages * kStageBytes + kStrips * kOutputBoxes * kBoxBytes;
constexpr int kSharedBytes = kSwizzleBytes + kBoxesBytes + 2 * kStages * Barrier::kBytes;

struct Arguments {
  CUtensorMap left, right, out;
  SymmetricProduct product;
  int tiles_of_a_matrix, tiles, steps;
};

// A place in the ring of stages, which begins the block's shared memory.
struct Ring {
  uint32_t shared;
  int stage = 0;
  uint32_t parity = 0;

  FO_DEVICE uint32_t left(int strip) const {
    return shared + stage * kStageBytes + strip * kBoxBytes;
  }
  FO_DEVICE uint32_t right(int box) const { return left(kStrips + box); }
  FO_DEVICE Barrier filled() const { return {shared + kBoxesBytes + stage * Barrier::kBytes}; }
  FO_DEVICE Barrier emptied() const { return {filled().address + kStages * Barrier::kBytes}; }

  FO_DEVICE void advance() {
    stage = (stage + 1) % kStages;
    parity ^= stage == 0;
  }
};

// Calls `visitor` with the corner of this block's half of each of its tiles.
template <class Visitor>
FO_DEVICE void visit_tiles(const Arguments& arguments, Visitor visitor) {
  for (int tile = blockIdx.x / kBlocks; tile < arguments.tiles; tile += gridDim.x / kBlocks) {
    int row = 0, column = tile % arguments.tiles_of_a_matrix;
    while (column > row) column -= ++row;
    const int half = blockIdx.x % kBlocks * kStrips * kBox;
    visitor(Corner{tile / arguments.tiles_of_a_matrix, row * kTile + half, column * kTile});
  }
}

// Both blocks need all boxes of the right operand, so each loads half of them for both.
template <bool Transposed>
FO_DEVICE void feed(const Arguments& arguments, Ring ring) {
  visit_tiles(arguments, [&](Corner tile) {
    for (int step = 0; step < arguments.steps; ++step, ring.advance()) {
      const auto at = [&](int first, int box) {
        const int outer = first + box * kBox, inner = step * kBox;
        return Transposed ? Corner{tile.matrix, inner, outer} : Corner{tile.matrix, outer, inner};
      };
      ring.emptied().wait(ring.parity ^ 1);
      ring.filled().arrive_expecting(kStageBytes);
      FO_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        const int box = blockIdx.x % kBlocks * kStrips + strip;
        load_box(ring.left(strip), arguments.left, at(tile.row, strip), ring.filled());
        load_box_into((1 << kBlocks) - 1, ring.right(box), arguments.right, at(tile.column, box),
                      ring.filled());
      }
    }
  });
}

// A warpgroup's strip in float16, in the order of the accumulator. Once a box has been stored, its
// registers take what is to be added to the next strip.
class Strip {
 public:
  FO_DEVICE Strip(const Arguments& arguments, uint32_t shared, int index)
      : arguments_(arguments),
        buffers_(shared + kStages * kStageBytes + index * kOutputBoxes * kBoxBytes),
        index_(index) {}

  // Piece 2n is box n, and piece 2n + 1 its mirror image.
  static constexpr int kPieces = 2 * kTileBoxes;

  FO_DEVICE void store(int piece) {
    const int box = piece / 2, column = corner_.column + box * kBox;
    const bool mirrors = piece % 2;
    if (column > corner_.row || (column == corner_.row && !mirrors)) return;

    const uint32_t buffer = buffers_ + stored_++ % kOutputBoxes * kBoxBytes;
    if (is_leader()) wait_for_stores<kOutputBoxes - 1>();
    sync_warpgroup(index_);
    mirrors ? write<true>(box, buffer) : write<false>(box, buffer);
    if (mirrors && column == corner_.row) {
      sync_warpgroup(index_);
      write_lower_half(box, buffer);
    }
    publish_writes();
    sync_warpgroup(index_);
    if (is_leader()) {
      store_box(buffer, arguments_.out,
                mirrors ? Corner{corner_.matrix, column, corner_.row}
                        : Corner{corner_.matrix, corner_.row, column});
    }
  }

  FO_DEVICE void store_all() {
    FO_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) store(piece);
    if (is_leader()) wait_for_stores<0>();
  }

  FO_DEVICE void load_addend(int box, Corner next) {
    const SymmetricProduct& product = arguments_.product;
    const int first = next.column + box * kBox;
    const bool adds = product.of_left != 0 && first <= next.row;
    const int side = product.side, row = next.row + row_of(0), column = first + column_of(0);
    const auto* own = product.left + (int64_t(next.matrix) * side + row) * side + column;
    FO_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const int down = i % 2 * 8, along = i / 2 * 8;
      const auto* pair = reinterpret_cast<const uint32_t*>(own + down * side + along);
      pairs_[box * kPairs + i] =
          adds && row + down < side && column + along < side ? __ldg(pair) : 0;
    }
  }

  FO_DEVICE void finish(const Accumulator& accumulator, Corner corner) {
    const SymmetricProduct& product = arguments_.product;
    corner_ = corner;
    FO_UNROLL
    for (int i = 0; i < kTileBoxes * kPairs; ++i) {
      const float2 addend = __half22float2(bit_cast<__half2>(pairs_[i]));
      const int below_diagonal = corner.row + row_of(i) - corner.column - column_of(i);
      const auto value = [&](int which, float left) {
        const float identity = below_diagonal == which ? product.of_identity : 0;
        return fmaf(product.of_product, accumulator.sums[2 * i + which],
                    fmaf(product.of_left, left, identity));
      };
      pairs_[i] = bit_cast<uint32_t>(__floats2half2_rn(value(0, addend.x), value(1, addend.y)));
    }
  }

 private:
  static constexpr int kPairs = Accumulator::kSums / 2 / kTileBoxes;  // of a thread in a box

  static FO_DEVICE int lane() { return threadIdx.x % kWarp; }
  static FO_DEVICE int warp() { return threadIdx.x % kWarpgroup / kWarp; }
  static FO_DEVICE bool is_leader() { return threadIdx.x % kWarpgroup == 0; }
  static FO_DEVICE int row_of(int pair) { return 16 * warp() + pair % 2 * 8 + lane() / 4; }
  static FO_DEVICE int column_of(int pair) { return pair / 2 * 8 + lane() % 4 * 2; }

  template <bool Mirrors>
  FO_DEVICE void write(int box, uint32_t buffer) const {
    FO_UNROLL
    for (int i = 0; i < kPairs; i += 4) {
      // In units of eight, for the 8 x 8 matrix of which this lane places a row.
      const int row = 2 * warp() + lane() / 8 % 2, column = i / 2 + lane() / 16;
      const uint32_t place =
          Mirrors ? swizzled(8 * column + lane() % 8, row) : swizzled(8 * row + lane() % 8, column);
      write_matrices<Mirrors>(buffer + place, pairs_ + box * kPairs + i);
    }
  }

  // The halves of a box on the diagonal differ by rounding, which the iteration would amplify.
  FO_DEVICE void write_lower_half(int box, uint32_t buffer) const {
    FO_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int row = row_of(i / 2), column = column_of(i / 2) + i % 2;
      if (column >= row) continue;
      write_value(buffer + swizzled(row, i / 4) + column % 8 * 2,
                  pairs_[box * kPairs + i / 2] >> i % 2 * 16);
    }
  }

  const Arguments& arguments_;
  uint32_t buffers_, stored_ = 0;
  int index_;
  Corner corner_{0, 0, kTile};  // above the diagonal, so that nothing is stored at first
  uint32_t pairs_[kTileBoxes * kPairs] = {};
};

template <bool Transposed>
FO_DEVICE void multiply(const Arguments& arguments, Ring ring, int index) {
  Accumulator accumulator;
  Strip strip(arguments, ring.shared, index);
  const auto release = [](Barrier emptied) {
    if (threadIdx.x % kWarp < kBlocks) emptied.arrive_in(threadIdx.x % kWarp);
  };
  visit_tiles(arguments, [&](Corner corner) {
    corner.row += index * kBox;
    const auto start_step = [&](bool adds) {
      ring.filled().wait(ring.parity);
      accumulator.start_product<Transposed>(ring.left(index), ring.right(0), adds);
      const Barrier emptied = ring.emptied();
      ring.advance();
      return emptied;
    };
    Barrier in_use = start_step(false);
    int step = 1;
    FO_UNROLL
    for (int piece = 0; piece < Strip::kPieces; ++piece) {
      strip.store(piece);
      if (piece % 2) strip.load_addend(piece / 2, corner);
#pragma unroll 1
      for (; step < arguments.steps * (piece + 1) / Strip::kPieces; ++step) {
        const Barrier next = start_step(true);
        accumulator.wait_for_all_but_the_last();
        release(in_use);
        in_use = next;
      }
    }
    accumulator.wait();
    release(in_use);
    strip.finish(accumulator, corner);
  });
  strip.store_all();
}

template <bool Transposed>
__global__ void __cluster_dims__(kBlocks) __launch_bounds__(kThreads, 1)
    symmetric_product(const __grid_constant__ Arguments arguments) {
  extern __shared__ char memory[];
  const Ring ring{ceil_div<uint32_t>(__cvta_generic_to_shared(memory), kSwizzleBytes) *
                  kSwizzleBytes};
  if (threadIdx.x < kStages) {
    const Ring own{ring.shared, int(threadIdx.x)};
    own.filled().init(1);
    own.emptied().init(kBlocks * kStrips * kWarpgroup / kWarp);
  }
  sync_cluster();
  // The shuffle tells the compiler that a warp agrees on it.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == kStrips) {
    give_up_registers_beyond<40>();
    if (threadIdx.x % kWarpgroup == 0) feed<Transposed>(arguments, ring);
    __syncwarp();
    sync_cluster();
  } else {
    take_registers_up_to<232>();
    multiply<Transposed>(arguments, ring, warpgroup);
    __syncwarp();
    // The other block may still be signalling this one's barriers.
    sync_cluster();
  }
}

bool map_boxes(CUtensorMap& map, const uint16_t* data, int matrices, int rows, int columns) {
  // The library must load on machines that have no driver, so it does not link to one.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(matrices)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {kBox, kBox, 1}, steps[] = {1, 1, 1};
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 3, const_cast<uint16_t*>(data),
                          sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

Error multiply_symmetric(const SymmetricProduct& product, void* stream) {
  const auto kernel = product.is_transposed ? symmetric_product<true> : symmetric_product<false>;
  int device = 0, multiprocessors = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (error != cudaSuccess) return describe(error);

  const int across = ceil_div(product.side, kTile), lower = across * (across + 1) / 2;
  Arguments arguments{
      {}, {}, {}, product, lower, lower * product.count, ceil_div(product.depth, kBox)};
  const int rows = product.is_transposed ? product.depth : product.side;
  const int columns = product.is_transposed ? product.side : product.depth;
  if (!map_boxes(arguments.left, product.left, product.count, rows, columns) ||
      !map_boxes(arguments.right, product.right, product.count, rows, columns) ||
      !map_boxes(arguments.out, product.out, product.count, product.side, product.side)) {
    return "the driver refused to map the operands of a symmetric product";
  }
  const int clusters = smaller(arguments.tiles, multiprocessors / kBlocks);
  return describe(launch<kSharedBytes>(kernel, clusters * kBlocks, kThreads, stream, arguments));
}

}  // namespace fused_optim::cuda
