// The online state of softmax, (max, sum), and its merge at every scope.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/numbers.h"

namespace softfuse {

// In double, the entries equal to the max are counted apart from the rest. Each is exactly 1, so
// log1p can keep a rest that 1 + rest would round away.
struct SplitSum {
  double ties;
  double rest;
};

SOFTFUSE_INLINE SplitSum operator+(SplitSum a, SplitSum b) {
  return {.ties = a.ties + b.ties, .rest = a.rest + b.rest};
}

template <class Real>
using Sum = std::conditional_t<std::is_same_v<Real, double>, SplitSum, float>;

SOFTFUSE_INLINE float total(float sum) { return sum; }
SOFTFUSE_INLINE double total(SplitSum sum) { return sum.ties + sum.rest; }

SOFTFUSE_INLINE float log_total(float sum) { return std::log(sum); }
SOFTFUSE_INLINE double log_total(SplitSum sum) {
  return sum.ties >= 1 ? std::log1p((sum.ties - 1) + sum.rest) : std::log(sum.rest);
}

// `max` is NaN if any score is. With a score of +inf and no NaN, it is +inf and `sum` is NaN.
template <class Real>
struct alignas(8) State {
  Real max;
  Sum<Real> sum;

  SOFTFUSE_INLINE static State empty() { return {.max = -kInfinity<Real>, .sum = {}}; }

  // A state from its two numbers, which a caller may have made up.
  SOFTFUSE_INLINE static State from(Real max, Real sum) {
    if (!(max < kInfinity<Real>)) sum = kNaN<Real>;
    if constexpr (std::is_same_v<Real, double>) {
      return {.max = max, .sum = {.ties = 0, .rest = sum}};
    } else {
      return {.max = max, .sum = sum};
    }
  }
};

// The state to normalise by. Under a masking option, an empty row gives zeros and not NaN.
template <class Real>
SOFTFUSE_INLINE State<Real> settled(const State<Real>& state, bool masked) {
  return masked && state.max == -kInfinity<Real> ? State<Real>::from(0, 1) : state;
}

SOFTFUSE_INLINE State<double> in_double(const State<double>& state) { return state; }
SOFTFUSE_INLINE State<double> in_double(State<float> state) {
  return {.max = state.max, .sum = {.ties = 0, .rest = state.sum}};
}

// What to subtract from scores before exp. Where all are -inf, subtracting the max would give NaN,
// and spoil the sum of a row that has finite scores elsewhere.
template <class Real>
SOFTFUSE_INLINE Real shift_for(Real max) {
  return max == -kInfinity<Real> ? Real{0} : max;
}

// One score's term in the sum; `weight` is exp_below(score, shift).
SOFTFUSE_INLINE float term(float /*score*/, float /*shift*/, float weight) { return weight; }
SOFTFUSE_INLINE SplitSum term(double score, double shift, double weight) {
  return score - shift == 0 ? SplitSum{.ties = 1, .rest = 0} : SplitSum{.ties = 0, .rest = weight};
}

// The state's sum, measured against a max that is at least its own.
SOFTFUSE_INLINE float rescaled(State<float> state, float max) {
  return state.sum * exp_below(state.max, shift_for(max));
}
SOFTFUSE_INLINE SplitSum rescaled(const State<double>& state, double max) {
  if (state.max == max) return state.sum;
  return {.ties = 0, .rest = total(state.sum) * exp_below(state.max, max)};
}

// Merges `count` states that this thread holds with those of the other threads of `scope`, whose
// max() and sum() give every member the same bits. Each state is rescaled once, so the error does
// not grow with the number of times that the max does.
SOFTFUSE_EITHER_SIDE
template <class Real, class Scope, class StateAt>
SOFTFUSE_INLINE State<Real> merge(const Scope& scope, int count, const StateAt& state_at) {
  Real max = -kInfinity<Real>;
  for (int i = 0; i < count; ++i) max = max_or_nan(max, state_at(i).max);
  max = scope.max(max);
  Sum<Real> sum{};
  for (int i = 0; i < count; ++i) sum = sum + rescaled(state_at(i), max);
  return {.max = max, .sum = scope.sum(sum)};
}

struct ThreadScope {
  template <class T>
  SOFTFUSE_INLINE static T max(T value) {
    return value;
  }
  template <class T>
  SOFTFUSE_INLINE static T sum(T value) {
    return value;
  }
};

template <class Real>
SOFTFUSE_INLINE State<Real> merge(const State<Real>& a, const State<Real>& b) {
  return merge<Real>(ThreadScope{}, 2, [&](int i) { return i == 0 ? a : b; });
}

template <class Real>
SOFTFUSE_INLINE Real logsumexp_of(const State<Real>& state) {
  return state.max == kInfinity<Real> ? state.max : state.max + log_total(state.sum);
}

// Turns a row's scores into probabilities, or their logarithms. The special rows need no branch:
// a NaN or +inf has made the sum NaN, and a row of -inf meets -inf - -inf or 0 * inf.
template <class Real>
struct Normaliser {
  Real max;
  Real factor;  // 1 / sum, or log(sum).

  template <class Wider>
  SOFTFUSE_INLINE static Normaliser of(const State<Wider>& state, bool log) {
    const Wider factor = log ? log_total(state.sum) : reciprocal(total(state.sum));
    return {.max = static_cast<Real>(state.max), .factor = static_cast<Real>(factor)};
  }

  [[nodiscard]] SOFTFUSE_INLINE Real probability(Real score) const {
    return exp_below(score, max) * factor;
  }
  // Not score - (max + log(sum)), where a large max would swallow the logarithm.
  [[nodiscard]] SOFTFUSE_INLINE Real log_probability(Real score) const {
    return (score - max) - factor;
  }
};

}  // namespace softfuse
