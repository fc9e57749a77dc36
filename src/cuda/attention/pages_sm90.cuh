// The producer warp's copies from pages. A tile is *runs* of keys that each lie in one page, and
// TMA brings each run as a box. The warp copies for itself what TMA cannot: short runs, those that
// are partly out of sight, and float8.
#pragma once

#include "cuda/attention/pages.cuh"
#include "cuda/sm90/box_tile.cuh"

namespace softfuse::cuda::sm90 {

// With shorter runs, starting their boxes would take longer than copying their rows.
inline constexpr int kShortestRun = 8;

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

struct PagedSource {
  PagesInSight pages;
  const CUtensorMap* map;
  BoxPlace place;   // Of the first page.
  bool are_values;  // Out of sight, a key may be anything, but a value has to be finite.

  // Fills the pipeline's next stage. Every lane arrives at its barrier.
  template <class T, int kKeys, int kSize>
  __device__ __forceinline__ void load(BoxTile<kKeys, kSize> tile, int first_key,
                                       const Pipeline& pipeline) const {
    prefetch_entries<kKeys>(first_key + kKeys);
    if (const DType stored = pages.matrix.first_slot.dtype; is_float8(stored)) {
      stored == DType::kFloat8E4M3 ? widen_rows<T, Float8E4M3>(tile, first_key, pipeline)
                                   : widen_rows<T, Float8E5M2>(tile, first_key, pipeline);
      return;
    }
    const PagePool& pool = pages.matrix.pool;
    const int length = run_length(pool, kKeys);
    if (length < kShortestRun) {
      pipeline.await_empty();
      copy_rows(tile, first_key, 0, kKeys);
      pipeline.count_own_copies();
      return;
    }
    const int row = lane_index() * length;
    const int key = first_key + row;
    const bool is_seen = row < kKeys && key < pages.last && key + length > pages.first;
    const Slot slot = is_seen ? pages.matrix.slot_of(key) : Slot{-1, 0};  // TMA gives zeros for -1.
    const bool is_whole = key >= pages.first && key + length <= pages.last;
    const bool is_odd = is_seen && !(pool.has(slot.page) && (is_whole || !are_values));
    unsigned odd_runs = __ballot_sync(~0U, is_odd);
    pipeline.await_empty();
    std::uint64_t* barrier =
        pipeline.expect_too(lane_index() == 0, (kKeys - __popc(odd_runs) * length) * kSize * 2);
    if (row < kKeys && !is_odd) {
      const BoxPlace own{{place.at[0], place.at[1] + static_cast<int>(slot.page), place.at[2]}};
      tile.from_row(row).copy({*map, own}, static_cast<int>(slot.place), barrier);
    }
    __syncwarp();
#pragma unroll 1
    for (; odd_runs != 0; odd_runs &= odd_runs - 1)
      copy_rows(tile, first_key, (__ffs(odd_runs) - 1) * length, length);
    pipeline.count_own_copies();
  }

 private:
  [[nodiscard]] __device__ __forceinline__ const std::byte* start_of(int key) const {
    const MatrixView row = pages.matrix.row(clamped(key, pages.first, pages.last - 1));
    return row.rows > 0 ? row.data : row_of_nan();
  }

  // Through registers, which hold few loads. So each lane fetches a row of the next turn into L1.
  template <class T, class Float8, int kKeys, int kSize>
  __device__ __forceinline__ void widen_rows(BoxTile<kKeys, kSize> tile, int first_key,
                                             const Pipeline& pipeline) const {
    constexpr int kRowLanes = kSize / kVectorBytes;
    const int column = lane_index() % kRowLanes * kVectorBytes;
    const std::byte* next = start_of(first_key + lane_index());
    pipeline.await_empty();
#pragma unroll 1
    for (int done = 0; done < kKeys; done += kWarpSize) {
      const std::byte* start = next;
      next = start_of(first_key + done + kWarpSize + lane_index());
      for (int at = 0; at < pages.columns; at += kBoxRowBytes) prefetch_to_l1(next + at);
#pragma unroll 4
      for (int step = 0; step < kWarpSize; step += kWarpSize / kRowLanes) {
        const int lane = step + lane_index() / kRowLanes;
        const auto* from =
            reinterpret_cast<const uint4*>(pointer_from(start, lane, kWarpSize) + column);
        const bool is_seen = pages.sees(first_key + done + lane) && column < pages.columns;
        const uint4 stored = is_seen ? *in_global_memory(from) : uint4{};
        const NarrowVector<T, Float8> halves[] = {{stored.x, stored.y}, {stored.z, stored.w}};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          *reinterpret_cast<Packed<T, kVector<T>>*>(
              tile.vector_at(done + lane, column / kVector<T> + i)) = halves[i].widened();
        }
      }
    }
    cutlass::arch::fence_view_async_shared();
    pipeline.count_own_stores();
  }

  template <int kKeys>
  __device__ __forceinline__ void prefetch_entries(int first_key) const {
    const MatrixView& table = pages.matrix.table;
    const int key = first_key + lane_index() * (kKeys / kWarpSize);
    if (table.data != nullptr && key < pages.last)
      prefetch_to_l1(
          table.columns_from(static_cast<std::uint32_t>(key) / pages.matrix.pool.size, 1).data);
  }

  // By cp.async. A line of lanes takes a row.
  template <int kKeys, int kSize>
  __device__ __forceinline__ void copy_rows(BoxTile<kKeys, kSize> tile, int first_key,
                                            int first_row, int rows) const {
    const int vector = lane_index() % kLineVectors;
#pragma unroll 1
    for (int done = first_row; done < first_row + rows; done += kWarpSize) {
      const std::byte* start = start_of(first_key + done + lane_index());
#pragma unroll 2
      for (int step = 0; step < min(rows, kWarpSize); step += kWarpSize / kLineVectors) {
        const int lane = step + lane_index() / kLineVectors;
        const int row = done + lane;
        const int row_bytes = pages.sees(first_key + row) ? 2 * static_cast<int>(pages.columns) : 0;
        const std::byte* from = pointer_from(start, lane, kWarpSize);
#pragma unroll
        for (int box = 0; box < kSize / kBox; ++box) {
          const int offset = box * kBoxRowBytes + vector * kVectorBytes;
          copy_bytes_or_zeros(tile.vector_at(row, box * kLineVectors + vector), from + offset,
                              clamped(row_bytes - offset, 0, kVectorBytes));
        }
      }
    }
  }
};

}  // namespace softfuse::cuda::sm90
