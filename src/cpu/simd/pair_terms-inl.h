// The terms of a product of pairs: those that the instructions add, and the subnormal ones, which
// they leave out.
#if defined(SOFTFUSE_CPU_SIMD_PAIR_TERMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_PAIR_TERMS_INL_H_
#undef SOFTFUSE_CPU_SIMD_PAIR_TERMS_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_PAIR_TERMS_INL_H_
#endif

#include <cfloat>
#include <cstdint>

#include "cpu/simd/memory-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

struct PairDot {
  static HWY_INLINE Vector<float> add(Vector<float> left, Vector<float> right, Vector<float> sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
    return sum;
  }
};

// Whether any of the bfloat16 that it is shown is subnormal.
class SubnormalWatch {
 public:
  HWY_INLINE SubnormalWatch() : least_(hn::Set(kHalves, 0xffff)) {}

  HWY_INLINE void see(Vector<std::uint16_t> bits) {
    least_ = hn::Min(least_, hn::Sub(hn::Add(bits, bits), hn::Set(kHalves, 1)));
  }

  [[nodiscard]] HWY_INLINE bool saw_any() const {
    return !hn::AllFalse(kHalves, hn::Lt(least_, hn::Set(kHalves, 0xff)));
  }

 private:
  static constexpr hn::ScalableTag<std::uint16_t> kHalves{};

  // Of the bits without their sign, less 1, which takes 0 to the top.
  Vector<std::uint16_t> least_;
};

// Of each pair, the number at this depth.
HWY_INLINE Vector<float> number_at(int64_t depth, Vector<float> pairs) {
  const hn::ScalableTag<float> d;
  const auto both = hn::BitCast(hn::ScalableTag<hwy::bfloat16_t>(), pairs);
  return depth % 2 == 0 ? hn::PromoteEvenTo(d, both) : hn::PromoteOddTo(d, both);
}

HWY_INLINE auto is_subnormal(Vector<float> values) {
  return hn::And(hn::Lt(hn::Abs(values), splat(FLT_MIN)), hn::Ne(values, splat(0.0F)));
}

// Adds small * other where `small` is subnormal and the product is not. It goes by way of integers,
// since a multiplication that meets a subnormal takes a hundred times as long on Intel.
HWY_INLINE void add_subnormal_term(Vector<float> small, Vector<float> other, float* target) {
  const hn::ScalableTag<float> d;
  const auto units =
      hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<decltype(d)>(), hn::Abs(small)));
  const auto enlarged =
      hn::IfThenElseZero(is_subnormal(small), hn::Mul(hn::CopySign(units, small), splat(0x1p-24F)));
  const auto term = hn::Mul(enlarged, other);
  const auto counts = hn::And(is_subnormal(small), hn::Ge(hn::Abs(term), splat(0.5F)));
  if (hn::AllFalse(d, counts)) return;
  store<float>(hn::MulAdd(hn::IfThenElseZero(counts, term), splat(0x1p-125F), load<float>(target)),
               target);
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
