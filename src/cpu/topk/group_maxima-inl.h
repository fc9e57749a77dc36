// The best entries of any k groups are k entries, so the least of them is a bar for a row's best k.
// With twice as many groups to choose from, not many more than k entries pass it.
#if defined(SOFTFUSE_CPU_TOPK_GROUP_MAXIMA_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_TOPK_GROUP_MAXIMA_INL_H_
#undef SOFTFUSE_CPU_TOPK_GROUP_MAXIMA_INL_H_
#else
#define SOFTFUSE_CPU_TOPK_GROUP_MAXIMA_INL_H_
#endif

#include "cpu/topk/places-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
class GroupMaxima {
 public:
  static bool are_worth_it(int64_t k, int64_t entries) {
    return 2 * k <= Places<Real>::kMost && entries >= 2 * groups_for(k);
  }

  HWY_INLINE explicit GroupMaxima(int64_t k) : k_(static_cast<int>(k)), groups_(groups_for(k)) {
    for (int i = 0; i < groups_; i += kLanes<Real>)
      store<Real>(splat(-kInfinity<Real>), maxima_ + i);
  }

  // A last, partial vector is left out. After a NaN, the bar is only a guess.
  HWY_INLINE void take_in(const Real* ranked, int count) {
    for (int first = 0; first < groups_ && first + kLanes<Real> <= count; first += kLanes<Real>) {
      auto max = load<Real>(maxima_ + next_);
      for (int at = first; at + kLanes<Real> <= count; at += groups_)
        max = hn::Max(max, load<Real>(ranked + at));
      store<Real>(max, maxima_ + next_);
      next_ = next_ + kLanes<Real> < groups_ ? next_ + kLanes<Real> : 0;
    }
  }

  // A key that k entries reach, or else the lowest of all.
  [[nodiscard]] HWY_INLINE typename Rank<Real>::Key bar() const {
    const Places<Real> places(groups_, [&](int i) { return Rank<Real>::of(maxima_[i], 1); });
    int last = 0;
    for (int i = 0; i < groups_; ++i) last += places[i] == k_ - 1 ? i : 0;
    return maxima_[last] > -kInfinity<Real> ? Rank<Real>::of(maxima_[last], 1)
                                            : Rank<Real>::kHidden;
  }

 private:
  static int groups_for(int64_t k) { return round_up(2 * static_cast<int>(k), kLanes<Real>); }

  alignas(kCacheLine) Real maxima_[Places<Real>::kMost];
  int k_;
  int groups_;
  int next_ = 0;
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
