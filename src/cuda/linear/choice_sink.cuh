// The sink of linear_softmax_topk. Each row has a sorted list for its leaf, as in topk_plan.h, and
// the few entries of a tile that beat its last one are inserted.
#pragma once

#include "cuda/linear/tile.cuh"
#include "cuda/primitives/fragment.cuh"

namespace softfuse::cuda {

// The keys of a warp's row that are above a bar. A lane has kSlots neighbours.
template <class Key, int kSlots>
class Candidates {
 public:
  __device__ __forceinline__ Candidates(const Key (&keys)[kSlots], Key bar) : keys_(keys) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i)
      lanes_[i] = __ballot_sync(~0U, static_cast<int>(keys[i] > bar));
  }

  [[nodiscard]] __device__ __forceinline__ bool any() const {
    unsigned all = 0;
#pragma unroll
    for (const unsigned lanes : lanes_) all |= lanes;
    return all != 0;
  }

  // Merges them into a list that has `length` earlier entries, and cuts it off at `room`.
  __device__ __forceinline__ void insert(Key* list, int64_t* indices, int length, int room,
                                         int64_t first_index) const {
    const int lane = lane_index();
    int places[kSlots] = {};  // How many entries beat each.
    for_each([&](Key key, int from_lane, int from_slot) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        const bool is_earlier = from_lane * kSlots + from_slot < lane * kSlots + i;
        places[i] += key > keys_[i] || (key == keys_[i] && is_earlier) ? 1 : 0;
      }
    });

    // The list's entries make way from its end, until they beat all candidates.
    int unmoved = length;
#pragma unroll 1
    for (bool moves = true; moves && unmoved > 0;) {
      const int at = unmoved - 1 - lane;
      const Key own = at >= 0 ? list[at] : 0;
      const int64_t index = at >= 0 ? indices[at] : 0;
      int shift = 0;
      for_each([&](Key key, int from_lane, int from_slot) {
        const int better = __popc(__ballot_sync(~0U, static_cast<int>(own >= key)));
        places[from_slot] += lane == from_lane ? better : 0;
        shift += key > own ? 1 : 0;
      });
      __syncwarp();
      if (at >= 0 && shift > 0 && at + shift < room) {
        list[at + shift] = own;
        indices[at + shift] = index;
      }
      moves = all_in_warp(shift > 0);
      unmoved = max(unmoved - kWarpSize, 0);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (const int place = unmoved + places[i]; (lanes_[i] >> lane & 1U) != 0 && place < room) {
        list[place] = keys_[i];
        indices[place] = first_index + lane * kSlots + i;
      }
    }
  }

 private:
  // The whole warp calls `visit(key, lane, slot)` for each.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
#pragma unroll 1
      for (unsigned lanes = lanes_[i]; lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        visit(__shfl_sync(~0U, keys_[i], lane), lane, i);
      }
    }
  }

  const Key (&keys_)[kSlots];
  unsigned lanes_[kSlots];
};

// A key that `count` of the lanes' own are above, or 0.
template <class Key>
__device__ Key bar_among_lanes(Key own, int count) {
  int at_least = 0;
#pragma unroll 8
  for (int lane = 0; lane < kWarpSize; ++lane)
    at_least += __shfl_sync(~0U, own, lane) >= own ? 1 : 0;
  return LaneScope().reduce<0>(at_least >= count && own > 0 ? own - 1 : 0,
                               [](Key a, Key b) { return a > b ? a : b; });
}

// A warp takes a whole row at a time. Rows are dealt to all warps in turn, so that few rows keep
// many busy, and a warp's lane i keeps the account of its ith.
template <class T, int kColumns>
class ChoiceSink {
 public:
  using Problem = ChoiceProblem;
  using Real = Arithmetic<T>;

  __device__ __forceinline__ ChoiceSink(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        length_(static_cast<int>(
            min(tile.classes.first - tile.leaf * problem.lists.span, problem.lists.room))) {
    __syncwarp();
    if (const int row = row_of(lane_index()); row < tile.height() && length_ > 0) {
      earlier_ = state_of(row);
      if (length_ == room()) bar_ = keys()[start_of(row) + length_ - 1];
    }
  }

  template <class Exchange>
  __device__ __forceinline__ void take(Sums<Real, kColumns>& sums, Exchange& /*exchange*/) const {
    const SharedLogits<Real, kColumns, kSlots> logits(tile_);
    sync_first_warps(tile_.warps);
    if (tile_.warps_height() > 0) logits.fill(sums);
    sync_first_warps(tile_.warps);

    auto own = State<Real>::empty();
#pragma unroll 1
    for (int turn = 0; row_of(turn) < tile_.height(); ++turn) {
      const State<Real> state = choose(logits, row_of(turn), __shfl_sync(~0U, bar_, turn));
      if (turn == lane_index()) own = state;
    }
    if (const int row = row_of(lane_index()); row < tile_.height())
      state_of(row) = merge(earlier_, in_double(own));
  }

 private:
  using Key = typename Rank<Real>::Key;
  static constexpr int kSlots = kColumns / kWarpSize;

  [[nodiscard]] __device__ int row_of(int turn) const { return turn * tile_.warps + tile_.warp; }
  [[nodiscard]] __device__ int room() const { return static_cast<int>(problem_.lists.room); }
  [[nodiscard]] __device__ Key* keys() const { return reinterpret_cast<Key*>(problem_.lists.keys); }
  [[nodiscard]] __device__ int64_t start_of(int row) const {
    return problem_.lists.start_of(tile_.rows.first + row, tile_.leaf);
  }
  [[nodiscard]] __device__ State<double>& state_of(int row) const {
    return problem_.states[(tile_.rows.first + row) * problem_.lists.per_row + tile_.leaf];
  }

  [[nodiscard]] __device__ __forceinline__ State<Real> choose(
      const SharedLogits<Real, kColumns, kSlots>& logits, int row, Key bar) const {
    const int column = lane_index() * kSlots;
    const SourceRow<Real> source = problem_.template row<Real>(tile_.rows.first + row);
    const auto run = logits.run(problem_.entries, row, column);
    const auto seen = problem_.visible_part(source, run);
    Fragment<Real, kSlots> scores;
    Real slopes[kSlots];
    logits.read_whole(problem_, row, column, seen, scores.values);
    problem_.score(source, seen, scores.values, slopes);

    Key own[kSlots];
    Key best = Rank<Real>::kAbsent;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      own[i] = run.holds(i) ? Rank<Real>::of(scores.values[i], slopes[i]) : Rank<Real>::kAbsent;
      best = own[i] > best ? own[i] : best;
    }
    if (length_ < room() && room() <= kWarpSize) bar = bar_among_lanes(best, room());
    if (const Candidates<Key, kSlots> candidates(own, bar); candidates.any()) {
      candidates.insert(keys() + start_of(row), problem_.lists.indices + start_of(row), length_,
                        room(), tile_.classes.first);
    }
    return scores.reduce(LaneScope());
  }

  const Problem& problem_;
  const Tile& tile_;
  int length_;  // Of the lists, before this tile.
  Key bar_ = Rank<Real>::kAbsent;
  State<double> earlier_ = State<double>::empty();
};

}  // namespace softfuse::cuda
