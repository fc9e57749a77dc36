// The score options: what happens to a raw value before the softmax sees it.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/numbers.h"

namespace softfuse {

// Division by a temperature, as multiplication by `boost` twice and then by `inverse`: two factors
// would not reach from the smallest float to the largest. `boost` is a power of two. No factor
// undoes another, so a product overflows or underflows only if the result does.
template <class Real>
struct TemperatureScale {
  Real inverse = 1;
  Real boost = 1;

  // A temperature that is not positive and finite makes every score NaN.
  SOFTFUSE_INLINE static TemperatureScale by(double temperature) {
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

  [[nodiscard]] SOFTFUSE_INLINE Real divided(Real value) const {
    return value * boost * boost * inverse;
  }
};

// What a step does to a finite value that it takes past the largest number.
enum class Overflow : std::uint8_t {
  kSaturates,
  // Saturated scores would tie, and share the weight that belongs to the largest. So what grows
  // beyond a quarter of the largest number is replaced by its rank there: the leading bits of what
  // it was before. Neighbouring ranks are so far apart that the larger takes all of the weight.
  kKeepsOrder
};

// `after` is `before` times some factor.
template <class Real>
SOFTFUSE_INLINE Real bounded(Real before, Real after, Overflow overflow) {
  constexpr bool kIsFloat = std::is_same_v<Real, float>;
  using Bits = std::conditional_t<kIsFloat, std::uint32_t, std::uint64_t>;
  constexpr unsigned kAllBits = 8 * sizeof(Bits) - 1;
  constexpr unsigned kToFitTwoBinades = kIsFloat ? 7 : 10;
  const unsigned dropped = overflow == Overflow::kKeepsOrder ? kToFitTwoBinades : kAllBits;
  const auto last_rank = with_bits<Bits>(kLargest<Real>);
  const Bits first_rank = last_rank - (last_rank >> dropped);
  const Real size = std::fabs(before);
  const Real rank = with_bits<Real>(first_rank + (with_bits<Bits>(size) >> dropped));
  const Real limit = with_bits<Real>(first_rank);
  return std::fabs(after) > (size > limit ? size : limit) ? std::copysign(rank, after) : after;
}

template <class Real>
struct Scorer {
  // Under half the last place of the largest float, a value cannot carry a finite mask past it.
  static constexpr Real kHarmless = 0x1p100;

  Overflow overflow = Overflow::kKeepsOrder;
  // Double arithmetic on a narrower input, whose scores must fit the float32 max of a state
  // exactly.
  bool fits_float = false;
  Real scale = 1;
  Real softcap = 0;  // 0: none.
  Real inverse_softcap = 0;
  TemperatureScale<Real> temperature_scale{};

  [[nodiscard]] SOFTFUSE_INLINE bool scales() const { return scale != 1; }
  [[nodiscard]] SOFTFUSE_INLINE bool caps() const { return softcap != 0; }
  [[nodiscard]] SOFTFUSE_INLINE bool applies_temperature() const {
    return temperature_scale.inverse != 1 || temperature_scale.boost != 1;
  }
  [[nodiscard]] SOFTFUSE_INLINE bool changes() const {
    return scales() || caps() || applies_temperature();
  }
  // As attention's usual scale does, which cannot overflow and keeps the order.
  [[nodiscard]] SOFTFUSE_INLINE bool only_scales_down() const {
    return scale > 0 && scale <= 1 && !caps() && !applies_temperature();
  }
  [[nodiscard]] SOFTFUSE_INLINE bool rounds() const {
    return std::is_same_v<Real, double> && fits_float;
  }

  // The steps in two parts. The second keeps the order of a row, but its rounding can make ties. So
  // top-k ranks what the first part gives: x itself, unless a mask is `added` to it.
  [[nodiscard]] SOFTFUSE_INLINE Scorer before_ranking(bool added) const {
    if (added) return {.scale = scale, .softcap = softcap, .inverse_softcap = inverse_softcap};
    return {.scale = scale == 0 ? scale : std::copysign(Real{1}, scale)};
  }
  [[nodiscard]] SOFTFUSE_INLINE Scorer after_ranking(bool added) const {
    if (added) return {.temperature_scale = temperature_scale};
    return {.scale = scale == 0 ? 1 : std::fabs(scale),
            .softcap = softcap,
            .inverse_softcap = inverse_softcap,
            .temperature_scale = temperature_scale};
  }

  [[nodiscard]] SOFTFUSE_INLINE Real scaled(Real x) const {
    const Real product = bounded(x, x * scale, overflow);
    return x == -kInfinity<Real> ? x : product;
  }
  [[nodiscard]] SOFTFUSE_INLINE Real capped(Real score) const {
    // A subnormal float64 softcap has no finite inverse.
    const Real ratio = std::is_same_v<Real, double> ? score / softcap : score * inverse_softcap;
    return score == -kInfinity<Real> ? score : softcap * std::tanh(ratio);
  }
  [[nodiscard]] SOFTFUSE_INLINE Real masked(Real score, Real mask) const {
    const bool are_finite = std::fabs(score) < kInfinity<Real> && mask < kInfinity<Real>;
    const Real sum = are_finite ? within(score + mask, kLargest<Real>) : score + mask;
    return score == -kInfinity<Real> || mask == -kInfinity<Real> ? -kInfinity<Real> : sum;
  }
  [[nodiscard]] SOFTFUSE_INLINE Real with_temperature(Real score) const {
    return bounded(score, temperature_scale.divided(score), overflow);
  }

  // The derivative of capped(), from its result.
  [[nodiscard]] SOFTFUSE_INLINE Real cap_slope(Real capped) const {
    const Real tanh = std::is_same_v<Real, double> ? capped / softcap : capped * inverse_softcap;
    const Real slope = (1 - tanh) * (1 + tanh);
    return slope > 0 ? slope : 0;
  }
  // Finite, so that a gradient of 0 stays 0.
  [[nodiscard]] SOFTFUSE_INLINE Real mask_slope() const { return slope_of(1); }
  [[nodiscard]] SOFTFUSE_INLINE Real linear_slope() const { return slope_of(scale); }

  // The steps on many values. One loop for each, so that an unused option costs a single branch and
  // each loop vectorises.
  SOFTFUSE_INLINE void scale_all(Real* values, int count) const {
    if (!scales()) return;
    if (scale > 0 && is_harmless(scale, values, count)) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] *= scale;
    } else {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] = scaled(values[i]);
    }
  }

  SOFTFUSE_INLINE void mask_all(Real* values, const Real* mask, int count) const {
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

  SOFTFUSE_INLINE void apply_temperature(Real* values, int count) const {
    if (rounds()) {
      // Without the scale, a value is about as large as the float that it came from.
      const Real shrink = caps() || std::fabs(scale) < 1 ? 1 : 1 / std::fabs(scale);
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) {
        const Real before = values[i] * shrink;
        values[i] =
            bounded(static_cast<float>(std::isfinite(before) ? within(before, FLT_MAX) : before),
                    static_cast<float>(with_temperature(values[i])), overflow);
      }
    } else if (!applies_temperature()) {
      return;
    } else if (temperature_scale.boost == 1 &&
               is_harmless(temperature_scale.inverse, values, count)) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] *= temperature_scale.inverse;
    } else {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count; ++i) values[i] = with_temperature(values[i]);
    }
  }

  // The scale and the temperature, for a call without a softcap or a mask.
  SOFTFUSE_INLINE void apply_factors(Real* values, int count) const {
    scale_all(values, count);
    apply_temperature(values, count);
  }

  // Every step, for a fragment without a mask.
  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void apply(const Fragment& fragment, Real* values) const {
    scale_all(values, fragment.count());
    if (caps()) fragment.cap(*this, values);
    apply_temperature(values, fragment.count());
  }

 private:
  // Whether a positive factor takes none of the values far enough to need bounded().
  SOFTFUSE_INLINE static bool is_harmless(Real factor, const Real* values, int count) {
    constexpr Real kModerate = 0x1p62;
    if (factor <= 1) return true;
    int extremes = static_cast<int>(!(factor < kModerate));
    SOFTFUSE_UNROLL
    for (int i = 0; i < count; ++i) {
      const Real size = std::fabs(values[i]);
      extremes |= static_cast<int>(size > kModerate) & static_cast<int>(size < kInfinity<Real>);
    }
    return extremes == 0;
  }

  // For a value that is not NaN.
  SOFTFUSE_INLINE static Real within(Real value, Real largest) {
#ifdef __CUDA_ARCH__
    return fmin(fmax(value, -largest), largest);
#else
    // Those would not vectorise. With std::max, GCC 13 decides that no finite sum can be -inf.
    return std::fabs(value) > largest ? std::copysign(largest, value) : value;
#endif
  }
  [[nodiscard]] SOFTFUSE_INLINE Real slope_of(Real factor) const {
    const Real largest = rounds() ? FLT_MAX : kLargest<Real>;
    return clamped(temperature_scale.divided(factor), -largest, largest);
  }
};

}  // namespace softfuse
