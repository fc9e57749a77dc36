// The tile scheduler of Hopper's forward kernel. Finding a work tile, its keys and its addresses
// takes longer than a short one's products, so two warps of their own do that ahead of time.
#pragma once

#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/tiles_sm90.cuh"
#include "cuda/matmul/masked_tiles_sm90.cuh"

namespace softfuse::cuda::sm90 {

// Of a work tile, for one of its warpgroups.
struct alignas(kVectorBytes) KeyRange {
  int first;  // This is the edge of a tile.
  int last;   // Negative once there is no more work.
  int own_last;
  int common_last;  // The least of the warpgroups' own.

  [[nodiscard]] __device__ bool is_end() const { return last < 0; }
  [[nodiscard]] __device__ KeyRange in_warp() const {
    return {same_in_warp(first), same_in_warp(last), same_in_warp(own_last),
            same_in_warp(common_last)};
  }
};

// A work tile, as the producer and the consumers need it.
template <int kKeys>
struct Assignment {
  MatmulWorkTile work_tile;
  KeyRange keys[kMostWarpgroups];
  int first_seen;
  int padding;  // Keys from here on may be unwritten memory.
  float k_scale;
  BoxPlace places[3];  // Of q, k and v.
  StripTargets targets;
  static_assert(kMostWarpgroups * kWarpsInGroup <= StripTargets::kMostStrips);
  int2 visible[kMostWarpgroups * kBox];
  MaskedTiles<kKeys> masked;

  // For both warps. Returns whether there is such a work tile.
  template <bool kMayMask, class Problem>
  __device__ __forceinline__ bool find(const Problem& problem, int64_t index, bool leads) {
    if (index >= problem.work_tiles()) return false;
    MatmulWorkTile own = problem.work_tile(index);
    if (!(kIsPaged<Problem> && problem.packing.present())) own = aligned_to_end(problem, own);
    if (kIsPaged<Problem> && own.rows.size() == 0) return false;
    leads ? find_keys<kMayMask>(problem, own) : find_addresses(problem, own);
    return true;
  }

  __device__ void end() {
    if (lane_index() < kMostWarpgroups) keys[lane_index()].last = -1;
  }

 private:
  template <bool kMayMask, class Problem>
  __device__ __forceinline__ void find_keys(const Problem& problem, const MatmulWorkTile& own) {
    const int lane = lane_index();
    int2 hull{INT_MAX, 0};
    int lasts = 0;  // A lane has its warpgroup's.
    bool is_spoiled = false;
    const auto look_at_rows = [&](const auto& visible_to) {
#pragma unroll 1
      for (int done = 0; done < problem.tiling.rows; done += kWarpSize) {
        const Span span = visible_to(min(own.rows.first + done + lane, problem.height() - 1));
        int2 seen{static_cast<int>(span.first), static_cast<int>(span.last)};
        // A row past a packed tile's end sees another sequence's keys.
        if (kIsPaged<Problem> && done + lane >= own.rows.size()) seen = {0, 0};
        visible[done + lane] = seen;
        if (seen.x == seen.y || done >= static_cast<int>(own.rows.size())) seen = {INT_MAX, 0};
        const int last = __reduce_max_sync(~0U, seen.y);
        hull = {min(hull.x, seen.x), max(hull.y, last)};
        if (lane == done / kBox) lasts = max(lasts, last);
      }
    };
    const Masking& masking = problem.masking;
    const bool has_one_length = !problem.visible_keys.present() &&
                                problem.height() == problem.queries &&
                                masking.lengths.strides.step[0] == 0;
    if (has_one_length || !masking.narrows()) [[likely]] {
      // A row's index is then its query's, which takes no division.
      const int64_t first = own.matrix * problem.height();
      const int64_t length = masking.length_of(problem.rows, first);
      if constexpr (kIsPaged<Problem>) is_spoiled = problem.is_spoiled(first);
      look_at_rows([&](int64_t row) { return masking.visible_to(row, length, problem.length()); });
    } else {
      look_at_rows([&](int64_t row) {
        const int64_t index = own.matrix * problem.height() + row;
        const Span seen = problem.visible(index);
        // Only a length that is too long spoils a row that sees something.
        if (kIsPaged<Problem> || seen.size() == 0) is_spoiled |= problem.is_spoiled(index);
        return seen;
      });
    }
    hull.x = min(__reduce_min_sync(~0U, hull.x), hull.y);
    const Span share = problem.keys_for(own, {hull.x, hull.y}, kKeys);
    int2 range{static_cast<int>(share.first), static_cast<int>(share.last)};
    if (kMayMask && problem.masking.mask.present()) {
      range = masked.find(problem.block_mask.at(own.matrix), own.rows, range);
    }
    lasts = min(lasts, range.y);
    const int least = __reduce_min_sync(~0U, lane * kBox < problem.tiling.rows ? lasts : INT_MAX);
    if (lane < kMostWarpgroups) keys[lane] = {range.x, range.y, lasts, least};
    is_spoiled = !all_in_warp(!is_spoiled);
    if (lane != 0) return;
    targets.has_spoiled_row = is_spoiled;
    first_seen = hull.x;
    padding = kIsPaged<Problem> ? hull.y : padding_after(problem, hull.y);
  }

  template <class Problem>
  __device__ __forceinline__ void find_addresses(const Problem& problem,
                                                 const MatmulWorkTile& own) {
    const int lane = lane_index();
    if (lane < 3) {
      const BatchedView& of_keys = lane == 1 ? problem.k : problem.v;
      places[lane] = place_of(lane == 0 ? problem.q : of_keys, problem.batch, own.matrix);
    }
    targets.find(problem, own);
    if (lane != 0) return;
    work_tile = own;
    if constexpr (kIsPaged<Problem>) {
      k_scale = problem.template k_scale_of<float>(own, own.matrix * problem.height());
    }
  }

  // Under a causal band, a tile that is short of rows costs least as the first. It has whole
  // warpgroups of them, and the last tile may still pass the matrix's end.
  __device__ static MatmulWorkTile aligned_to_end(const AttentionProblem& problem,
                                                  MatmulWorkTile work_tile) {
    const int64_t idle = problem.row_tiles * problem.tiling.rows - round_up(problem.height(), kBox);
    work_tile.rows = {max(work_tile.rows.first - idle, int64_t{0}), work_tile.rows.last - idle};
    return work_tile;
  }

  __device__ static int padding_after(const AttentionProblem& problem, int last) {
    if (problem.masking.lengths.present()) return last;
    if (!problem.packing.present()) return static_cast<int>(problem.length());
    const Offsets& keys = problem.packing.keys;
    return static_cast<int>(
        clamped(keys[keys.count - 1] - problem.masking.start, last, problem.length()));
  }
};

// For both warps. Without a count of the work tiles `claimed` after the first wave, blocks take
// equal shares.
__device__ inline int64_t next_work_tile(int64_t index, ClaimCount* claimed, bool leads) {
  if (claimed == nullptr) return index + gridDim.x;
  // The next claim has to wait until both have finished this work tile.
  __shared__ ClaimCount earlier;
  if (leads && lane_index() == 0) earlier = atomicAdd(claimed, 1);
  asm volatile("bar.sync 1, %0;" ::"n"(2 * kWarpSize) : "memory");
  return gridDim.x + static_cast<int64_t>(__shfl_sync(~0U, earlier, 0));
}

}  // namespace softfuse::cuda::sm90
