// The plain form of MatmulGradientSource::differentiate, for a row whose dots are only scaled down
// and hidden outside a span. It rounds like the general one, but takes one pass.
#if defined(SOFTFUSE_CPU_ATTENTION_PLAIN_GRADIENT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_ATTENTION_PLAIN_GRADIENT_INL_H_
#undef SOFTFUSE_CPU_ATTENTION_PLAIN_GRADIENT_INL_H_
#else
#define SOFTFUSE_CPU_ATTENTION_PLAIN_GRADIENT_INL_H_
#endif

#include "core/matmul/gradient.h"
#include "cpu/attention/masks-inl.h"
#include "cpu/matmul/score_gradient-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// In a tile that no mask changes.
template <class Real>
HWY_INLINE bool has_plain_gradient(const MatmulSource& problem, const SourceRow<Real>& row,
                                   const RowTerms<Real>& terms) {
  return std::is_same_v<Real, float> && row.scorer.only_scales_down() && !problem.dropout.active &&
         !terms.is_silent();
}

// Calls `visit(at, probabilities, gradients)` for each vector of a fragment, where the gradients
// are the scores' own, and hidden entries have zeros. Returns whether any entry is visible.
template <class Visit>
HWY_INLINE bool differentiate_plainly(const MatmulSource& problem, const SourceRow<float>& row,
                                      const RowTerms<float> terms, const Fragment& fragment,
                                      float* dots, const float* upstream_dots, const Visit& visit) {
  const int count = fragment.count();
  problem.visible_part(row, fragment).hide(dots);
  std::fill(dots + count, dots + round_up(count, kLanes<float>), -kInfinity<float>);
  const Vector<float> scale = splat(row.scorer.scale);
  auto any_visible = hn::MaskFalse(hn::ScalableTag<float>());
  for (int at = 0; at < count; at += kLanes<float>) {
    const Vector<float> score = hn::Mul(load<float>(dots + at), scale);
    const auto is_visible = hn::Not(hn::Eq(score, splat(-kInfinity<float>)));
    any_visible = hn::Or(any_visible, is_visible);
    const Vector<float> probability = probability_of(score, terms);
    const auto gradient = score_gradient(probability, load<float>(upstream_dots + at), terms);
    visit(at, probability, hn::IfThenElseZero(is_visible, gradient));
  }
  return !hn::AllFalse(hn::ScalableTag<float>(), any_visible);
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
