// Losses and backward passes: each thread takes leaves, and walks them run by run.
#include <algorithm>

#include "core/loss/loss.h"
#include "core/softmax/gradient.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/loss/sweep.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/run-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// The address one run after an entry, if entries and rows follow one another as they usually do.
std::uintptr_t run_after(const Matrix& array, int64_t row_offset, int64_t entry) {
  return address_of(array, row_offset + entry + Run::kSize);
}

template <class Problem, class Row>
HWY_NOINLINE auto measure(const Problem& problem, const Row& row, Span leaf) {
  Totals<double, typename Problem::Sums> totals;
  for_each_run(problem.entries, overlap(leaf, problem.measured(row)), [&](Run run) HWY_ATTR {
    const std::uintptr_t next = run_after(problem.x, row.x_offset, run.entry(0));
    run.prefetch({next, next}, size_of(problem.x.dtype));
    totals.merge(problem.measure(row, run));
  });
  return totals;
}

template <class Real>
HWY_NOINLINE double apply(const GradientProblem& problem, const GradientProblem::Row<Real>& row,
                          const Coefficients<Real>& coefficients, Span leaf) {
  double moment = 0;
  for_each_run(problem.entries, leaf, [&](Run run) HWY_ATTR {
    run.prefetch({run_after(problem.x, row.x_offset, run.entry(0)),
                  run_after(problem.x_gradient, row.gradient_offset, run.entry(0))},
                 size_of(problem.x.dtype));
    moment += problem.apply(row, coefficients, run);
  });
  return moment;
}

template <class Real, class Problem>
void sweep_leaf(const Problem& problem, Pass pass, int64_t index, int64_t leaf) {
  const auto row = problem.template sweep_row<Real>(index);
  const Span span = problem.leaves.span_of(leaf, problem.length());
  if (pass == Pass::kMeasure) {
    problem.leaves.at(index, leaf) = measure(problem, row, span);
  } else if constexpr (Problem::kApplies) {
    const Coefficients<Real> coefficients =
        pass == Pass::kApply
            ? problem.template kept<Real>(index)
            : problem.template from_totals<Real>(index, measure(problem, row, span), true);
    const double moment = apply(problem, row, coefficients, span);
    if (problem.temperature_terms != nullptr) problem.keep_moment(index, leaf, moment);
  }
}

template <class Problem>
void sweep_leaves(const Problem& problem, Pass pass, int64_t first, int64_t last) {
  const int64_t per_row = problem.leaves.per_row;
  for (int64_t item = first; item < last; ++item) {
    (problem.wide ? sweep_leaf<double, Problem>
                  : sweep_leaf<float, Problem>)(problem, pass, item / per_row, item % per_row);
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

// A row of one leaf is still in cache for its second pass.
int64_t leaf_length(int /*threads*/, const ScoreSource& /*problem*/) { return int64_t{1} << 18; }

template <class Problem>
void sweep(int threads, const Problem& problem, Pass pass) {
  constexpr int64_t kRowCost = 64;  // In entries.
  auto* solve = SOFTFUSE_DISPATCH(sweep_leaves<Problem>);
  parallel_for(
      problem.rows.count * problem.leaves.per_row,
      useful_threads(threads, problem.rows.count * (problem.length() + kRowCost)),
      [&](int64_t first, int64_t last, int /*thread*/) { solve(problem, pass, first, last); });
}

template void sweep(int, const LossProblem&, Pass);
template void sweep(int, const GradientProblem&, Pass);

}  // namespace softfuse::cpu
#endif
