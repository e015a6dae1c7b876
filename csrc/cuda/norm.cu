// The L2 norm of many tensors. The order of all additions follows from the sizes alone, so the
// result has the same bits on every run.
#include "launch.cuh"
#include "pack.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentBlocks = kMostResident > 1024 ? 6 : 4;
constexpr int kPacksPerThread = 4;
constexpr int kTileBytes = kThreads * kPacksPerThread * 16;
constexpr uint32_t kMaxBlocks = 8192;

struct InputsHeader {
  double* sums;  // one per block
  uint32_t tiles;
  uint32_t tiles_per_block;
  int count;
};

// Masks make an input larger, so a norm without any takes plain NormInputs.
template <size_t Bytes, class Input>
struct Inputs {
  static constexpr size_t kCapacity = (Bytes - sizeof(InputsHeader)) / sizeof(Input);
  InputsHeader header;
  Input at[kCapacity];
};

// Hidden elements are zero.
template <class Bits, int N>
__device__ Pack<Bits, N> load_visible(const MaskedNormInput& input, int64_t first) {
  int64_t row = first / input.width, column = first - row * input.width;
  Pack<Bits, N> pack;
  FO_UNROLL
  for (int i = 0; i < N; ++i) {
    const bool counts = first + i < input.size && input.mask[row];
    pack.at[i] = counts ? static_cast<const Bits*>(input.data)[input.strides.at(row, column)] : 0;
    if (++column == input.width) column = 0, ++row;
  }
  return pack;
}

// A pack at a time, because the places of a whole tile's elements do not fit the registers.
template <class Storage, class Real>
__device__ double sum_visible(const MaskedNormInput& input, uint32_t tile) {
  using Bits = typename Storage::Bits;
  constexpr int kPack = 16 / sizeof(Bits), kTile = kTileBytes / sizeof(Bits);
  Real sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x * kPack; first < kTile; first += kThreads * kPack) {
    const auto pack = load_visible<Bits, kPack>(input, int64_t(tile) * kTile + first);
    FO_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const Real value = Storage::load(pack.at[i]);
      sum += value * value;
    }
  }
  return sum;
}

template <class Storage, class Real, class Input>
__device__ double sum_tile(const Input& input, uint32_t tile) {
  if constexpr (std::is_same_v<Input, MaskedNormInput>) {
    if (input.mask) return sum_visible<Storage, Real>(input, tile);
  }
  using Bits = typename Storage::Bits;
  constexpr int kPack = 16 / sizeof(Bits), kTile = kTileBytes / sizeof(Bits);
  const Bits* data = static_cast<const Bits*>(input.data) + int64_t(tile) * kTile;
  const int count = int(smaller<int64_t>(input.size - int64_t(tile) * kTile, kTile));
  const bool whole = count == kTile && uintptr_t(data) % 16 == 0;

  Pack<Bits, kPack> packs[kPacksPerThread];
  const auto first = [](int u) { return (u * kThreads + int(threadIdx.x)) * kPack; };
  if (whole) {
    FO_UNROLL
    for (int u = 0; u < kPacksPerThread; ++u) packs[u] = Whole<kPack>{first(u)}.load(data);
  } else {
    FO_UNROLL
    for (int u = 0; u < kPacksPerThread; ++u) {
      packs[u] = Interleaved<kPack, 1>{first(u), count - first(u)}.load(data);
    }
  }
  Real sum = 0;
  FO_UNROLL
  for (int u = 0; u < kPacksPerThread; ++u) {
    FO_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const Real value = Storage::load(packs[u].at[i]);
      sum += value * value;
    }
  }
  return sum;
}

template <class Storage, class Input>
__device__ __noinline__ double sum_tile_in_double(const Input input, uint32_t tile) {
  return sum_tile<Storage, double>(input, tile);
}

// Squares can overflow float32 where their root does not. They are then summed again.
template <class Storage, class Input>
__device__ double sum_without_overflow(const Input& input, uint32_t tile) {
  const double sum = sum_tile<Storage, float>(input, tile);
  return sum == INFINITY ? sum_tile_in_double<Storage>(input, tile) : sum;
}

template <size_t Bytes, class Input>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    sum_squares(const __grid_constant__ Inputs<Bytes, Input> inputs) {
  const InputsHeader& header = inputs.header;
  // Backwards, which leaves the gradients that the update reads first in the cache.
  const uint32_t block = gridDim.x - 1 - blockIdx.x;
  const uint32_t begin = block * header.tiles_per_block;
  const uint32_t end = smaller(begin + header.tiles_per_block, header.tiles);
  int index = 0;
  for (int beyond = header.count; beyond - index > 1;) {
    const int middle = (index + beyond) / 2;
    (inputs.at[middle].first_tile <= begin ? index : beyond) = middle;
  }

  double sum = 0;
  for (uint32_t number = begin; number < end; ++number) {
    while (index + 1 < header.count && inputs.at[index + 1].first_tile <= number) ++index;
    const Input& input = inputs.at[index];
    const uint32_t tile = number - input.first_tile;
    sum += input.storage == StorageId::kFloat32    ? sum_without_overflow<Float32>(input, tile)
           : input.storage == StorageId::kBFloat16 ? sum_without_overflow<BFloat16>(input, tile)
           : input.storage == StorageId::kFloat16  ? sum_tile<Float16, float>(input, tile)
                                                   : sum_tile<Float64, double>(input, tile);
  }
  sum = sum_over_block<kThreads>(sum);
  if (threadIdx.x == 0) header.sums[block] = sum;
}

constexpr int kFinishThreads = 1024;

__global__ void __launch_bounds__(kFinishThreads)
    finish_norm(double* const sums, const int count, const NormOutput output) {
  double sum = 0;
  FO_UNROLL
  for (int i = threadIdx.x; i < count; i += kFinishThreads) sum += sums[i];
  sum = sum_over_block<kFinishThreads>(sum);
  if (threadIdx.x == 0) output.write(sum);
}

int64_t element_bytes(StorageId storage) {
  return storage == StorageId::kFloat64 ? 8 : storage == StorageId::kFloat32 ? 4 : 2;
}

template <class Input>
Error norm_of(const std::vector<MaskedNormInput>& all, const NormOutput& output, Queue queue) {
  auto* const sums = static_cast<double*>(queue.workspace);
  int sum_count = 0;
  Inputs<kArgumentBytes, Input> inputs;
  for (size_t first = 0; first < all.size(); first += inputs.kCapacity) {
    const int count = int(smaller(all.size() - first, inputs.kCapacity));
    uint32_t tiles = 0;
    for (int i = 0; i < count; ++i) {
      Input& input = inputs.at[i] = all[first + i];
      input.first_tile = tiles;
      tiles += uint32_t(ceil_div<int64_t>(input.size * element_bytes(input.storage), kTileBytes));
    }
    if (tiles == 0) continue;
    inputs.header = {sums + sum_count, tiles, ceil_div(tiles, kMaxBlocks), count};
    const uint32_t blocks = ceil_div(tiles, inputs.header.tiles_per_block);
    const size_t bytes = sizeof(InputsHeader) + count * sizeof(Input);
    const cudaError_t error = visit_argument_size(bytes, [&](auto size) {
      return launch(sum_squares<size(), Input>, blocks, kThreads, queue.stream,
                    reinterpret_cast<const Inputs<size(), Input>&>(inputs));
    });
    if (error != cudaSuccess) return describe(error);
    sum_count += int(blocks);
  }
  return describe(launch(finish_norm, 1, kFinishThreads, queue.stream, sums, sum_count, output));
}

bool has_masks(const std::vector<MaskedNormInput>& all) {
  return std::any_of(all.begin(), all.end(), [](auto& own) { return own.mask; });
}

}  // namespace

int64_t norm_workspace_bytes(const std::vector<MaskedNormInput>& all) {
  const size_t capacity = has_masks(all) ? Inputs<kArgumentBytes, MaskedNormInput>::kCapacity
                                         : Inputs<kArgumentBytes, NormInput>::kCapacity;
  return ceil_div(all.size(), capacity) * kMaxBlocks * sizeof(double);
}

Error norm(const std::vector<MaskedNormInput>& all, const NormOutput& output, Queue queue) {
  return has_masks(all) ? norm_of<MaskedNormInput>(all, output, queue)
                        : norm_of<NormInput>(all, output, queue);
}

}  // namespace fused_optim::cuda
