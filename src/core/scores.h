// The score options: what happens to a raw value before the softmax sees it.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "core/numbers.h"

namespace softfuse {

// Division by a temperature, as multiplication by `boost` twice and then by `inverse`: two factors
// would not reach from the smallest float to the largest. `boost` is a power of two. No factor
// undoes another, so a product overflows or underflows only if the result does.
template <class Real>
struct Cooling {
  Real inverse = 1;
  Real boost = 1;

  // A temperature that is not positive and finite makes every score NaN.
  SOFTFUSE_INLINE static Cooling by(double temperature) {
    if (!(temperature > 0 && temperature < kInfinity<double>)) return {.inverse = kNaN<Real>};
    double boost = 1;
    if (temperature < 0x1p-100) boost = temperature < 0x1p-200 ? 0x1p100 : 0x1p50;
    if (temperature > 0x1p100) boost = temperature > 0x1p200 ? 0x1p-100 : 0x1p-50;
    double inverse = 1 / (temperature * boost * boost);
    if constexpr (std::is_same_v<Real, float>) {
      inverse = std::fmin(std::fmax(inverse, double{FLT_MIN}), double{FLT_MAX});
    }
    return {.inverse = static_cast<Real>(inverse), .boost = static_cast<Real>(boost)};
  }
};

template <class Real>
struct Scorer {
  Real scale = 1;
  Real softcap = 0;  // 0: none.
  Real inverse_softcap = 0;
  Cooling<Real> cooling{};
  Real largest = FLT_MAX;  // Where a finite value saturates.

  [[nodiscard]] SOFTFUSE_INLINE bool scales() const { return scale != 1; }
  [[nodiscard]] SOFTFUSE_INLINE bool caps() const { return softcap != 0; }
  [[nodiscard]] SOFTFUSE_INLINE bool cools() const {
    return cooling.inverse != 1 || cooling.boost != 1;
  }
  [[nodiscard]] SOFTFUSE_INLINE bool changes() const { return scales() || caps() || cools(); }
  // Double arithmetic on a narrower input: scores must fit the float32 max of a state exactly.
  [[nodiscard]] SOFTFUSE_INLINE bool rounds() const {
    return std::is_same_v<Real, double> && largest == FLT_MAX;
  }

  [[nodiscard]] SOFTFUSE_INLINE Real scaled(Real x) const {
    const Real product = saturated(x, x * scale);
    return x == -kInfinity<Real> ? x : product;
  }
  [[nodiscard]] SOFTFUSE_INLINE Real capped(Real score) const {
    // A subnormal float64 softcap has no finite inverse.
    const Real ratio = std::is_same_v<Real, double> ? score / softcap : score * inverse_softcap;
    return score == -kInfinity<Real> ? score : softcap * std::tanh(ratio);
  }
  [[nodiscard]] SOFTFUSE_INLINE Real masked(Real score, Real mask) const {
    const Real sum = mask < kInfinity<Real> ? saturated(score, score + mask) : score + mask;
    return score == -kInfinity<Real> || mask == -kInfinity<Real> ? -kInfinity<Real> : sum;
  }
  [[nodiscard]] SOFTFUSE_INLINE Real cooled(Real score) const {
    return saturated(score, score * cooling.boost * cooling.boost * cooling.inverse);
  }

  // The derivative of capped(), from its result.
  [[nodiscard]] SOFTFUSE_INLINE Real cap_slope(Real capped) const {
    const Real tanh = std::is_same_v<Real, double> ? capped / softcap : capped * inverse_softcap;
    const Real slope = (1 - tanh) * (1 + tanh);
    return slope > 0 ? slope : 0;
  }
  // Finite, so that a gradient of 0 stays 0.
  [[nodiscard]] SOFTFUSE_INLINE Real mask_slope() const { return cooled(1); }
  [[nodiscard]] SOFTFUSE_INLINE Real linear_slope() const { return cooled(scale); }

  // The steps on many values. One loop for each, so that an unused option costs a single branch and
  // each loop vectorises.
  SOFTFUSE_INLINE void scale_all(Real* values, int count) const {
    // A positive factor of at most 1 neither overflows nor harms -inf, and needs no tests.
    if (scale > 0 && scale < 1) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] *= scale;
    } else if (scales()) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] = scaled(values[i]);
    }
  }

  SOFTFUSE_INLINE void mask_all(Real* values, const Real* mask, int count) const {
    // Under half the last place of the largest float, a value cannot carry a finite mask past it.
    constexpr Real kHarmless = 0x1p100;
    int extremes = 0;
    SOFTFUSE_UNROLL
    for (int i = 0; i < count; ++i)
      extremes |= static_cast<int>(!(std::fabs(values[i]) < kHarmless));
    if (extremes == 0) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] += mask[i];
    } else {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] = masked(values[i], mask[i]);
    }
  }

  SOFTFUSE_INLINE void cool_all(Real* values, int count) const {
    if (cools()) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] = cooled(values[i]);
    }
    if (rounds()) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i)
        values[i] = static_cast<float>(saturated(values[i], values[i]));
    }
  }

 private:
  [[nodiscard]] SOFTFUSE_INLINE Real saturated(Real before, Real after) const {
    const bool overflowed = std::fabs(after) > largest && std::fabs(before) < kInfinity<Real>;
    return overflowed ? std::copysign(largest, after) : after;
  }
};

}  // namespace softfuse
