// The tile scheduler of Hopper's forward kernel. Finding a work tile, its keys and its addresses
// takes longer than a short one's products, so a warp of its own does that ahead of time.
#pragma once

#include "cuda/attention/masked_tiles_sm90.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kMostWarpgroups = 3;

// Where a work tile's states go, in the usual case that they are final and evenly spaced.
struct StateRows {
  bool are_known;
  float* firsts[2];  // Of the maxima and of the sums; null if they are not wanted.
  int64_t steps[2];

  // For lanes 0 and 1.
  __device__ __forceinline__ void find(const AttentionProblem& problem,
                                       const MatmulWorkTile& work_tile, int lane) {
    const Operand& array = lane == 0 ? problem.state.max : problem.state.sum;
    const int64_t first = work_tile.matrix * problem.height() + work_tile.rows.first;
    firsts[lane] = array.present() ? array.at<float>(problem.rows, first) : nullptr;
    steps[lane] = array.strides.step[0];
    if (lane == 0)
      are_known =
          problem.parts == 1 && problem.height() == problem.queries && !problem.packing.present();
  }

  __device__ __forceinline__ void write(int row, State<float> state) const {
    if (firsts[0] == nullptr) return;
    in_global_memory(firsts[0])[row * steps[0]] = state.max;
    in_global_memory(firsts[1])[row * steps[1]] = state.sum;
  }
};

// A work tile, as the producer and the consumers need it.
template <int kKeys>
struct Assignment {
  MatmulWorkTile work_tile;
  int first;  // Of its keys. This is the edge of a tile.
  int last;
  int padding;  // Keys from here on may be unwritten memory.
  int warpgroups_last[kMostWarpgroups];
  int common_last;     // The least of those.
  BoxPlace places[3];  // Of q, k and v.
  MatrixView targets[kMostWarpgroups * kWarpsInGroup];
  StateRows states;
  int2 visible[kMostWarpgroups * kBox];
  MaskedTiles<kKeys> masked;

  // For a whole warp.
  template <bool kMayMask>
  __device__ __forceinline__ void find(const AttentionProblem& problem, int64_t index) {
    const MatmulWorkTile own = aligned_to_end(problem, problem.work_tile(index));
    const int lane = lane_index();
    int2 hull{INT_MAX, 0};
    int lasts = 0;  // A lane has its warpgroup's.
#pragma unroll 1
    for (int done = 0; done < problem.tiling.rows; done += kBox) {
      const int2 spans[] = {span_of(problem, own, done + lane),
                            span_of(problem, own, done + kWarpSize + lane)};
      int last = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        visible[done + i * kWarpSize + lane] = spans[i];
        if (spans[i].x == spans[i].y || done >= own.rows.size()) continue;
        hull.x = min(hull.x, spans[i].x);
        last = max(last, spans[i].y);
      }
      last = __reduce_max_sync(~0U, last);
      hull.y = max(hull.y, last);
      if (lane == done / kBox) lasts = last;
    }
    const Span share =
        problem.keys_for(own, {min(__reduce_min_sync(~0U, hull.x), hull.y), hull.y}, kKeys);
    int2 keys{static_cast<int>(share.first), static_cast<int>(share.last)};
    if (kMayMask && problem.masking.mask.present()) {
      keys = masked.find(problem.block_mask.at(own.matrix), own.rows, keys);
    }
    lasts = min(lasts, keys.y);
    const int least = __reduce_min_sync(~0U, lane * kBox < problem.tiling.rows ? lasts : INT_MAX);

    if (lane < kMostWarpgroups * kWarpsInGroup) {
      targets[lane] = problem.target<float>(own).cut(tile_span(lane, kWarpRows), {0, 4 * kBox});
    }
    if (lane < 3) {
      const BatchedView& of_keys = lane == 1 ? problem.k : problem.v;
      places[lane] = place_of(lane == 0 ? problem.q : of_keys, problem.batch, own.matrix);
      warpgroups_last[lane] = lasts;
    }
    if (lane < 2) states.find(problem, own, lane);
    if (lane != 0) return;
    work_tile = own;
    first = keys.x;
    last = keys.y;
    common_last = least;
    padding = padding_after(problem, hull.y);
  }

  __device__ void end() {
    if (lane_index() == 0) last = -1;
  }
  __device__ static bool is_end(int last) { return last < 0; }

 private:
  // Under a causal band, a tile that is short of rows costs least as the first. It has whole
  // warpgroups of them, and the last tile may still pass the matrix's end.
  __device__ static MatmulWorkTile aligned_to_end(const AttentionProblem& problem,
                                                  MatmulWorkTile work_tile) {
    const int64_t idle = problem.row_tiles * problem.tiling.rows - round_up(problem.height(), kBox);
    work_tile.rows = {max(work_tile.rows.first - idle, int64_t{0}), work_tile.rows.last - idle};
    return work_tile;
  }

  __device__ static int2 span_of(const AttentionProblem& problem, const MatmulWorkTile& work_tile,
                                 int row) {
    const int64_t own = min(work_tile.rows.first + row, problem.height() - 1);
    const Span span = problem.visible(work_tile.matrix * problem.height() + own);
    return {static_cast<int>(span.first), static_cast<int>(span.last)};
  }

  __device__ static int padding_after(const AttentionProblem& problem, int last) {
    if (problem.masking.lengths.present()) return last;
    if (!problem.packing.present()) return static_cast<int>(problem.length());
    const Offsets& keys = problem.packing.keys;
    return static_cast<int>(
        clamped(keys[keys.count - 1] - problem.masking.start, last, problem.length()));
  }
};

// For a whole warp. Without a count of the work tiles `claimed` after the first wave, blocks take
// equal shares.
__device__ inline int64_t next_work_tile(int64_t index, ClaimCount* claimed) {
  if (claimed == nullptr) return index + gridDim.x;
  const ClaimCount earlier = lane_index() == 0 ? atomicAdd(claimed, 1) : 0;
  return gridDim.x + static_cast<int64_t>(__shfl_sync(~0U, earlier, 0));
}

}  // namespace softfuse::cuda::sm90
