// The epilogues of the linear losses and of their gradients, for either kind of loss_scores.cuh.
// Each asks for its rows' numbers while the last product still runs. A tile is a chunk.
#pragma once

#include "cuda/linear/loss_scores.cuh"
#include "cuda/linear/plain_gradient.cuh"

namespace softfuse::cuda {

// The columns of a thread's two targets in a tile. Few tiles have any.
template <int kColumns>
class TileTargets {
 public:
  __device__ TileTargets(const Tile& tile, int first, int second)
      : columns_{first - static_cast<int>(tile.classes.first),
                 second - static_cast<int>(tile.classes.first)} {}

  [[nodiscard]] __device__ bool are_absent() const {
    return all_in_warp(!is_inside(0) && !is_inside(1));
  }
  [[nodiscard]] __device__ bool is_own(int half) const {
    return is_inside(half) && columns_[half] % 8 / 2 == place_in_quad();
  }
  [[nodiscard]] __device__ int column(int half) const { return columns_[half]; }

  // Calls `visit(value, half)` for each target, in the thread that has it.
  template <class Visit>
  __device__ __forceinline__ void for_each(Accumulator<float, kColumns>& acc,
                                           const Visit& visit) const {
    // Anew each time, or the compiler would keep a comparison for every slot.
    const int own[] = {opaque(columns_[0] - column_of(0)), opaque(columns_[1] - column_of(0))};
    acc.map([&](int half, int slot, float value) {
      if (own[half] == slot / 2 * 8 + slot % 2) visit(value, half);
      return value;
    });
  }

 private:
  [[nodiscard]] __device__ bool is_inside(int half) const {
    return columns_[half] >= 0 && columns_[half] < kColumns;
  }

  int columns_[2];  // NOLINT(modernize-use-default-member-init): from an argument.
};

template <template <class, int> class Scores, class T, int kColumns>
class LossEpilogue {
 public:
  using Problem = LinearLossProblem;
  static constexpr bool kIsPlain = true;
  static_assert(kColumns == LossChunk::kLength);

  __device__ static Logits schedule(const Problem& problem) { return problem.logits.live_part(); }

  __device__ __forceinline__ LossEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        options_(problem, tile),
        targets_(tile, problem.left.target_columns[row_or_any(tile, 0)],
                 problem.left.target_columns[row_or_any(tile, 1)]) {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    const LossChunks& left = problem_.left;
    const bool stores = left.weights.data != nullptr;
    Best bests[2];
    options_.make(acc, stores && !left.are_logs ? link.scratch() : nullptr,
                  problem_.bests != nullptr, bests);
    if (problem_.bests != nullptr) keep_bests(bests);
    const PlainScores<kColumns> scores(acc);
    if (!targets_.are_absent()) take_targets(acc);

    State<float> states[2];
    float gaps[2][kChains] = {};
    measure(scores, states, gaps);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = LaneScope(kQuad).sum(pairwise_sum<kChains>(gaps[half]));
      if (leads(half)) left.chunks[chunk_of(half)] = {states[half].max, states[half].sum, sum};
    }
    if (!stores) return;
    if (!left.are_logs && (left.shares_offset || kStretch != 1)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float max = states[half].max;
        acc.scale_row(half,
                      left.has_shared_offset(max) ? exp_below(max, left.offset(max)) : kStretch);
      }
    }
    options_.apply_kept_slopes(acc);
    link.store(tile_.warps_part(left.weights), acc);
  }

 private:
  static constexpr int kChains = 2;
  static constexpr float kStretch = LossChunks::stretch(dtype_of<T>());

  [[nodiscard]] __device__ bool has_row(int half) const {
    return row_in_warp(half) < tile_.warps_height();
  }
  [[nodiscard]] __device__ bool leads(int half) const {
    return place_in_quad() == 0 && has_row(half);
  }
  [[nodiscard]] __device__ int64_t chunk_of(int half) const {
    return row_or_any(tile_, half) * problem_.left.per_row + tile_.chunk;
  }

  __device__ __forceinline__ void measure(const PlainScores<kColumns>& scores, State<float>* states,
                                          float (&gaps)[2][kChains]) const {
    if (problem_.entropy.present() || problem_.left.are_logs) {
      scores.measure(states, [&](const Weighed& entry, int half, int slot) {
        float& chain = gaps[half][slot % kChains];
        chain = fmaf(entry.weight, finite_gap(entry.log_weight), chain);
        return entry.log_weight;
      });
    } else if (problem_.targets.smoothing > 0) {
      scores.measure(states, [&](const Weighed& entry, int half, int slot) {
        if (column_of(slot) < tile_.width()) gaps[half][slot % kChains] -= entry.log_weight;
        return entry.weight;
      });
    } else if (options_.has_slopes() && problem_.left.weights.data != nullptr) {
      scores.measure(states, [&](const Weighed& entry, int /*half*/, int /*slot*/) {
        return entry.weight * options_.slope_of(entry.score);
      });
    } else {
      scores.measure_leaving_weights(states);
    }
  }

  __device__ __forceinline__ void keep_bests(Best (&bests)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int distance = 1; distance < kQuad; distance *= 2) {
        bests[half].merge(
            {from_partner(bests[half].key, distance), from_partner(bests[half].index, distance)});
      }
      if (leads(half)) problem_.bests[chunk_of(half)] = bests[half];
    }
  }

  __device__ __forceinline__ void take_targets(Accumulator<float, kColumns>& acc) const {
    float scores[2] = {};
    targets_.for_each(acc, [&](float& score, int half) {
      scores[half] = score;
      if (problem_.leaves_out_target) score = -kInfinity<float>;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!targets_.is_own(half) || !has_row(half)) continue;
      const int64_t row = row_or_any(tile_, half);
      problem_.left.target_scores[row] = scores[half];
      problem_.left.target_slopes[row] = options_.has_slopes()
                                             ? options_.slope_of(scores[half])
                                             : options_.kept_slope(half, targets_.column(half));
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  Scores<Problem, kColumns> options_;
  TileTargets<kColumns> targets_;
};

template <template <class, int> class Scores, class T, int kColumns>
class GradientEpilogue {
 public:
  using Problem = LinearGradientProblem;
  static constexpr bool kIsPlain = true;

  __device__ static Logits schedule(const Problem& problem) { return problem.logits.live_part(); }

  __device__ __forceinline__ GradientEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        options_(problem, tile),
        rows_{{problem, row_or_any(tile, 0)}, {problem, row_or_any(tile, 1)}} {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    Best unused[2];
    options_.make(acc, link.scratch(), false, unused);
    const TileTargets<kColumns> targets(tile_, rows_[0].target(), rows_[1].target());
    const bool has_targets = !targets.are_absent();
    float at_targets[2] = {};
    if (has_targets)
      targets.for_each(acc, [&](float score, int half) { at_targets[half] = score; });

    if (options_.has_slopes()) {
      acc.map([&](int half, int /*slot*/, float score) {
        return rows_[half].from_score(score) * options_.slope_of(score);
      });
    } else if (problem_.entropy_upstream.present()) {
      acc.map([&](int half, int /*slot*/, float score) { return rows_[half].from_score(score); });
    } else {
      acc.map([&](int half, int /*slot*/, float score) {
        return rows_[half].from_weight(rows_[half].weight_of(score));
      });
    }
    if (has_targets) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float slope = options_.has_slopes() ? options_.slope_of(at_targets[half]) : 1;
        at_targets[half] = rows_[half].at_target(at_targets[half]) * slope;
      }
      targets.for_each(acc, [&](float& value, int half) { value = at_targets[half]; });
    }
    options_.apply_kept_slopes(acc);
    if (!all_in_warp(!rows_[0].is_silent() && !rows_[1].is_silent())) {
      acc.map(
          [&](int half, int /*slot*/, float value) { return rows_[half].is_silent() ? 0 : value; });
    }
    link.store(tile_.warps_part(problem_.gradient), acc);
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
  Scores<Problem, kColumns> options_;
  PlainGradient rows_[2];  // NOLINT(modernize-use-default-member-init): from an argument.
};

template <template <class, int> class Scores>
struct LossEpilogues {
  template <class T, int kColumns>
  using Forward = LossEpilogue<Scores, T, kColumns>;
  template <class T, int kColumns>
  using Backward = GradientEpilogue<Scores, T, kColumns>;
};

}  // namespace softfuse::cuda
