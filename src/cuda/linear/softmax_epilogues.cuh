// The epilogues of linear_softmax and linear_log_softmax. A tile is first normalised by its own
// max, and then corrected: here if its rows have one chunk, and otherwise by correction_sm80.cu.
#pragma once

#include "cuda/common/online_softmax.cuh"
#include "cuda/linear/plain_scores.cuh"

namespace softfuse::cuda {

// Turns scores into exp(score - max), or into its logarithm.
template <class Real, int kSlots>
__device__ __forceinline__ State<Real> measure_from_max(ThreadScores<Real, kSlots>& scores,
                                                        const LaneScope& scope, bool log) {
  if (!log) return scores.template reduce<true>(scope);
  const State<Real> state = scores.reduce(scope);
  scores.map([shift = shift_for(state.max)](Real score) { return score - shift; });
  return state;
}

// One lane leads each of the warp's 16 rows, and gets the correction that can be made now.
template <class Real, class Link>
__device__ __forceinline__ Real correction_for(const LinearProblem& problem, const Tile& tile,
                                               const State<Real>& own, int row, bool leads,
                                               Link& link) {
  if (problem.logits.chunks == 1)
    return problem.correction(own.max, problem.normaliser(link.exchange(own, row, leads)));
  if (leads && row < tile.warps_height())
    problem.states_of<Real>(tile.rows.first + tile.warps_first() + row)[tile.chunk] = own;
  return problem.logs() ? 0 : 1;
}

template <class T, int kColumns>
class PlainEpilogue {
 public:
  using Problem = LinearProblem;
  static constexpr bool kIsPlain = true;

  __device__ __forceinline__ PlainEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        target_(tile.warps_part(as_matrix_view(problem.out, problem.logits))) {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) const {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    const PlainScores<kColumns> scores(acc, tile_.bias, problem_.narrow_scorer);
    State<float> states[2];
    if (problem_.logs()) {
      scores.measure_leaving_logs(states);
    } else {
      scores.measure_leaving_weights(states);
    }

    // Lanes 0 and 1 of a quad each lead one of its rows.
    const int led = place_in_quad() % 2;
    State<float> own = states[0];
    if (led == 1) own = states[1];
    const float correction =
        correction_for(problem_, tile_, own, row_in_warp(led), place_in_quad() < 2, link);
    if (problem_.logits.chunks == 1) {
      const float by[] = {__shfl_sync(~0U, correction, 0, kQuad),
                          __shfl_sync(~0U, correction, 1, kQuad)};
      scores.for_each([&](float& value, int half, int /*slot*/) {
        value = problem_.corrected(value, by[half]);
      });
    }
    link.store(target_, acc);
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
  MatrixView target_;
};

template <class T, int kColumns>
class GeneralEpilogue {
 public:
  using Problem = LinearProblem;
  using Real = Arithmetic<T>;

  __device__ GeneralEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<Real, kColumns>& acc, Link& link) const {
    if (tile_.warps_height() <= 0) return;
    const SharedLogits<Real, kColumns, kFragmentSize> logits(tile_);
    logits.fill(acc);

    // Of the lanes that share a row, the one whose place is the pass leads it.
    const int lanes = logits.lanes_per_row();
    const int place = lane_index() & (lanes - 1);
    auto own = State<Real>::empty();
    logits.for_each_pass([&](int pass, int row, int column) {
      const SourceRow<Real> source = problem_.row<Real>(logits.index_of(row));
      const auto seen =
          problem_.visible_part(source, logits.fragment(problem_.entries, row, column));
      ThreadScores<Real, kFragmentSize> scores;
      logits.read_whole(problem_, row, column, seen, scores.values);
      problem_.score(source, seen, scores.values);
      const State<Real> state = measure_from_max(scores, LaneScope(lanes), problem_.logs());
      if (place == pass) own = state;
      logits.write(row, column, scores.values);
    });

    const int led = logits.row_of(place, lane_index());
    const Real correction = correction_for(problem_, tile_, own, led, led < kWarpRows, link);

    logits.for_each_pass([&](int pass, int row, int column) {
      const int64_t index = logits.index_of(row);
      const auto fragment = logits.fragment(problem_.entries, row, column);
      const Real by = __shfl_sync(~0U, correction, pass, lanes);
      Real values[kFragmentSize];
      logits.read(row, column, values);
      if (problem_.dropout.active) drop_unscaled(problem_.dropout_of(index), fragment, values);
#pragma unroll
      for (Real& value : values) value = problem_.corrected(value, by);
      fragment.store(problem_.out, problem_.out.offset(problem_.rows, index), values);
    });
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
};

}  // namespace softfuse::cuda
