// The sinks of linear_softmax and linear_log_softmax. A tile is first normalised by its own max,
// and then corrected: here if its rows have one leaf, and otherwise by correction.cu.
#pragma once

#include "cuda/linear/tile.cuh"
#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/results.cuh"

namespace softfuse::cuda {

// Turns scores into exp(score - max), or into its logarithm.
template <class Real, int kSlots>
__device__ __forceinline__ State<Real> measure_from_max(Fragment<Real, kSlots>& scores,
                                                        const LaneScope& scope, bool log) {
  if (!log) return scores.template reduce<true>(scope);
  const State<Real> state = scores.reduce(scope);
  scores.map([shift = shift_for(state.max)](Real score) { return score - shift; });
  return state;
}

// One lane leads each of the warp's 16 rows, and gets the correction that can be made now.
template <class Real, class Exchange>
__device__ __forceinline__ Real correction_for(const LinearProblem& problem, const Tile& tile,
                                               const State<Real>& own, int row, bool leads,
                                               Exchange& exchange) {
  if (problem.logits.leaves == 1)
    return problem.correction(own.max, problem.normaliser(exchange(own, row, leads)));
  if (leads && row < tile.warps_height())
    problem.states_of<Real>(tile.rows.first + tile.warps_first() + row)[tile.leaf] = own;
  return problem.logs() ? 0 : 1;
}

template <class T, int kColumns>
class PlainSink {
 public:
  using Problem = LinearProblem;

  // Stages the bias, with -inf past the last class. The product is 0 there, or else x has a value
  // that makes its whole row NaN.
  __device__ __forceinline__ PlainSink(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile), spare_(tile.spare + tile.warp * kSpareBytes) {
    static_assert(kColumns <= kWarpSize * kRunSize && kColumns * sizeof(float) <= kSpareBytes);
    __builtin_assume(problem.entries.rank == 1);
    __syncwarp();
    if (const int column = lane_index() * kRunSize; column < kColumns && tile.warps_height() > 0) {
      const Run run(problem.entries, tile.classes.first + column, tile.width() - column);
      float bias[kRunSize] = {};
      if (problem.logits.bias.present()) add_terms(run, problem.logits.bias, 0, bias);
      run.hide(bias);
      store_aligned<kRunSize>(reinterpret_cast<float*>(spare_) + column, bias);
    }
    __syncwarp();
  }

  template <class Exchange>
  __device__ __forceinline__ void take(Sums<float, kColumns>& sums, Exchange& exchange) const {
    if (tile_.warps_height() <= 0) return;
    add_bias(sums);
    if (const Scorer<float>& scorer = problem_.narrow_scorer; scorer.changes()) {
      scorer.scale_all(sums.values, kColumns / 2);
      scorer.cool_all(sums.values, kColumns / 2);
    }
    const State<float> states[] = {measure_row(sums, 0), measure_row(sums, 1)};

    // Lanes 0 and 1 of a quad each lead one of its rows.
    const int own = place_in_quad() % 2;
    const float correction = correction_for(problem_, tile_, own == 0 ? states[0] : states[1],
                                            row_in_warp(own), place_in_quad() < 2, exchange);
    if (problem_.logits.leaves == 1) {
      correct_row(sums, 0, __shfl_sync(~0U, correction, 0, kQuad));
      correct_row(sums, 1, __shfl_sync(~0U, correction, 1, kQuad));
    }
    const Patch target =
        as_patch(problem_.out, problem_.logits)
            .rows_from(tile_.rows.first + tile_.warps_first(), tile_.warps_height())
            .columns_from(tile_.classes.first, tile_.width());
    store_sums<T, false>(target, sums, spare_);
  }

 private:
  static constexpr int kSlots = kColumns / kQuad;

  __device__ __forceinline__ void add_bias(Sums<float, kColumns>& sums) const {
    const float* own = reinterpret_cast<const float*>(spare_) + 2 * place_in_quad();
#pragma unroll
    for (int slot = 0; slot < kSlots; slot += 2) {
      float bias[2];
      load_aligned<2>(own + kQuad * slot, bias);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at(i / 2, slot + i % 2) += bias[i % 2];
    }
  }

  __device__ __forceinline__ State<float> measure_row(Sums<float, kColumns>& sums, int half) const {
    Fragment<float, kSlots> row;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) row.values[slot] = sums.at(half, slot);
    const State<float> state = measure_from_max(row, LaneScope(kQuad), problem_.logs());
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) sums.at(half, slot) = row.values[slot];
    return state;
  }

  __device__ __forceinline__ void correct_row(Sums<float, kColumns>& sums, int half,
                                              float correction) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      sums.at(half, slot) = problem_.corrected(sums.at(half, slot), correction);
  }

  const Problem& problem_;
  const Tile& tile_;
  std::byte* spare_;
};

template <class T, int kColumns>
class GeneralSink {
 public:
  using Problem = LinearProblem;
  using Real = Arithmetic<T>;

  __device__ GeneralSink(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {}

  template <class Exchange>
  __device__ __forceinline__ void take(Sums<Real, kColumns>& sums, Exchange& exchange) const {
    if (tile_.warps_height() <= 0) return;
    const SharedLogits<Real, kColumns, kRunSize> logits(tile_);
    logits.fill(sums);

    // Of the lanes that share a row, the one whose place is the pass leads it.
    const int lanes = logits.lanes_per_row();
    const int place = lane_index() & (lanes - 1);
    auto own = State<Real>::empty();
    logits.for_each_pass([&](int pass, int row, int column) {
      const SourceRow<Real> source = problem_.row<Real>(logits.index_of(row));
      const Run seen = problem_.visible_part(source, logits.run(problem_.entries, row, column));
      Fragment<Real, kRunSize> scores;
      logits.read_whole(problem_, row, column, seen, scores.values);
      problem_.score(source, seen, scores.values);
      const State<Real> state = measure_from_max(scores, LaneScope(lanes), problem_.logs());
      if (place == pass) own = state;
      logits.write(row, column, scores.values);
    });

    const int led = logits.row_of(place, lane_index());
    const Real correction = correction_for(problem_, tile_, own, led, led < kWarpRows, exchange);

    logits.for_each_pass([&](int pass, int row, int column) {
      const int64_t index = logits.index_of(row);
      const Run run = logits.run(problem_.entries, row, column);
      const Real by = __shfl_sync(~0U, correction, pass, lanes);
      Real values[kRunSize];
      logits.read(row, column, values);
      if (problem_.dropout.active) drop_unscaled(problem_.dropout_of(index), run, values);
#pragma unroll
      for (Real& value : values) value = problem_.corrected(value, by);
      run.store(problem_.out, problem_.out.offset(problem_.rows, index), values);
    });
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
};

}  // namespace softfuse::cuda
