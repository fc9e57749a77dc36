// The online softmax of a thread's share of a row, held in registers.
#pragma once

#include "core/problems.h"
#include "core/state.h"

namespace softfuse::cuda {

// kSlots scores; a slot that has no entry holds -inf. They are summed pairwise in groups of
// kPairwise, and then group after group. Trailing zeros change no bit of such a sum, so shares of
// any size that hold the same entries agree.
template <class Real, int kSlots, int kPairwise = 4>
struct ThreadScores {
  static constexpr int kSize = kSlots;

  Real values[kSlots];

  template <class Function>
  __device__ __forceinline__ void map(const Function& function) {
#pragma unroll
    for (Real& value : values) value = function(value);
  }

  template <class Holds>
  __device__ __forceinline__ void hide_unless(const Holds& holds) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!holds(slot)) values[slot] = -kInfinity<Real>;
    }
  }

  // The state of the scores of all threads in `scope`. With kKeepWeights, each score becomes
  // exp(score - max).
  template <bool kKeepWeights = false, class Scope>
  __device__ __forceinline__ State<Real> reduce(const Scope& scope) {
    Real max = values[0];
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) max = max_or_nan(max, values[slot]);
    max = scope.max(max);

    const Real shift = shift_for(max);
    Sum<Real> terms[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Real weight = exp_below(values[slot], shift);
      terms[slot] = term(values[slot], shift, weight);
      if (kKeepWeights) values[slot] = weight;
    }
    return {.max = max, .sum = scope.sum(sum_of(terms))};
  }

  __device__ __forceinline__ void normalise(const State<Real>& state, bool log) {
    const auto normaliser = Normaliser<Real>::of(state, log);
    if (log) {
      map([&](Real score) { return normaliser.log_probability(score); });
    } else {
      map([&](Real score) { return normaliser.probability(score); });
    }
  }

  // For a row that `scope` holds whole: the scores become the results of softmax or log_softmax,
  // or stay as they are for a reduction. `masked` is as for settled().
  template <class Scope>
  __device__ __forceinline__ State<Real> solve(const Scope& scope, RowEpilogue epilogue,
                                               bool masked) {
    if (epilogue == RowEpilogue::kSoftmax) {
      const State<Real> state = reduce<true>(scope);
      const Real factor = Normaliser<Real>::of(settled(state, masked), false).factor;
      map([&](Real weight) { return weight * factor; });
      return state;
    }
    const State<Real> state = reduce(scope);
    if (epilogue == RowEpilogue::kLogSoftmax) normalise(settled(state, masked), true);
    return state;
  }

 private:
  __device__ __forceinline__ static Sum<Real> sum_of(Sum<Real> (&terms)[kSlots]) {
#pragma unroll
    for (int distance = 1; distance < kPairwise; distance *= 2) {
#pragma unroll
      for (int i = 0; i + distance < kSlots; i += 2 * distance) {
        terms[i] = terms[i] + terms[i + distance];
      }
    }
#pragma unroll
    for (int i = kPairwise; i < kSlots; i += kPairwise) terms[0] = terms[0] + terms[i];
    return terms[0];
  }
};

}  // namespace softfuse::cuda
