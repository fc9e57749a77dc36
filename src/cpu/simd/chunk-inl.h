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

// Into the second-level cache.
HWY_INLINE void prefetch(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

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
    __builtin_prefetch(reinterpret_cast<const void*>(read));  // NOLINT(performance-no-int-to-ptr)
    prefetch(read + to_written_);
  }

  std::uintptr_t read_;
  std::uintptr_t to_written_;
};

// For scores that are in cache already.
struct NoPrefetcher {
  template <int kBytes>
  static void advance() {}
};

// Of at least two vectors' worth. As integers, the max is the greatest if any is positive, and
// otherwise the least.
HWY_INLINE float max_as_integers(const BFloat16* scores, int count) {
  constexpr int kPair = 2 * kLanes<float>;
  const hn::ScalableTag<float> d;
  const hn::ScalableTag<std::int16_t> halves;
  const auto fold = [&](const auto& better) HWY_ATTR {
    const auto* bits = reinterpret_cast<const std::int16_t*>(scores);
    auto best = hn::LoadU(halves, bits + count - kPair);
    HWY_UNROLL(4)
    for (int i = 0; i < count - kPair; i += kPair) best = better(best, hn::LoadU(halves, bits + i));
    return best;
  };
  auto best = fold([](auto a, auto b) HWY_ATTR { return hn::Max(a, b); });
  if (hn::AllTrue(halves, hn::Lt(best, hn::Zero(halves)))) {
    best = fold([](auto a, auto b) HWY_ATTR { return hn::Min(a, b); });
  }
  const auto both = hn::BitCast(hn::ScalableTag<hwy::bfloat16_t>(), best);
  return hn::ReduceMax(d, hn::Max(hn::PromoteEvenTo(d, both), hn::PromoteOddTo(d, both)));
}

// May miss a NaN, or be anything beside one.
template <class Real, class T>
HWY_INLINE Real max_of(const T* scores, int count) {
  constexpr int kStep = kLanes<Real>;
  Vector<Real> even = splat(-kInfinity<Real>);
  Vector<Real> odd = even;
  int i = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (count >= 2 * kStep) return max_as_integers(scores, count);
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

// Also stores each exp(score - max) in `weights`, which has room for a whole last vector, or if
// they are narrower, for a whole last pair. They and their sum are exact enough for a `Result`. A
// score is `score_of` what is stored, and as finite.
template <class Result, class Real, class T, class Weight, class Fetch, class ScoreOf = Unchanged>
HWY_INLINE State<Real> reduce_chunk(const T* scores, int count, Real max, Weight* weights,
                                    Fetch& prefetcher, const ScoreOf& score_of = {}) {
  constexpr int kStep = kLanes<Real>;
  constexpr int kPair = 2 * kStep;
  // Compensation stays out of the inner loop, whose constants need all of AVX2's registers. Adding
  // this many pairs plainly loses at most 4 eps.
  constexpr int kPlainPairs = 8;
  const hn::ScalableTag<Real> d;
  WeightSum<Real, Result> sum(splat(shift_for(max)));
  Vector<Real> first;
  Vector<Real> second;
  const auto term = [&](Vector<Real>& weight, std::ptrdiff_t i, auto... lanes) HWY_ATTR {
    return sum.term(score_of(load<Real>(scores + i, lanes...)), weight);
  };

  const std::ptrdiff_t paired = count & -kPair;
  std::ptrdiff_t i = 0;
  auto terms = splat(Real{0});
  while (true) {
    for (const auto end = std::min(paired, i + kPlainPairs * kPair); i < end; i += kPair) {
      prefetcher.template advance<kPair * sizeof(T)>();
      const auto earlier = term(first, i);
      terms = hn::Add(terms, hn::Add(earlier, term(second, i + kStep)));
      store<Real>(first, second, weights + i);
    }
    if (i == paired) break;
    sum.add(terms);
    terms = splat(Real{0});
  }
  if (const auto left = static_cast<int>(count - i); left > 0) {
    prefetcher.template advance<kPair * sizeof(T)>();
    auto tail = left < kStep ? term(first, i, left) : term(first, i);
    second = splat(Real{0});
    if (left > kStep) tail = hn::Add(tail, term(second, i + kStep, left - kStep));
    if (left > kStep || sizeof(Weight) < sizeof(Real)) {
      store<Real>(first, second, weights + i);
    } else {
      store<Real>(first, weights + i);
    }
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
