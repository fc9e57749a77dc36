// The CPU's fragment: see core/source.h. Each step is a short loop over buffers in the first-level
// cache.
#if defined(SOFTFUSE_CPU_SIMD_FRAGMENT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_FRAGMENT_INL_H_
#undef SOFTFUSE_CPU_SIMD_FRAGMENT_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_FRAGMENT_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "core/source.h"
#include "cpu/simd/chunk-inl.h"
#include "cpu/simd/slots.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// The sum of `term(at)` over a fragment's whole vectors and `term(at, lanes)` for the rest, in
// short chains.
template <class Real, class Term>
HWY_INLINE Real sum_of_vectors(int count, const Term& term) {
  constexpr int kStep = kLanes<Real>;
  constexpr int kChain = 8 * kStep;
  const hn::ScalableTag<Real> d;
  auto total = hn::Zero(d);
  int at = 0;
  for (; at + kChain <= count; at += kChain) {
    auto sum = term(at);
    HWY_UNROLL(8)
    for (int i = kStep; i < kChain; i += kStep) sum = hn::Add(sum, term(at + i));
    total = hn::Add(total, sum);
  }
  auto sum = hn::Zero(d);
  for (; at + kStep <= count; at += kStep) sum = hn::Add(sum, term(at));
  if (at < count) {
    sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(d, count - at), term(at, count - at)));
  }
  return hn::ReduceSum(d, hn::Add(total, sum));
}

// Consecutive entries.
class Fragment : public Slots {
 public:
  static constexpr int kSize = kFragmentSize;
  static constexpr int kAdjacent = kSize;
  static constexpr bool kOnlyX = false;

  Fragment(const Extent& entries, int64_t first, int count)
      : Slots(first, count), entries_(&entries) {}

  [[nodiscard]] Fragment within(Span span) const {
    Fragment fragment = *this;
    fragment.hold_only(span);
    return fragment;
  }

  // While exp() works, the next fragment's memory is fetched: as many `bytes` for each entry.
  void prefetch(const Prefetcher& prefetcher, int bytes) {
    prefetcher_ = prefetcher;
    prefetched_bytes_ = bytes;
  }

  template <class Real>
  void hide(Real* values) const {
    fill_unheld(values, -kInfinity<Real>);
  }

  template <class Real>
  HWY_NOINLINE void load(const Matrix& array, int64_t row_offset, Real* values) const {
    fill_unheld(values, Real{0});
    for_each_line(array, row_offset,
                  [&](const Line& line, int at, int size) { gather(line, values + at, size); });
  }

  // The slots in the array itself, or null unless they lie there as adjacent floats.
  [[nodiscard]] float* in_place(const Matrix& array, int64_t row_offset) const {
    const bool is_dense = array.dtype == DType::kFloat32 && entries_->rank <= 1 &&
                          array.entries.step[0] == 1 && end_of_held() - first_held() == count();
    return is_dense ? reinterpret_cast<float*>(array.data) + row_offset + entry(0) : nullptr;
  }

  // Those, or else a copy in `buffer`.
  const float* view(const Matrix& array, int64_t row_offset, float* buffer) const {
    if (const float* own = in_place(array, row_offset)) return own;
    load(array, row_offset, buffer);
    return buffer;
  }

  template <class Real>
  HWY_NOINLINE void store(const Matrix& array, int64_t row_offset, const Real* values) const {
    for_each_line(array, row_offset,
                  [&](const Line& line, int at, int size) { scatter(values + at, line, size); });
  }

  template <class Real>
  HWY_NOINLINE void cap(const Scorer<Real>& scorer, Real* values) const {
    const auto softcap = splat(scorer.softcap);
    transform<Real>(values, values, count(), [&](Vector<Real> score) HWY_ATTR {
      const auto tanh = hn::Tanh(hn::ScalableTag<Real>(), hn::Div(score, softcap));
      // False for -inf and for NaN, which both stay as they are.
      const auto is_capped = hn::Gt(score, splat(-kInfinity<Real>));
      return hn::IfThenElse(is_capped, hn::Mul(tanh, softcap), score);
    });
  }

  template <class Real>
  HWY_NOINLINE void exp(const Real* scores, Real shift, Real* weights) const {
    Prefetcher prefetcher = prefetcher_;
    const int step = prefetched_bytes_ * kLanes<Real>;
    transform<Real>(scores, weights, count(), [&](Vector<Real> score) HWY_ATTR {
      if (step > 0) prefetcher.advance_within_line(step);
      return unbounded_exp<Real>(hn::Sub(score, splat(shift)));
    });
  }

  // Of positive normal numbers.
  template <class Real>
  HWY_NOINLINE void log(Real* values, bool /*roughly*/) const {
    transform<Real>(values, values, count(), [](Vector<Real> value) HWY_ATTR {
      return hn::Log(hn::ScalableTag<Real>(), value);
    });
  }

  // May miss a NaN, which the sum of the weights then keeps.
  template <class Real>
  [[nodiscard]] HWY_NOINLINE Real max(const Real* values) const {
    return max_of<Real>(values, count());
  }

  template <class Real>
  [[nodiscard]] HWY_NOINLINE Real sum(const Real* values) const {
    return sum_of_vectors<Real>(count(), [&](int at, auto... lanes) HWY_ATTR {
      return HWY_NAMESPACE::load<Real>(values + at, lanes...);
    });
  }

 private:
  template <class Real>
  void fill_unheld(Real* values, Real value) const {
    std::fill(values, values + first_held(), value);
    std::fill(values + end_of_held(), values + count(), value);
  }

  template <class Visit>
  void for_each_line(const Matrix& array, int64_t row_offset, const Visit& visit) const {
    const int64_t innermost = entries_->size[0];
    for (int at = first_held(); at < end_of_held();) {
      int size = end_of_held() - at;
      if (entries_->rank > 1) {
        size = static_cast<int>(std::min<int64_t>(size, innermost - entry(at) % innermost));
      }
      const int64_t offset = row_offset + offset_of(*entries_, array.entries, entry(at));
      visit(Line::of(array, offset, array.entries.step[0]), at, size);
      at += size;
    }
  }

  const Extent* entries_;
  Prefetcher prefetcher_{0, 0};
  int prefetched_bytes_ = 0;
};

// Calls `visit(fragment)` for each fragment of a span.
template <class Visit>
HWY_INLINE void for_each_fragment(const Extent& entries, Span span, const Visit& visit) {
  for (int64_t first = span.first; first < span.last; first += Fragment::kSize) {
    visit(Fragment(entries, first,
                   static_cast<int>(std::min<int64_t>(span.last - first, Fragment::kSize))));
  }
}

// The scores of `count` entries from `start`.
template <class Real>
HWY_NOINLINE void read_scores(const ScoreSource& source, int64_t index, int64_t start, int count,
                              Real* HWY_RESTRICT scores) {
  const SourceRow<Real> row = source.row<Real>(index);
  for_each_fragment(source.entries, {start, start + count}, [&](const Fragment& fragment) HWY_ATTR {
    source.read(row, fragment, scores + (fragment.entry(0) - start));
  });
}

// Applies dropout to `count` probabilities from `start`, which lie `step` apart.
template <class Real>
HWY_NOINLINE void drop(const ScoreSource& source, int64_t row, int64_t start, int count,
                       Real* probabilities, std::ptrdiff_t step) {
  const auto scale = static_cast<Real>(source.dropout.scale);
  source.dropout_of(row).for_each(start, count, [&](int i, bool dropped) {
    probabilities[i * step] *= scale * static_cast<Real>(!dropped);
  });
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
