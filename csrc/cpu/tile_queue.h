// Spreads the tiles of many tensors over the threads.
#pragma once

#include <algorithm>
#include <atomic>

#include "backend.h"
#include "tiles.h"

namespace fused_optim::cpu {

// The tiles of many tensors, numbered through.
class TileQueue {
 public:
  void add(int64_t tiles, int64_t elements) {
    starts_.push_back(starts_.back() + tiles);
    elements_ += elements;
  }

  int64_t size() const { return starts_.back(); }

  int64_t start_of(size_t tensor) const { return starts_[tensor]; }

  // Calls work(tensor, tile of that tensor, number of the tile). Threads take runs of tiles as they
  // come free, because masks and busy cores make equal shares unequal.
  template <class Work>
  void run(Threads threads, Work work) const {
    if (size() == 0) return;
    const int64_t tile_elements = larger<int64_t>(elements_ / size(), 1);
    const int64_t run_elements = std::clamp(elements_ / 512, kTileElements, 16 * kTileElements);
    const int64_t run_tiles = ceil_div(run_elements, tile_elements);
    std::atomic<int64_t> next{0};
    threads(ceil_div(size(), run_tiles), [&] {
      for (int64_t begin; (begin = next.fetch_add(run_tiles)) < size();) {
        size_t tensor =
            std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
        for (int64_t number = begin; number < smaller(begin + run_tiles, size()); ++number) {
          while (starts_[tensor + 1] <= number) ++tensor;
          work(tensor, number - starts_[tensor], number);
        }
      }
    });
  }

 private:
  std::vector<int64_t> starts_{0};
  int64_t elements_ = 0;
};

}  // namespace fused_optim::cpu
