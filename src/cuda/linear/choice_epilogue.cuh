// The epilogue of linear_softmax_topk. Each row has a sorted list for its chunk, as in
// cuda/topk/plan.h, and the few entries of a tile that beat its last one are inserted.
#pragma once

#include "cuda/common/online_softmax.cuh"
#include "cuda/linear/candidates.cuh"
#include "cuda/linear/tile.cuh"

namespace softfuse::cuda {

// A warp takes a whole row at a time. Rows are dealt to the warps in turn, so that few rows keep
// many busy, and a warp's lane i keeps the account of its ith.
template <class T, int kColumns>
class ChoiceEpilogue {
 public:
  using Problem = ChoiceProblem;
  using Real = Arithmetic<T>;

  __device__ __forceinline__ ChoiceEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {
    const int64_t first = tile.chunk * problem.lists.span;
    const bool ends_chunk = tile.classes.last == min(first + problem.lists.span, problem.length());
    length_ = static_cast<int>(min(tile.classes.first - first, problem.lists.room));
    first_warp_ = ends_chunk ? 0 : tile.hurried_warps;
  }

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<Real, kColumns>& acc, Link& /*link*/) const {
    const SharedLogits<Real, kColumns, kSlots> logits(tile_, tile_.warps * kChoiceBytes);
    sync_first_warps(tile_.warps);
    const int own_row = row_of(lane_index());
    const bool has_account = tile_.warp >= first_warp_ && own_row < tile_.height();
    auto earlier = State<double>::empty();
    Key bar = Rank<Real>::kAbsent;
    if (has_account && length_ > 0) {
      earlier = state_of(own_row);
      if (length_ == room()) bar = keys()[start_of(own_row) + length_ - 1];
    }
    if (tile_.warps_height() > 0) logits.fill(acc);
    sync_first_warps(tile_.warps);
    if (tile_.warp < first_warp_) return;

    auto own = State<Real>::empty();
#pragma unroll 1
    for (int turn = 0; row_of(turn) < tile_.height(); ++turn) {
      const State<Real> state = choose(logits, row_of(turn), __shfl_sync(~0U, bar, turn));
      if (turn == lane_index()) own = state;
    }
    if (has_account) state_of(own_row) = merge(earlier, in_double(own));
  }

 private:
  using Key = typename Rank<Real>::Key;
  static constexpr int kSlots = kColumns / kWarpSize;

  [[nodiscard]] __device__ int row_of(int turn) const {
    return turn * (tile_.warps - first_warp_) + tile_.warp - first_warp_;
  }
  [[nodiscard]] __device__ std::byte* scratch() const {
    return tile_.spare + tile_.warp * kChoiceBytes;
  }
  [[nodiscard]] __device__ int room() const { return static_cast<int>(problem_.lists.room); }
  [[nodiscard]] __device__ Key* keys() const { return reinterpret_cast<Key*>(problem_.lists.keys); }
  [[nodiscard]] __device__ int64_t start_of(int row) const {
    return problem_.lists.start_of(tile_.rows.first + row, tile_.chunk);
  }
  [[nodiscard]] __device__ State<double>& state_of(int row) const {
    return problem_.states[(tile_.rows.first + row) * problem_.lists.per_row + tile_.chunk];
  }

  [[nodiscard]] __device__ __forceinline__ State<Real> choose(
      const SharedLogits<Real, kColumns, kSlots>& logits, int row, Key bar) const {
    const int column = lane_index() * kSlots;
    const typename Candidates<Real, kSlots>::Stretch end(
        keys() + start_of(row), problem_.lists.indices + start_of(row), length_);
    const SourceRow<Real> source = problem_.template row<Real>(tile_.rows.first + row);
    const auto fragment = logits.fragment(problem_.entries, row, column);
    const auto seen = problem_.visible_part(source, fragment);
    ThreadScores<Real, kSlots> scores;
    Real slopes[kSlots];
    logits.read_whole(problem_, row, column, seen, scores.values);
    problem_.template score<Until::kRanking>(source, seen, scores.values, slopes);

    Key own[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i)
      own[i] =
          fragment.holds(i) ? Rank<Real>::of(scores.values[i], slopes[i]) : Rank<Real>::kAbsent;
    if (length_ < room() && room() < tile_.width()) bar = bar_in_warp(own, room());
    if (const Candidates<Real, kSlots> candidates(scratch(), own, bar); candidates.any()) {
      candidates.insert(keys() + start_of(row), problem_.lists.indices + start_of(row), end, room(),
                        tile_.classes.first);
    }
    problem_.after_ranking(source.scorer).apply(fragment, scores.values);
    return scores.reduce(LaneScope());
  }

  const Problem& problem_;
  const Tile& tile_;
  int length_;      // Of the lists, before this tile.
  int first_warp_;  // Of those that choose.
};

}  // namespace softfuse::cuda
