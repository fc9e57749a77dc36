// Losses and backward passes: each thread takes chunks, and goes through them fragment by fragment.
#include <algorithm>

#include "core/loss/divergence.h"
#include "core/loss/loss.h"
#include "core/product.h"
#include "core/softmax/gradient.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/loss/row_reduction.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/loss/gradient-inl.h"
#include "cpu/softmax/backward_columns-inl.h"
#include "cpu/softmax/backward_from_output-inl.h"
#include "cpu/topk/backward-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Problem, class Row>
HWY_NOINLINE auto measure(const Problem& problem, const Row& row, Span chunk) {
  Totals<double, typename Problem::Sums> totals;
  for_each_fragment(
      problem.entries, overlap(chunk, problem.measured(row)), [&](Fragment fragment) HWY_ATTR {
        const std::uintptr_t next = fragment_after(problem.x, row.x_offset, fragment.entry(0));
        fragment.prefetch({next, next}, size_of(problem.x.dtype));
        totals.merge(problem.measure(row, fragment));
      });
  return totals;
}

template <class Real, class Problem>
void reduce_one_chunk(const Problem& problem, Pass pass, int64_t index, int64_t chunk) {
  const auto row = problem.template reduce_row<Real>(index);
  const Span span = problem.chunks.span_of(chunk, problem.length());
  if (pass == Pass::kMeasure) {
    problem.chunks.at(index, chunk) = measure(problem, row, span);
  } else if constexpr (std::is_same_v<Problem, DivergenceProblem>) {
    const auto coefficients = problem.template from_saved<Real>(index);
    for_each_fragment(problem.entries, span, [&](const Fragment& fragment) HWY_ATTR {
      problem.apply(row, coefficients, fragment);
    });
  } else if constexpr (Problem::kApplies) {
    const Coefficients<Real> coefficients =
        pass == Pass::kApply
            ? problem.template kept<Real>(index)
            : problem.template from_totals<Real>(index, measure(problem, row, span), true);
    const double moment = apply(problem, row, coefficients, span);
    if (problem.temperature_terms != nullptr) problem.keep_moment(index, chunk, moment);
  }
}

HWY_INLINE void reduce_from_output(const GradientProblem& problem, Pass pass, int64_t index,
                                   int64_t chunk) {
  const auto row = problem.reduce_row<float>(index);
  const Span span = problem.chunks.span_of(chunk, problem.length());
  const Span seen = overlap(span, row.visible);
  if (pass == Pass::kMeasure) {
    problem.chunks.at(index, chunk) = FromOutput::measure(problem, row, seen);
    return;
  }
  const Coefficients<float> coefficients =
      pass == Pass::kApply
          ? problem.kept<float>(index)
          : problem.from_totals<float>(index, FromOutput::measure(problem, row, seen), true);
  if (coefficients.silent || seen.size() == 0) {
    apply(problem, row, coefficients, span);
    return;
  }
  FromOutput::apply(problem, row, coefficients.weight, seen);
  for (const Span hidden : {Span{span.first, seen.first}, Span{seen.last, span.last}}) {
    if (hidden.size() > 0) apply(problem, row, coefficients, hidden);
  }
}

// Whole rows. A short one would take less time than asking what the problem is like.
HWY_NOINLINE void apply_to_plain_rows(const GradientProblem& problem, int64_t first, int64_t last) {
  const auto length = static_cast<int>(problem.length());
  with_plain_rows(problem, [&](const auto* scores, auto* gradients) HWY_ATTR {
    for (int64_t row = first; row < last; ++row) {
      const Coefficients<float>& with = problem.kept<float>(row);
      if (is_proportional(with)) {
        apply_proportionally(scores + problem.x.offset(problem.rows, row),
                             gradients + problem.x_gradient.offset(problem.rows, row), length, with,
                             with.target);
      } else {
        apply_generally(problem, problem.reduce_row<float>(row), with, {0, length});
      }
    }
  });
}

HWY_NOINLINE void apply_to_chosen(const GradientProblem& problem, int64_t first, int64_t last) {
  with_plain_rows(problem, [&](const auto* scores, auto* gradients) HWY_ATTR {
    for (int64_t row = first; row < last; ++row) {
      if (!ChosenGradients::solve(problem, row, scores + problem.x.offset(problem.rows, row),
                                  gradients + problem.x_gradient.offset(problem.rows, row))) {
        reduce_one_chunk<float>(problem, Pass::kWhole, row, 0);
      }
    }
  });
}

template <class Problem>
void reduce_chunks(const Problem& problem, Pass pass, int64_t first, int64_t last) {
  const int64_t per_row = problem.chunks.per_row;
  if constexpr (std::is_same_v<Problem, GradientProblem>) {
    if (ColumnGradients::serves(problem, pass)) {
      ColumnGradients::solve(problem, first, last);
      return;
    }
    if (has_plain_rows(problem) && per_row == 1 && !problem.targets.order.present()) {
      apply_to_plain_rows(problem, first, last);
      return;
    }
    if (pass == Pass::kWhole && ChosenGradients::serves(problem)) {
      apply_to_chosen(problem, first, last);
      return;
    }
    if (FromOutput::serves(problem)) {
      if (pass == Pass::kWhole && has_plain_outputs(problem)) {
        FromOutput::solve(problem, first, last);
        return;
      }
      for (int64_t item = first; item < last; ++item) {
        int64_t index = item;
        const int64_t chunk = take_digit(index, per_row);
        reduce_from_output(problem, pass, index, chunk);
      }
      return;
    }
  }
  for (int64_t item = first; item < last; ++item) {
    int64_t index = item;
    const int64_t chunk = take_digit(index, per_row);
    (problem.wide ? reduce_one_chunk<double, Problem>
                  : reduce_one_chunk<float, Problem>)(problem, pass, index, chunk);
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

// A row of one chunk is still in cache for its second pass.
int64_t chunk_length(int /*threads*/, const ScoreSource& /*problem*/) { return int64_t{1} << 18; }

template <class Problem>
void reduce_rows(int threads, const Problem& problem, Pass pass) {
  constexpr int64_t kRowCost = 64;  // In entries.
  auto* solve = SOFTFUSE_DISPATCH(reduce_chunks<Problem>);
  const int64_t rows = problem.targets.order.live.among(problem.rows.count);
  parallel_for(
      rows * problem.chunks.per_row, useful_threads(threads, rows * (problem.length() + kRowCost)),
      [&](int64_t first, int64_t last, int /*thread*/) { solve(problem, pass, first, last); });
}

template void reduce_rows(int, const LossProblem&, Pass);
template void reduce_rows(int, const GradientProblem&, Pass);
template void reduce_rows(int, const DivergenceProblem&, Pass);

}  // namespace softfuse::cpu
#endif
