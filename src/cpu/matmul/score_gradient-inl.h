// MatmulGradientSource::differentiate for a vector of scores that no option has changed but a
// scale.
#if defined(SOFTFUSE_CPU_MATMUL_SCORE_GRADIENT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_MATMUL_SCORE_GRADIENT_INL_H_
#undef SOFTFUSE_CPU_MATMUL_SCORE_GRADIENT_INL_H_
#else
#define SOFTFUSE_CPU_MATMUL_SCORE_GRADIENT_INL_H_
#endif

#include "core/matmul/gradient.h"
#include "cpu/simd/memory-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

HWY_INLINE Vector<float> probability_of(Vector<float> score, const RowTerms<float>& terms) {
  return hn::Mul(unbounded_exp<float>(hn::Sub(score, splat(terms.max))), splat(terms.inverse_sum));
}

HWY_INLINE Vector<float> score_gradient(Vector<float> probability, Vector<float> u,
                                        const RowTerms<float>& terms) {
  return hn::Mul(probability,
                 hn::IfThenElse(hn::Eq(probability, splat(1.0F)), splat(terms.of_state),
                                hn::Add(u, splat(terms.offset))));
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
