// Which tiles of rows a block of keys visits, and its turn at each: see backward_plan.h. The turns
// fix the order of the sum. And since the block before was claimed earlier, it is running or done.
#pragma once

#include <cuda/atomic>

#include "cuda/attention/backward_plan.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"

namespace softfuse::cuda {

inline void clear_tables(const Queue& queue, const BackwardPlan& plan) {
  check(cudaMemsetAsync(plan.claimed, 0, plan.zeroed_bytes,
                        static_cast<cudaStream_t>(queue.stream())),
        "clear the workspace");
}

// Before the mainloop, a warp enters a tile of rows in the plan's tables.
class RowTileEntry {
 public:
  __device__ RowTileEntry(const AttentionGradientProblem& problem, const BackwardPlan& plan,
                          int index)
      : head(index / plan.members / plan.row_tiles),
        tile(index / plan.members % plan.row_tiles),
        matrix(static_cast<int>(problem.fold.matrix(head, index % plan.members))),
        problem_(problem),
        plan_(plan),
        index_(index) {}

  // Its rows see no keys outside the `hull`.
  __device__ __forceinline__ void record(int2 hull) const {
    const int keys = problem_.tiling.keys;
    const BlockMask::OfMatrix mask = problem_.block_mask.at(matrix);
    SeeingTiles* seeing = plan_.seeing + head * plan_.blocks;
    int2 blocks{INT_MAX, 0};
#pragma unroll 1
    for (int block = hull.x / keys + lane_index(); block < ceil_div(hull.y, keys);
         block += kWarpSize) {
      if (mask.hides(tile_span(tile, problem_.tiling.rows), tile_span(block, keys))) continue;
      blocks = {min(blocks.x, block), block + 1};
      atomicMax(&seeing[block].first_from_end, plan_.row_tiles - tile);
      atomicMax(&seeing[block].last, tile + 1);
      if (problem_.has_padding()) atomicMax(&seeing[block].last_key, hull.y);
    }
    blocks = {__reduce_min_sync(~0U, blocks.x), __reduce_max_sync(~0U, blocks.y)};
    if (lane_index() == 0) plan_.tiles[index_] = {blocks.x, blocks.y, matrix, tile, mask.flags};
  }

  const int head;
  const int tile;
  const int matrix;

 private:
  const AttentionGradientProblem& problem_;
  const BackwardPlan& plan_;
  int index_;
};

// A tile that sees some of a block's keys, unless `index` is negative.
struct FoundTile {
  int index = -1;  // In the plan's tables.
  unsigned flags = 0;
  int turn = 0;  // The first term of an accumulator has 0, and overwrites it.
};

// A warp finds a work tile's visits, 32 candidates at a time. They go from the last tile down,
// because under a causal band that is where all blocks can start.
template <int kRows, int kKeys, bool kMayMask>
class VisitFinder {
 public:
  __device__ __forceinline__ VisitFinder(const AttentionGradientProblem& problem,
                                         const BackwardPlan& plan, const KeyWorkTile& work_tile)
      : problem_(problem), plan_(plan), block_(work_tile.block) {
    const SeeingTiles seeing = plan.seeing[work_tile.head * plan.blocks + block_];
    const int top = (work_tile.head * plan.row_tiles + seeing.last) * plan.members - 1;
    const int count = max(seeing.last + seeing.first_from_end - plan.row_tiles, 0) * plan.members;
    const int share = ceil_div(count, plan.parts);
    next_ = top - work_tile.part * share;
    end_ = top - min(count, (work_tile.part + 1) * share);
    last_key_ = seeing.last_key;
  }

  [[nodiscard]] __device__ bool has_candidates() const { return next_ > end_; }

  // Of the block, before any padding.
  [[nodiscard]] __device__ int keys() const {
    return problem_.has_padding() ? last_key_ - block_ * kKeys : kKeys;
  }

  // Whether there is one more to take(). `flags_of(index, masks)` gives a tile's flags, knowing
  // whether the mask changes its scores.
  template <class FlagsOf>
  __device__ __forceinline__ bool find(const FlagsOf& flags_of) {
#pragma unroll 1
    for (; lanes_ == 0 && has_candidates(); next_ -= kWarpSize) {
      own_ = look_ahead(lane_index(), flags_of);
      lanes_ = __ballot_sync(~0U, static_cast<int>(own_.index >= 0));
    }
    return lanes_ != 0;
  }

  __device__ __forceinline__ FoundTile take() {
    const auto from = [&](auto value) { return __shfl_sync(~0U, value, __ffs(lanes_) - 1); };
    const FoundTile found{from(own_.index), from(own_.flags), from(own_.turn)};
    lanes_ &= lanes_ - 1;
    return found;
  }

  // In place of those two, a thread may look at the candidate that comes after so many.
  template <class FlagsOf>
  [[nodiscard]] __device__ __forceinline__ FoundTile look_ahead(int count,
                                                                const FlagsOf& flags_of) const {
    return next_ - count > end_ ? look_at(next_ - count, flags_of) : FoundTile{};
  }
  __device__ void skip(int count) { next_ -= count; }

 private:
  template <class FlagsOf>
  [[nodiscard]] __device__ __forceinline__ FoundTile look_at(int index,
                                                             const FlagsOf& flags_of) const {
    const RowTile& tile = plan_.tiles[index];
    const int first_block = tile.first_block;
    if (block_ < first_block || block_ >= tile.last_block) return {};
    bool masks = false;
    int before = block_ - plan_.copies;
    if (kMayMask && problem_.masking.mask.present()) {
      const BlockMask::OfMatrix blocks{tile.mask_flags, problem_.block_mask.rows,
                                       problem_.block_mask.columns};
      const Span rows = tile_span(tile.tile, kRows);
      const unsigned flags = blocks.of(rows, tile_span(block_, kKeys));
      if ((flags & BlockMask::kShows) == 0) return {};
      masks = (flags & BlockMask::kChanges) != 0;
#pragma unroll 1
      while (before >= first_block && blocks.hides(rows, tile_span(before, kKeys))) {
        before -= plan_.copies;
      }
    }
    return {index, flags_of(index, masks), before >= first_block ? before + 1 : 0};
  }

  const AttentionGradientProblem& problem_;
  const BackwardPlan& plan_;
  int block_;
  int next_;
  int end_;
  int last_key_;
  FoundTile own_;
  unsigned lanes_ = 0;  // Those whose tiles are still to be taken.
};

// The accumulator to which a block adds its term for a tile of rows. Blocks that share a head have
// one for each `panel`.
template <class Real>
struct QueryAccumulator {
  Real* terms;
  ::cuda::atomic_ref<int, ::cuda::thread_scope_device> turn;

  __device__ static QueryAccumulator of(const BackwardPlan& plan, int matrix, int tile, int block,
                                        int panel = 0) {
    const int index = plan.accumulator_index(plan.tile_index(matrix, tile), block) +
                      panel * plan.copies * plan.all_tiles;
    return {reinterpret_cast<Real*>(plan.accumulators) + int64_t{index} * plan.accumulator_terms,
            decltype(turn)(plan.turns[index])};
  }

  [[nodiscard]] __device__ bool has_turn(int own) const {
    return turn.load(::cuda::memory_order_acquire) == own;
  }
  // The caller fences. An acquiring load would empty L1 each time.
  __device__ void await_turn(int own) const {
    while (turn.load(::cuda::memory_order_relaxed) != own) {
    }
  }
  __device__ void acquire_turn(int own) const {
    await_turn(own);
    ::cuda::atomic_thread_fence(::cuda::memory_order_acquire, ::cuda::thread_scope_device);
  }
  __device__ void pass_turn(int block) const {
    turn.store(block + 1, ::cuda::memory_order_release);
  }
};

// After the mainloop, calls `add(terms)` for each copy of a tile's accumulator. One that no block
// has added to holds anything, and is left out.
template <class Real, class Add>
__device__ __forceinline__ void for_each_copy(const BackwardPlan& plan, int matrix, int tile,
                                              const Add& add, int panel = 0) {
#pragma unroll 1
  for (int copy = 0; copy < plan.copies; ++copy) {
    const auto accumulator = QueryAccumulator<Real>::of(plan, matrix, tile, copy, panel);
    if (accumulator.turn.load(::cuda::memory_order_relaxed) != 0) add(accumulator.terms);
  }
}

// The problem of writing q's gradient from the accumulators, with work tiles of this size.
inline AttentionGradientProblem query_pieces(AttentionGradientProblem problem, int rows,
                                             int columns) {
  problem.side = Side::kQueries;
  problem.fold = problem.query_fold;
  problem.set_tiling({.rows = rows, .keys = problem.tiling.keys, .columns = columns});
  return problem;
}

}  // namespace softfuse::cuda
