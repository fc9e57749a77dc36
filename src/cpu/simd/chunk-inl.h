// The state of a fragment of scores that fits the first-level cache.
#if defined(SOFTFUSE_CPU_SIMD_CHUNK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_CHUNK_INL_H_
#undef SOFTFUSE_CPU_SIMD_CHUNK_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_CHUNK_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/state.h"
#include "cpu/simd/memory-inl.h"
#include "cpu/simd/sizes.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Fetches upcoming memory at the pace of the arithmetic, so that the two overlap. The hardware's
// prefetcher alone would idle through each pass over cached data.
class Prefetcher {
 public:
  // Addresses, not pointers: they are guesses, and may lie past the arrays. With nothing to write,
  // both are the same, which costs less than a branch.
  HWY_INLINE Prefetcher(std::uintptr_t read, std::uintptr_t written)
      : read_(read), to_written_(written - read) {}

  template <int kBytes>
  HWY_INLINE void advance() {
    for (int at = 0; at < kBytes; at += kCacheLine) fetch(read_ + at);
    read_ += kBytes;
  }

  HWY_INLINE void advance_within_line(int bytes) { fetch(std::exchange(read_, read_ + bytes)); }

 private:
  HWY_INLINE void fetch(std::uintptr_t read) const {
    // NOLINTBEGIN(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(read));
    __builtin_prefetch(reinterpret_cast<const void*>(read + to_written_), 0, 2);
    // NOLINTEND(performance-no-int-to-ptr)
  }

  std::uintptr_t read_;
  std::uintptr_t to_written_;
};

// May miss a NaN, or be anything beside one.
template <class Real, class T>
HWY_INLINE Real max_of(const T* scores, int count) {
  constexpr int kStep = kLanes<Real>;
  Vector<Real> even = splat(-kInfinity<Real>);
  Vector<Real> odd = even;
  int i = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    // As integers, the max is the greatest if any is positive, and otherwise the least.
    const hn::ScalableTag<float> d;
    const hn::ScalableTag<std::int16_t> halves;
    const auto pairs = [&](int at) HWY_ATTR {
      return hn::LoadU(halves, reinterpret_cast<const std::int16_t*>(scores + at));
    };
    if (count >= 2 * kStep) {
      auto greatest = pairs(count - 2 * kStep);
      auto least = greatest;
      HWY_UNROLL(4)
      for (; i < count - 2 * kStep; i += 2 * kStep) {
        greatest = hn::Max(greatest, pairs(i));
        least = hn::Min(least, pairs(i));
      }
      const auto best =
          hn::BitCast(hn::ScalableTag<hwy::bfloat16_t>(),
                      hn::IfThenElse(hn::Lt(greatest, hn::Zero(halves)), least, greatest));
      return hn::ReduceMax(d, hn::Max(hn::PromoteEvenTo(d, best), hn::PromoteOddTo(d, best)));
    }
  } else {
    for (; i + 4 * kStep <= count; i += 4 * kStep) {
      even = hn::Max(even, hn::Max(load<Real>(scores + i), load<Real>(scores + i + kStep)));
      odd = hn::Max(
          odd, hn::Max(load<Real>(scores + i + 2 * kStep), load<Real>(scores + i + 3 * kStep)));
    }
  }
  for (; i + kStep <= count; i += kStep) even = hn::Max(even, load<Real>(scores + i));
  if (i < count) odd = hn::Max(odd, load<Real>(scores + i, count - i));
  return hn::ReduceMax(hn::ScalableTag<Real>(), hn::Max(even, odd));
}

// Also stores each exp(score - max) in `weights`, which has room for a whole last vector. They and
// their sum are exact enough for a `Result`. A score is `score_of` what is stored, and as finite.
template <class Result, class Real, class T, class ScoreOf = Unchanged>
HWY_INLINE State<Real> reduce_chunk(const T* scores, int count, Real max, Real* weights,
                                    Prefetcher& prefetcher, const ScoreOf& score_of = {}) {
  constexpr int kStep = kLanes<Real>;
  constexpr int kPair = 2 * kStep;
  // Compensation stays out of the inner loop, whose constants need all of AVX2's registers. Adding
  // this many pairs plainly loses at most 4 eps.
  constexpr int kPlainPairs = 8;
  const hn::ScalableTag<Real> d;
  WeightSum<Real, Result> sum(splat(shift_for(max)));
  const auto exponentiate = [&](Vector<Real> score, std::ptrdiff_t i) HWY_ATTR {
    Vector<Real> weight;
    const Vector<Real> term = sum.term(score_of(score), weight);
    hn::StoreU(weight, d, weights + i);
    return term;
  };
  const auto term = [&](std::ptrdiff_t i)
                        HWY_ATTR { return exponentiate(load<Real>(scores + i), i); };

  const std::ptrdiff_t paired = count & -kPair;
  std::ptrdiff_t i = 0;
  auto terms = splat(Real{0});
  while (true) {
    for (const auto end = std::min(paired, i + kPlainPairs * kPair); i < end; i += kPair) {
      prefetcher.advance<kPair * sizeof(T)>();
      const auto first = term(i);
      terms = hn::Add(terms, hn::Add(first, term(i + kStep)));
    }
    if (i == paired) break;
    sum.add(terms);
    terms = splat(Real{0});
  }
  if (i < count) {
    prefetcher.advance<kPair * sizeof(T)>();
    auto tail = splat(Real{0});
    if (i + kStep <= count) tail = term(std::exchange(i, i + kStep));
    if (i < count) tail = hn::Add(tail, exponentiate(load<Real>(scores + i, count % kStep), i));
    terms = hn::Add(terms, tail);
  }

  const Real rest = hn::ReduceSum(d, sum.rest_with(terms));
  if (HWY_UNLIKELY(std::isnan(rest))) max = static_cast<Real>(max_of_special(scores, count, 1));
  if constexpr (std::is_same_v<Sum<Real>, SplitSum>) {
    return {.max = max, .sum = {.ties = hn::ReduceSum(d, sum.ties()), .rest = rest}};
  } else {
    return {.max = max, .sum = rest};
  }
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
