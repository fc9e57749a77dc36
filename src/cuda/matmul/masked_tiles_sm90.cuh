// The tiles of keys that a mask leaves to a work tile of Hopper's forward kernels.
#pragma once

#include <climits>

#include "core/matmul/block_mask.h"
#include "cuda/common/mma.cuh"

namespace softfuse::cuda::sm90 {

// A tile that is not empty. It knows the next few, because a load from shared memory takes hundreds
// of cycles beside wgmma.
struct KeyTile {
  int key;
  unsigned later_shown = 0;  // A bit for each tile after it, as far as they are known.
  unsigned changed = 0;      // The same, from its own.

  [[nodiscard]] __device__ bool is_partial() const { return (changed & 1U) != 0; }
};

// Which tiles a mask shows, and which it changes.
template <int kKeys>
class MaskedTiles {
 public:
  // For a whole warp. Returns the keys without the empty tiles at either end.
  __device__ __forceinline__ int2 find(BlockMask::OfMatrix mask, Span rows, int2 keys) {
    const int tiles = ceil_div(keys.y - keys.x, kKeys);
    int2 own{tiles > kMost ? kMost : INT_MAX, tiles > kMost ? tiles : 0};
#pragma unroll 1
    for (int done = 0; done < min(tiles, kMost); done += kWarpSize) {
      const int tile = done + lane_index();
      const unsigned flags =
          tile < tiles ? mask.of(rows, tile_span(keys.x / kKeys + tile, kKeys)) : 0;
      const unsigned shown = __ballot_sync(~0U, static_cast<int>(flags & BlockMask::kShows));
      const unsigned changed = __ballot_sync(~0U, static_cast<int>(flags & BlockMask::kChanges));
      if (shown != 0)
        own = {min(own.x, done + __ffs(shown) - 1), max(own.y, done + 32 - __clz(shown))};
      if (lane_index() != 0) continue;
      shown_[done / kWarpSize] = shown;
      changed_[done / kWarpSize] = changed;
    }
    if (lane_index() == 0) {
      first_ = keys.x;
      count_ = min(tiles, kMost);
    }
    return own.y == 0 ? int2{} : int2{keys.x + own.x * kKeys, min(keys.y, keys.x + own.y * kKeys)};
  }

  // The first tile from `key` on, or one past them all.
  [[nodiscard]] __device__ __forceinline__ KeyTile from(int key) const {
    const int first = same_in_warp(first_);
    const int count = same_in_warp(count_);
    int tile = (key - first) / kKeys;
#pragma unroll 1
    for (; tile < count; tile = (tile | 31) + 1) {
      const unsigned shown = __shfl_sync(~0U, shown_[tile / 32], 0) >> tile % 32;
      const unsigned changed = __shfl_sync(~0U, changed_[tile / 32], 0) >> tile % 32;
      if (shown == 0) continue;
      const int empty = __ffs(shown) - 1;
      return {first + (tile + empty) * kKeys, shown >> empty >> 1, changed >> empty};
    }
    return {first + tile * kKeys, 0, 1};
  }

  [[nodiscard]] __device__ __forceinline__ KeyTile after(KeyTile tile) const {
    if (tile.later_shown == 0) [[unlikely]]
      return from(tile.key + kKeys);
    const int step = __ffs(tile.later_shown);
    return {tile.key + step * kKeys, tile.later_shown >> step, tile.changed >> step};
  }

 private:
  static constexpr int kMost = 1024;  // Later tiles count as partial.

  int first_;
  int count_;
  unsigned shown_[kMost / 32];
  unsigned changed_[kMost / 32];
};

}  // namespace softfuse::cuda::sm90
