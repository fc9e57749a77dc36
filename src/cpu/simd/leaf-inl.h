// The state of a run of scores that fits the first-level cache.
#if defined(SOFTFUSE_CPU_SIMD_LEAF_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_LEAF_INL_H_
#undef SOFTFUSE_CPU_SIMD_LEAF_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_LEAF_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "core/state.h"
#include "cpu/simd/memory-inl.h"
#include "cpu/tiles.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Addresses, not pointers: they are guesses, and may lie past the arrays.
struct Upcoming {
  std::uintptr_t read;
  std::uintptr_t written;  // 0: nothing.
};

// Fetches upcoming memory at the pace of the arithmetic, so that the two overlap. The hardware's
// prefetcher alone would idle through each pass over cached data.
template <class Real, class T>
class Prefetcher {
 public:
  HWY_INLINE explicit Prefetcher(Upcoming upcoming)
      : read_(upcoming.read), to_written_(upcoming.written == 0 ? 0 : upcoming.written - read_) {}

  HWY_INLINE void advance(int vectors) {
    const std::size_t bytes = sizeof(T) * kLanes<Real> * vectors;
    for (std::size_t at = 0; at < bytes; at += kCacheLine) {
      // NOLINTBEGIN(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(read_ + at));
      if (to_written_ != 0)
        __builtin_prefetch(reinterpret_cast<const void*>(read_ + to_written_ + at), 0, 2);
      // NOLINTEND(performance-no-int-to-ptr)
    }
    read_ += bytes;
  }

 private:
  std::uintptr_t read_;
  std::uintptr_t to_written_;
};

// May miss a NaN.
template <class Real, class T>
HWY_INLINE Real max_of(const T* scores, int count) {
  constexpr int kStep = kLanes<Real>;
  Vector<Real> even = splat(-kInfinity<Real>);
  Vector<Real> odd = even;
  int i = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Order does not matter to a max, so each half of a word widens where it lies.
    const hn::ScalableTag<float> d;
    for (; i + 2 * kStep <= count; i += 2 * kStep) {
      const auto pairs = hn::LoadU(hn::ScalableTag<hwy::bfloat16_t>(),
                                   reinterpret_cast<const hwy::bfloat16_t*>(scores + i));
      even = hn::Max(even, hn::PromoteEvenTo(d, pairs));
      odd = hn::Max(odd, hn::PromoteOddTo(d, pairs));
    }
  }
  for (; i + 4 * kStep <= count; i += 4 * kStep) {
    even = hn::Max(even, hn::Max(load<Real>(scores + i), load<Real>(scores + i + kStep)));
    odd = hn::Max(odd,
                  hn::Max(load<Real>(scores + i + 2 * kStep), load<Real>(scores + i + 3 * kStep)));
  }
  for (; i + kStep <= count; i += kStep) even = hn::Max(even, load<Real>(scores + i));
  if (i < count) odd = hn::Max(odd, load<Real>(scores + i, count - i));
  return hn::ReduceMax(hn::ScalableTag<Real>(), hn::Max(even, odd));
}

// Also stores each exp(score - max) in `weights`, which has room for a whole last vector.
template <class Real, class T>
HWY_INLINE State<double> reduce_leaf(const T* scores, int count, Real max, Real* weights,
                                     Upcoming upcoming) {
  constexpr int kStep = kLanes<Real>;
  const hn::ScalableTag<Real> d;
  WeightSum<Real> sum(splat(shift_for(max)));
  const auto weigh = [&](Vector<Real> score, int i) HWY_ATTR {
    Vector<Real> weight;
    const Vector<Real> term = sum.term(score, weight);
    hn::StoreU(weight, d, weights + i);
    return term;
  };
  const auto term = [&](int i) HWY_ATTR { return weigh(load<Real>(scores + i), i); };

  Prefetcher<Real, T> prefetcher(upcoming);
  int i = 0;
  for (; i + 4 * kStep <= count; i += 4 * kStep) {
    prefetcher.advance(4);
    const auto first = term(i);
    const auto pair = hn::Add(first, term(i + kStep));
    const auto third = term(i + 2 * kStep);
    sum.add(hn::Add(pair, hn::Add(third, term(i + 3 * kStep))));
  }
  if (i < count) {
    prefetcher.advance(4);
    auto terms = splat(Real{0});
    for (; i + kStep <= count; i += kStep) terms = hn::Add(terms, term(i));
    if (i < count) terms = hn::Add(terms, weigh(load<Real>(scores + i, count - i), i));
    sum.add(terms);
  }

  const double rest = hn::ReduceSum(d, sum.rest());
  const double ties = sum.kCountsTies ? hn::ReduceSum(d, sum.ties()) : 0;
  return {.max = HWY_UNLIKELY(std::isnan(rest)) ? max_of_special(scores, count, 1) : max,
          .sum = {.ties = ties, .rest = rest}};
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
