// Writes a row's gradients from its coefficients, for a backward pass or a fused epilogue.
#if defined(SOFTFUSE_CPU_LOSS_GRADIENT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_LOSS_GRADIENT_INL_H_
#undef SOFTFUSE_CPU_LOSS_GRADIENT_INL_H_
#else
#define SOFTFUSE_CPU_LOSS_GRADIENT_INL_H_
#endif

#include "core/softmax/gradient.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// The address one fragment after an entry, if entries and rows follow one another as they usually
// do.
inline std::uintptr_t fragment_after(const Matrix& array, int64_t row_offset, int64_t entry) {
  return address_of(array, row_offset + entry + Fragment::kSize);
}

// Returns the span's share of the sum of gradient * score.
template <class Real>
HWY_NOINLINE double apply_generally(const GradientProblem& problem,
                                    const GradientProblem::Row<Real>& row,
                                    const Coefficients<Real>& coefficients, Span span) {
  double moment = 0;
  for_each_fragment(problem.entries, span, [&](Fragment fragment) HWY_ATTR {
    fragment.prefetch({fragment_after(problem.x, row.x_offset, fragment.entry(0)),
                       fragment_after(problem.x_gradient, row.gradient_offset, fragment.entry(0))},
                      size_of(problem.x.dtype));
    moment += problem.apply(row, coefficients, fragment);
  });
  return moment;
}

// Whether nothing but a row's coefficients stands between its entries of x and their gradients.
inline bool has_plain_gradients(const GradientProblem& problem) {
  return !problem.wide && !problem.needs_totals() && !problem.has_score_options() &&
         problem.x_gradient.present() && !problem.target_gradient.present() &&
         problem.entries.rank == 1;
}

// Whether every gradient but the target's is its probability times one number.
inline bool is_proportional(const Coefficients<float>& with) {
  return !with.silent && with.gap == 0 && with.direct == 0 && with.uniform == 0;
}

// Exact enough for a `Result`. In float32, this and the next round like the general form.
template <class Result>
HWY_INLINE Vector<float> proportional_gradient(Vector<float> score, Vector<float> max,
                                               Vector<float> factor) {
  return hn::Mul(unbounded_exp<Result>(hn::Sub(score, max)), factor);
}

HWY_INLINE Vector<float> target_gradient(const Coefficients<float>& with, float score) {
  const auto usual = proportional_gradient<float>(splat(score), splat(with.max),
                                                  splat(with.inverse_sum * with.weight));
  return splat(with.at_target(score, hn::GetLane(usual)));
}

// On the arrays where they lie, which may be the same. The target is counted from `scores`.
template <class T, class Out>
HWY_INLINE void apply_proportionally(const T* scores, Out* gradients, int count,
                                     const Coefficients<float>& with, int64_t target) {
  constexpr int kAhead = 2 * Fragment::kSize;
  const bool has_target = target >= 0 && target < count;
  const auto at_target = target_gradient(with, has_target ? widen(scores[target]) : 0);
  const auto max = splat(with.max);
  const auto factor = splat(with.inverse_sum * with.weight);
  auto read = reinterpret_cast<std::uintptr_t>(scores) + kAhead * sizeof(T);
  auto written = reinterpret_cast<std::uintptr_t>(gradients) + kAhead * sizeof(Out);
  transform<float>(scores, gradients, count, [&](Vector<float> score) HWY_ATTR {
    prefetch(std::exchange(read, read + kLanes<float> * sizeof(T)));
    prefetch(std::exchange(written, written + kLanes<float> * sizeof(Out)));
    return proportional_gradient<Out>(score, max, factor);
  });
  if (has_target) store<float>(at_target, gradients + target, 1);
}

// Whether that can read and write the problem's rows.
inline bool has_rows_in_place(const GradientProblem& problem) {
  return problem.x_gradient.present() && problem.is_contiguous(problem.x) &&
         problem.is_contiguous(problem.x_gradient) &&
         (problem.x.dtype == DType::kFloat32 || problem.x.dtype == problem.x_gradient.dtype);
}

// Whether it also serves those whose gradients are proportional.
inline bool has_plain_rows(const GradientProblem& problem) {
  return has_plain_gradients(problem) && has_rows_in_place(problem);
}

// Calls `visit(scores, gradients)` with such a problem's two arrays.
template <class Visit>
HWY_INLINE void with_plain_rows(const GradientProblem& problem, const Visit& visit) {
  with_element<float>(problem.x_gradient.dtype, [&]<class Out>(Out /*element*/) HWY_ATTR {
    auto* gradients = reinterpret_cast<Out*>(problem.x_gradient.data);
    if (problem.x.dtype == DType::kFloat32) {
      visit(reinterpret_cast<const float*>(problem.x.data), gradients);
    } else {
      visit(reinterpret_cast<const Out*>(problem.x.data), gradients);
    }
  });
}

template <class Real>
HWY_INLINE double apply(const GradientProblem& problem, const GradientProblem::Row<Real>& row,
                        const Coefficients<Real>& with, Span span) {
  if constexpr (std::is_same_v<Real, float>) {
    if (has_plain_rows(problem) && is_proportional(with) && span.size() > 0) {
      with_plain_rows(problem, [&](const auto* scores, auto* gradients) HWY_ATTR {
        apply_proportionally(scores + (row.x_offset + span.first),
                             gradients + (row.gradient_offset + span.first),
                             static_cast<int>(span.size()), with, with.target - span.first);
      });
      return 0;
    }
  }
  return apply_generally(problem, row, with, span);
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
