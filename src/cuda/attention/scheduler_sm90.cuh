// Who does what, and when, in Hopper's forward kernel.
#pragma once

#include "cuda/attention/tiles_sm90.cuh"

namespace softfuse::cuda::sm90 {

// A work tile and its keys. Finding them takes many divisions, which the producer warp does ahead
// of time.
struct Assignment {
  MatmulWorkTile work_tile;
  int first;
  int last;

  // For a whole warp.
  __device__ __forceinline__ static Assignment of(const MatmulProblem& problem, int64_t index,
                                                  int tile) {
    const MatmulWorkTile work_tile = problem.work_tile(index);
    const Span keys =
        problem.keys_for(work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows), tile);
    return {work_tile, same_in_warp(static_cast<int>(keys.first)),
            same_in_warp(static_cast<int>(keys.last))};
  }

  __device__ static Assignment end() { return {.work_tile = {}, .first = 0, .last = -1}; }
  __device__ static bool is_end(int last) { return last < 0; }

  [[nodiscard]] __device__ bool has_keys() const { return first < last; }
};

// Assignments in shared memory. A warp still reads one for its results while the next is written.
class AttentionTileScheduler {
 public:
  static constexpr int kPlaces = 2;

  __device__ explicit AttentionTileScheduler(Assignment* places) : places_(places) {}

  __device__ Assignment& next() { return places_[place_ ^= 1]; }

 private:
  Assignment* places_;
  int place_ = 0;
};

// For a whole warp. Without a count of the work tiles `claimed` after the first wave, blocks take
// equal shares.
__device__ inline int64_t next_work_tile(int64_t index, ClaimCount* claimed) {
  if (claimed == nullptr) return index + gridDim.x;
  const ClaimCount earlier = lane_index() == 0 ? atomicAdd(claimed, 1) : 0;
  return gridDim.x + static_cast<int64_t>(__shfl_sync(~0U, earlier, 0));
}

// Warpgroups start their GEMMs in turn, so that the others do their softmax while one multiplies.
class PingPong {
 public:
  __device__ PingPong(int warpgroup, int warpgroups)
      : own_(warpgroup),
        next_(warpgroup + 1 == warpgroups ? 0 : warpgroup + 1),
        are_taken_(warpgroups > 1) {
    if (next_ == 0) pass();
  }

  __device__ void take() const {
    if (are_taken_) asm volatile("bar.sync %0, 256;" ::"r"(kFirstBarrier + own_) : "memory");
  }
  __device__ void pass() const {
    if (are_taken_) asm volatile("bar.arrive %0, 256;" ::"r"(kFirstBarrier + next_) : "memory");
  }
  __device__ void close() const {
    if (own_ == 0) take();
  }

 private:
  static constexpr int kFirstBarrier = 2;

  int own_;
  int next_;
  bool are_taken_;
};

}  // namespace softfuse::cuda::sm90
