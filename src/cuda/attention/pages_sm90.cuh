// The producer warp's copies from pages. A tile is *runs* of keys that each lie in one page, and
// TMA brings each run as a box.
#pragma once

#include "cuda/attention/pages.cuh"
#include "cuda/sm90/box_tile.cuh"

namespace softfuse::cuda::sm90 {

SOFTFUSE_INLINE int run_length(const PagePool& pool, int tile_keys) {
  return smaller(static_cast<int>(pool.size & -pool.size), tile_keys);
}

// Its batch axes are the key heads and the pages.
inline CUtensorMap tensor_map_of(const BatchedView& first_slot, const Extent& batch,
                                 const PagePool& pool, int tile_keys) {
  BatchedView pages{first_slot.first, {{0, pool.page_step}}};
  pages.first.rows = pool.size;
  pages.first.row_step = pool.slot_step;
  Extent axes{.rank = 2, .size = {1, pool.count}};
  for (int axis = 0; axis < batch.rank; ++axis) {
    if (first_slot.strides.step[axis] == 0) continue;
    axes.size[0] = batch.size[axis];
    pages.strides.step[0] = first_slot.strides.step[axis];
  }
  return tensor_map_of(pages, axes, run_length(pool, tile_keys));
}

// What is copied for a bad page: all ones are NaN in both 16-bit types.
struct alignas(kVectorBytes) RowOfNaN {
  std::uint16_t bits[4 * kBox]{};

  constexpr RowOfNaN() noexcept {
    for (std::uint16_t& each : bits) each = 0xFFFF;
  }
};
static __device__ const RowOfNaN kRowOfNaN;

struct PagedSource {
  PagesInSight pages;
  const CUtensorMap* map;
  int head;
  bool needs_zeros;  // Out of sight. A hidden key may be anything, but its value has to be finite.

  // Fills the pipeline's next stage. Every lane arrives at its barrier.
  template <int kKeys, int kSize>
  __device__ __forceinline__ void load(BoxTile<kKeys, kSize> tile, int first_key,
                                       const Pipeline& pipeline) const {
    const PagePool& pool = pages.matrix.pool;
    const int length = run_length(pool, kKeys);
    const int row = lane_index() * length;
    const int key = first_key + row;
    const bool is_seen = row < kKeys && key < pages.last && key + length > pages.first;
    const std::uint32_t entry = key / pool.size;
    const int64_t page = is_seen ? pages.matrix.page_at(entry) : -1;  // TMA gives zeros for -1.
    const bool is_whole = key >= pages.first && key + length <= pages.last;
    const bool takes_boxes =
        all_in_warp(!is_seen || (pool.has(page) && (is_whole || !needs_zeros)));
    pipeline.await_empty();
    if (!takes_boxes) {
      copy_rows(tile, first_key);
      pipeline.count_own_copies();
      return;
    }
    std::uint64_t* barrier = pipeline.expect(row < kKeys ? length * kSize * 2 : 0);
    if (row < kKeys) {
      const BoxSource source(*map, {{head, static_cast<int>(page)}});
      tile.from_row(row).copy(source, static_cast<int>(key - entry * pool.size), barrier);
    }
    __syncwarp();
  }

 private:
  // By cp.async, which takes one warp several times as long. A line of lanes takes a row, and
  // swizzles it as TMA would.
  template <int kKeys, int kSize>
  __device__ __forceinline__ void copy_rows(BoxTile<kKeys, kSize> tile, int first_key) const {
    const int vector = lane_index() % kLineVectors;
#pragma unroll 1
    for (int done = 0; done < kKeys; done += kWarpSize) {
      const int key = first_key + done + lane_index();
      const MatrixView own = pages.matrix.row(clamped(key, pages.first, pages.last - 1));
      const auto start = reinterpret_cast<std::uintptr_t>(
          own.rows > 0 ? static_cast<const void*>(own.data) : &kRowOfNaN);
#pragma unroll 2
      for (int step = 0; step < kWarpSize; step += kWarpSize / kLineVectors) {
        const int lane = step + lane_index() / kLineVectors;
        const int row = done + lane;
        const int row_bytes = pages.sees(first_key + row) ? 2 * static_cast<int>(pages.columns) : 0;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer.
        const auto* from = reinterpret_cast<const std::byte*>(__shfl_sync(~0U, start, lane));
#pragma unroll
        for (int box = 0; box < kSize / kBox; ++box) {
          const int offset = box * kBoxRowBytes + vector * kVectorBytes;
          copy_bytes_or_zeros(
              tile.box(box) + row * kBoxRowBytes + (vector ^ row) % 8 * kVectorBytes, from + offset,
              clamped(row_bytes - offset, 0, kVectorBytes));
        }
      }
    }
  }
};

}  // namespace softfuse::cuda::sm90
