// The epilogues of the linear losses and of their gradients, for plain scores. Each asks for its
// rows' numbers while the last product still runs. A tile is a chunk.
#pragma once

#include "core/linear/loss.h"
#include "cuda/linear/plain_gradient.cuh"
#include "cuda/linear/plain_scores.cuh"

namespace softfuse::cuda {

// One of a thread's two rows, among all. One that the tile lacks is another.
__device__ inline int64_t row_or_any(const Tile& tile, int half) {
  const int row = tile.warps_first() + row_in_warp(half);
  return row < tile.height() ? tile.rows.first + row : 0;
}

// Few language models have a bias, and then only their last tile needs the staged one.
template <int kColumns, class Problem>
__device__ __forceinline__ PlainScores<kColumns> scores_of(const Problem& problem, const Tile& tile,
                                                           Accumulator<float, kColumns>& acc) {
  const bool adds = problem.logits.bias.present() || !all_in_warp(tile.width() == kColumns);
  return {acc, tile.bias, problem.narrow_scorer, adds};
}

// Calls `visit(value, half)` for the entry at each row's column, in the thread that has it. Few
// tiles have any.
template <int kColumns, class Visit>
__device__ __forceinline__ void visit_targets(const PlainScores<kColumns>& scores,
                                              const int (&columns)[2], const Visit& visit) {
  const auto is_outside = [](int column) { return column < 0 || column >= kColumns; };
  if (all_in_warp(is_outside(columns[0]) && is_outside(columns[1]))) return;
  scores.for_each([&](float& value, int half, int slot) {
    if (column_of(slot) == columns[half]) visit(value, half);
  });
}

template <class T, int kColumns>
class LossEpilogue {
 public:
  using Problem = LinearLossProblem;
  static constexpr bool kIsPlain = true;

  __device__ __forceinline__ LossEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        targets_{problem.left.target_columns[row_or_any(tile, 0)],
                 problem.left.target_columns[row_or_any(tile, 1)]} {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) const {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    const auto scores = scores_of(problem_, tile_, acc);
    keep_target_scores(scores);

    State<float> states[2];
    float gaps[2][kChains] = {};
    if (problem_.entropy.present()) {
      scores.template measure<Leave::kScores>(
          states, [&](float log_weight, float weight, int half, int slot) {
            float& chain = gaps[half][slot % kChains];
            chain = fmaf(weight, finite_gap(log_weight), chain);
          });
    } else if (problem_.targets.smoothing > 0) {
      scores.template measure<Leave::kWeights>(
          states, [&](float log_weight, float /*weight*/, int half, int slot) {
            if (column_of(slot) < tile_.width()) gaps[half][slot % kChains] -= log_weight;
          });
    } else {
      scores.template measure<Leave::kWeights>(states);
    }

    const LossChunks& left = problem_.left;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = LaneScope(kQuad).sum(pairwise_sum<kChains>(gaps[half]));
      if (place_in_quad() == 0 && has_row(half)) {
        left.chunks[row_or_any(tile_, half) * left.per_row + tile_.chunk] = {states[half].max,
                                                                             states[half].sum, sum};
      }
    }
    if (left.weights.data == nullptr) return;
    if constexpr (constexpr float kStretch = LossChunks::stretch(dtype_of<T>()); kStretch != 1) {
      scores.for_each([](float& weight, int /*half*/, int /*slot*/) { weight *= kStretch; });
    }
    link.store(tile_.warps_part(left.weights), acc);
  }

 private:
  static constexpr int kChains = 2;

  [[nodiscard]] __device__ bool has_row(int half) const {
    return row_in_warp(half) < tile_.warps_height();
  }

  __device__ __forceinline__ void keep_target_scores(const PlainScores<kColumns>& scores) const {
    const auto first = static_cast<int>(tile_.classes.first);
    float found[2] = {};
    bool has[2] = {};
    visit_targets(scores, {targets_[0] - first, targets_[1] - first}, [&](float score, int half) {
      found[half] = score;
      has[half] = true;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has[half] && has_row(half))
        problem_.left.target_scores[row_or_any(tile_, half)] = found[half];
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  int targets_[2];  // NOLINT(modernize-use-default-member-init): from an argument.
};

template <class T, int kColumns>
class GradientEpilogue {
 public:
  using Problem = LinearGradientProblem;
  static constexpr bool kIsPlain = true;

  __device__ __forceinline__ GradientEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        rows_{{problem, row_or_any(tile, 0)}, {problem, row_or_any(tile, 1)}} {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) const {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    const auto scores = scores_of(problem_, tile_, acc);
    if (problem_.entropy_upstream.present()) {
      scores.for_each(
          [&](float& value, int half, int /*slot*/) { value = rows_[half].with_entropy(value); });
    } else {
      scores.for_each([&](float& value, int half, int /*slot*/) {
        value = rows_[half].from_weight(rows_[half].weight_of(value));
      });
    }
    const auto first = static_cast<int>(tile_.classes.first);
    visit_targets(scores, {rows_[0].target() - first, rows_[1].target() - first},
                  [&](float& value, int half) { value += rows_[half].hit(); });
    if (!all_in_warp(!rows_[0].is_silent() && !rows_[1].is_silent())) {
      scores.for_each([&](float& value, int half, int /*slot*/) {
        value = rows_[half].is_silent() ? 0 : value;
      });
    }
    link.store(tile_.warps_part(as_matrix_view(problem_.x_gradient, problem_.logits)), acc);
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
  PlainGradient rows_[2];  // NOLINT(modernize-use-default-member-init): from an argument.
};

}  // namespace softfuse::cuda
