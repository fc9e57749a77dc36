// exp and the sum of its results. Like every -inl.h, this is included once per instruction set.
#if defined(SOFTFUSE_CPU_SIMD_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_MATH_INL_H_
#undef SOFTFUSE_CPU_SIMD_MATH_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_MATH_INL_H_
#endif

#include <hwy/highway.h>

#include <array>
#include <numbers>
#include <type_traits>

#include "core/state.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Real>
using Vector = hn::Vec<hn::ScalableTag<Real>>;
template <class Real>
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(hn::ScalableTag<Real>()));

template <class Real>
HWY_INLINE Vector<Real> splat(Real value) {
  return hn::Set(hn::ScalableTag<Real>(), value);
}

// How exact exp must be: enough for the results that it goes into, which have type `Result`.
// These are exp(r) for |r| <= ln(2) / 2, highest power first, with a constant term of exactly 1.
template <class Result>
constexpr auto exp_polynomial() {
  if constexpr (std::is_same_v<Result, BFloat16>) {
    // Minimax, with a relative error of 1.1e-4: under 0.03 of the result's last place.
    return std::array{0.165179461F, 0.504131198F, 1.00019586F, 1.0F};
  } else if constexpr (std::is_same_v<Result, Float16>) {
    // 2.9e-6: under 0.01 of the last place.
    return std::array{0.0415138155F, 0.167874977F, 0.50003016F, 0.9999668F, 1.0F};
  } else if constexpr (std::is_same_v<Result, float>) {
    // Under 0.9 eps.
    return std::array{0.00829029921F, 0.0418980196F, 0.166676372F,
                      0.499991477F,   0.999999702F,  1.0F};
  } else {
    std::array<double, 14> taylor{};  // The first term left out is under 0.02 eps.
    double factorial = 1;
    for (std::size_t power = 0; power < taylor.size(); ++power) {
      taylor[taylor.size() - 1 - power] = 1 / factorial;
      factorial *= static_cast<double>(power + 1);
    }
    return taylor;
  }
}

// Keeps NaN, as x86's max does when that is its second operand.
template <class V>
HWY_INLINE V at_least(V lowest, V x) {
  return HWY_ARCH_X86 ? hn::Max(lowest, x) : hn::IfThenElse(hn::Lt(x, lowest), lowest, x);
}

template <class Real>
inline constexpr Real kLargestExponent = std::is_same_v<Real, float> ? 88.3F : Real{709.25};

template <class V, class Coefficients>
HWY_INLINE V polynomial(const Coefficients& highest_first, V x) {
  V value = splat(highest_first[0]);
  HWY_UNROLL(16)
  for (std::size_t i = 1; i < highest_first.size(); ++i)
    value = hn::MulAdd(value, x, splat(highest_first[i]));
  return value;
}

#if HWY_TARGET == HWY_AVX3
// For a 16-bit result. AVX-512 takes a power's fraction, and scales by the rest, in one
// instruction each.
template <class Result>
HWY_INLINE Vector<float> rough_exp2(Vector<float> power) {
  // 2^f for 0 <= f < 1. Minimax, with relative errors of 8.6e-5 and 2.9e-6.
  constexpr auto kPolynomial = [] {
    if constexpr (std::is_same_v<Result, BFloat16>) {
      return std::array{0.0770671974F, 0.227644822F, 0.695116825F, 1.0F};
    } else {
      return std::array{0.0134266838F, 0.0522424765F, 0.241280198F, 0.693044841F, 1.0F};
    }
  }();
  const Vector<float> fraction{
      _mm512_reduce_ps(power.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  const __mmask16 is_normal = _mm512_cmp_ps_mask(power.raw, splat(-126.0F).raw, _CMP_NLT_UQ);
  return {_mm512_maskz_scalef_ps(is_normal, polynomial(kPolynomial, fraction).raw, power.raw)};
}
#endif

// exp(x) for x below kLargestExponent, with a relative error under eps * (1 + |x| / 2) beside the
// polynomial's. Subnormal results may be 0. Highway's Exp does not serve: it turns NaN into 0.
template <class Result, class V, class Real = hn::TFromV<V>>
HWY_INLINE V bounded_exp(V x) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(Result) == 2) {
    return rough_exp2<Result>(hn::Mul(x, splat(std::numbers::log2e_v<float>)));
  }
#endif
  constexpr bool kIsFloat = std::is_same_v<Real, float>;
  constexpr int kFractionBits = kIsFloat ? 23 : 52;
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  constexpr Real kRounder = kIsFloat ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  // Its power of two has a biased exponent of 0, which makes the result 0.
  constexpr Real kLowest = kIsFloat ? -88 : -709;
  const hn::DFromV<V> d;
  const hn::RebindToUnsigned<decltype(d)> bits;

  x = at_least(splat(kLowest), x);
  const V biased = hn::MulAdd(x, splat(std::numbers::log2e_v<Real>), splat(kRounder));
  const V power = hn::Sub(biased, splat(kRounder));
  V r;
  if constexpr (kIsFloat) {
    r = hn::NegMulAdd(power, splat(std::numbers::ln2_v<float>), x);
  } else {
    // ln(2) in two parts, the first short enough that its product with `power` is exact.
    r = hn::NegMulAdd(power, splat(0x1.62e42feep-1), x);  // NOLINT(modernize-use-std-numbers)
    r = hn::NegMulAdd(power, splat(0x1.a39ef35793c76p-33), r);
  }

  constexpr auto kPolynomial = exp_polynomial<Result>();
  const V value = polynomial(kPolynomial, r);
  const V two_to_power = hn::BitCast(d, hn::ShiftLeft<kFractionBits>(hn::BitCast(bits, biased)));
  return hn::Mul(value, two_to_power);
}

// exp(x) where a caller's state may have a max below some scores.
template <class Result, class V, class Real = hn::TFromV<V>>
HWY_INLINE V unbounded_exp(V x) {
  return hn::IfThenElse(hn::Gt(x, splat(kLargestExponent<Real>)), splat(kInfinity<Real>),
                        bounded_exp<Result>(x));
}

// Sums exp(score - shift) in each lane. Kahan's compensation keeps small terms that follow a large
// one; it is paid once per add(), so callers add a few terms first.
template <class Real, class Result = Real>
class WeightSum {
 public:
  using V = Vector<Real>;
  static constexpr bool kCountsTies = std::is_same_v<Real, double>;

  HWY_INLINE explicit WeightSum(V shift) : offset_(hn::Neg(shift)) {}

  // Returns the score's term for add(), and sets its weight.
  HWY_INLINE V term(V score, V& weight) {
    const V distance = hn::Add(score, offset_);
    weight = bounded_exp<Result>(distance);
    if constexpr (kCountsTies) {
      const auto is_tie = hn::Eq(distance, splat(Real{0}));
      ties_ = hn::Add(ties_, hn::IfThenElseZero(is_tie, weight));
      return hn::IfThenZeroElse(is_tie, weight);
    } else {
      return weight;
    }
  }

  HWY_INLINE void add(V terms) {
    const V corrected = hn::Sub(terms, excess_);
    const V sum = hn::Add(rest_, corrected);
    excess_ = hn::Sub(hn::Sub(sum, rest_), corrected);
    rest_ = sum;
  }

  [[nodiscard]] HWY_INLINE V ties() const { return ties_; }
  [[nodiscard]] HWY_INLINE V rest() const { return rest_; }
  // What rest() would be after add(terms).
  [[nodiscard]] HWY_INLINE V rest_with(V terms) const {
    return hn::Add(rest_, hn::Sub(terms, excess_));
  }

 private:
  V offset_;  // Added, because x86 can then take the score straight from memory.
  V ties_ = splat(Real{0});
  V rest_ = splat(Real{0});
  V excess_ = splat(Real{0});
};

// Vector max instructions may drop a NaN, but the sum never does. A NaN sum comes from a NaN score
// or from +inf, and only then are the scores read again to tell which.
template <class T>
double max_of_special(const T* scores, int count, int stride) {
  for (int i = 0; i < count; ++i, scores += stride) {
    if (std::isnan(widen(*scores))) return kNaN<double>;
  }
  return kInfinity<double>;
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
