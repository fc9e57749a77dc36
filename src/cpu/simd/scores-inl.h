// Applies the score options to values in a buffer.
#if defined(SOFTFUSE_CPU_SIMD_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_SCORES_INL_H_
#undef SOFTFUSE_CPU_SIMD_SCORES_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_SCORES_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>

#include "core/problems.h"
#include "cpu/simd/memory-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
HWY_NOINLINE void cap_scores(Real softcap, Real* values, int count) {
  transform<Real>(values, values, count, [&](Vector<Real> score) HWY_ATTR {
    const auto tanh = hn::Tanh(hn::ScalableTag<Real>(), hn::Div(score, splat(softcap)));
    // False for -inf and for NaN, which both stay as they are.
    const auto is_capped = hn::Gt(score, splat(-kInfinity<Real>));
    return hn::IfThenElse(is_capped, hn::Mul(tanh, splat(softcap)), score);
  });
}

// By value: the compiler then knows that writing `values` leaves the scorer alone, and vectorises.
template <class Real>
HWY_NOINLINE void apply_scorer(const Scorer<Real> scorer, Real* values, int count) {
  scorer.apply(values, count, [=] { cap_scores(scorer.softcap, values, count); });
}

template <class Real>
void apply_scores(const RowProblem& problem, int64_t row, Real* values, int count) {
  constexpr int kBlock = 512;
  for (int at = 0; at < count; at += kBlock) {
    problem.score<kBlock>(
        row, values + at, std::min(kBlock, count - at),
        [](const auto& scorer, auto* block, int size) { apply_scorer(scorer, block, size); });
  }
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
