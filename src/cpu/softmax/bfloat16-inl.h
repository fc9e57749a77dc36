// The plain bfloat16 softmax on AVX-512. It keeps the even and the odd entries of each cache line
// in a vector each, so that neither widening nor narrowing them crosses lanes.
#if defined(SOFTFUSE_CPU_SOFTMAX_BFLOAT16_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SOFTMAX_BFLOAT16_INL_H_
#undef SOFTFUSE_CPU_SOFTMAX_BFLOAT16_INL_H_
#else
#define SOFTFUSE_CPU_SOFTMAX_BFLOAT16_INL_H_
#endif

#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "cpu/simd/chunk-inl.h"

namespace softfuse::cpu::HWY_NAMESPACE {

// An exponential in that order. Arrays of them hold whole pairs of vectors.
struct Unzipped {
  float value;
};

// How the row kernels keep the exponentials for a `Result`.
template <class Real, class Result>
using KeptWeight =
    std::conditional_t<HWY_TARGET == HWY_AVX3 && std::is_same_v<Result, BFloat16>, Unzipped, Real>;

}  // namespace softfuse::cpu::HWY_NAMESPACE

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class PowerOf>
HWY_INLINE float sum_unzipped(const BFloat16* scores, int count, float* weights,
                              Prefetcher& prefetcher, const PowerOf& power_of) {
  constexpr int kStep = kLanes<float>;
  constexpr int kPair = 2 * kStep;
  const hn::ScalableTag<float> d;
  const hn::ScalableTag<std::uint16_t> halves;
  const auto* bits = reinterpret_cast<const std::uint16_t*>(scores);
  Vector<float> sum = hn::Zero(d);
  const auto add = [&](Vector<std::uint16_t> pairs, std::ptrdiff_t at) HWY_ATTR {
    prefetcher.advance<kCacheLine>();
    const auto both = hn::BitCast(hn::ScalableTag<hwy::bfloat16_t>(), pairs);
    const Vector<float> even = rough_exp2<BFloat16>(power_of(hn::PromoteEvenTo(d, both)));
    const Vector<float> odd = rough_exp2<BFloat16>(power_of(hn::PromoteOddTo(d, both)));
    store<float>(even, odd, weights + at);
    sum = hn::Add(sum, hn::Add(even, odd));
  };
  std::ptrdiff_t at = 0;
  for (; at + kPair <= count; at += kPair) add(hn::LoadU(halves, bits + at), at);
  if (at < count) {
    constexpr std::uint16_t kMinusInfinity = 0xff80;
    add(hn::LoadNOr(hn::Set(halves, kMinusInfinity), halves, bits + at, count - at), at);
  }
  return hn::ReduceSum(d, sum);
}

template <class Result>
HWY_INLINE State<float> reduce_chunk(const BFloat16* scores, int count, float max,
                                     Unzipped* weights, Prefetcher& prefetcher) {
  // Up to here, rounding max * log2(e) moves a result by under 0.003 of its last place.
  constexpr float kModerate = 256;
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  const auto sum_with = [&](const auto& power_of) HWY_ATTR {
    return sum_unzipped(scores, count, &weights->value, prefetcher, power_of);
  };
  const float sum = std::fabs(max) <= kModerate
                        ? sum_with([offset = splat(-max * kLog2E)](Vector<float> score) HWY_ATTR {
                            return hn::MulAdd(score, splat(kLog2E), offset);
                          })
                        : sum_with([shift = splat(shift_for(max))](Vector<float> score) HWY_ATTR {
                            return hn::Mul(hn::Sub(score, shift), splat(kLog2E));
                          });
  if (HWY_UNLIKELY(std::isnan(sum))) max = static_cast<float>(max_of_special(scores, count, 1));
  return {.max = max, .sum = sum};
}

template <class Real, class Function>
HWY_INLINE void transform(const Unzipped* source, TiesUpBFloat16* target, int count,
                          const Function& function) {
  constexpr int kStep = kLanes<float>;
  constexpr int kPair = 2 * kStep;
  const hn::ScalableTag<std::uint16_t> halves;
  const auto zipped = [&](std::ptrdiff_t at) HWY_ATTR {
    const auto even = round_ties_up(function(load<float>(&source[at].value)));
    const auto odd = round_ties_up(function(load<float>(&source[at + kStep].value)));
    const auto upper = hn::Set(hn::ScalableTag<std::uint32_t>(), 0xffff0000);
    return hn::BitCast(halves, hn::OrAnd(hn::ShiftRight<16>(even), odd, upper));
  };
  std::ptrdiff_t at = 0;
  for (; at + kPair <= count; at += kPair) hn::StoreU(zipped(at), halves, &target[at].bits);
  if (at < count) hn::StoreN(zipped(at), halves, &target[at].bits, count - at);
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
