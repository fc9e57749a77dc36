// Sorts a few keys by counting, for each, those that come before it. That takes time with the
// square of their number, but no branch, and a comparison sort mispredicts every other one.
#if defined(SOFTFUSE_CPU_TOPK_PLACES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_TOPK_PLACES_INL_H_
#undef SOFTFUSE_CPU_TOPK_PLACES_INL_H_
#else
#define SOFTFUSE_CPU_TOPK_PLACES_INL_H_
#endif

#include <type_traits>

#include "core/topk/topk.h"
#include "cpu/simd/memory-inl.h"
#include "cpu/simd/sizes.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// The place of each key when the largest comes first. Equal keys keep their order.
template <class Real>
class Places {
 public:
  static constexpr int kMost = 32 * kLanes<Real>;

  // No `key_at(i)` is absent.
  template <class KeyAt>
  HWY_INLINE Places(int count, const KeyAt& key_at) {
    for (int i = 0; i < count; ++i) keys_[i] = as_signed(key_at(i));
    for (int i = count; i < count + kPadding; ++i) keys_[i] = as_signed(Rank<Real>::kAbsent);
    for (int first = 0; first < count; first += kLanes<Real>) find(first, count);
  }

  HWY_INLINE int operator[](int i) const { return static_cast<int>(places_[i]); }

 private:
  using Key = typename Rank<Real>::Key;
  using Signed = std::make_signed_t<Key>;  // Which x86 compares in one instruction.
  static constexpr int kChains = std::min(4, kLanes<Real>);
  static constexpr int kPadding = kLanes<Real>;

  static HWY_INLINE Signed as_signed(Key key) {
    return static_cast<Signed>(key ^ Rank<Real>::kSign);
  }

  HWY_INLINE void find(int first, int count) {
    const hn::ScalableTag<Signed> d;
    const auto own = hn::Load(d, keys_ + first);
    const auto one = hn::Set(d, 1);
    Vector<Signed> before[kChains];
    for (int i = 0; i < kChains; ++i) before[i] = hn::Zero(d);
    const auto count_above = [&](int begin, int end, const auto& bar_for) HWY_ATTR {
      for (int at = begin; at < end; at += kChains) {
        HWY_UNROLL(4)
        for (int i = 0; i < kChains; ++i) {
          const auto precedes = hn::Gt(hn::Set(d, keys_[at + i]), bar_for(at + i));
          before[i] = hn::MaskedAddOr(before[i], precedes, before[i], one);
        }
      }
    };
    // An earlier key wins a tie, so its bar is one lower.
    const auto lower = hn::Sub(own, one);
    count_above(0, first, [&](int /*at*/) HWY_ATTR { return lower; });
    count_above(first, std::min(first + kLanes<Real>, count), [&](int at) HWY_ATTR {
      return hn::IfThenElse(hn::FirstN(d, at - first + 1), own, lower);
    });
    count_above(first + kLanes<Real>, count, [&](int /*at*/) HWY_ATTR { return own; });
    for (int i = 1; i < kChains; ++i) before[0] = hn::Add(before[0], before[i]);
    hn::Store(before[0], d, places_ + first);
  }

  alignas(kCacheLine) Signed keys_[kMost + kPadding];
  alignas(kCacheLine) Signed places_[kMost];
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
