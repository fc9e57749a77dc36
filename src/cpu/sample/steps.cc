// Shares the chunks or the rows of a step among threads.
#include "core/sample/correction.h"
#include "core/sample/filtered_draw.h"
#include "core/sample/report.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sample/steps.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/topk/team-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Real, class Step>
HWY_FLATTEN void solve_chunks_in(const Step& step, int64_t first, int64_t last) {
  const int chunks = step.chunks();
  const int bytes = size_of(step.x.dtype);
  while (first < last) {
    const int64_t row = step.stripe.first + first / chunks;
    const SourceRow<Real> source = step.template source_row<Real>(row);
    const auto weigher = step.template weigher<Real>(row, OneValue(step.entries));
    for (auto chunk = static_cast<int>(first % chunks); chunk < chunks && first < last;
         ++chunk, ++first) {
      Part<Real> part(step, source, chunk);
      const auto ahead = address_of(step.x, source.x_offset + (chunk + int64_t{2}) * kRankedChunk);
      part.fragment.prefetch({ahead, ahead}, bytes);
      step.solve(row, chunk, weigher, part, LoneTeam{});
    }
  }
}

template <class Step>
void solve_chunks(const Step& step, int64_t first, int64_t last) {
  (step.wide ? solve_chunks_in<double, Step> : solve_chunks_in<float, Step>)(step, first, last);
}

template <class Real, class Step>
void solve_row(const Step& step, int64_t row) {
  if constexpr (requires { step.template wants<Real>(row); }) {
    if (!step.template wants<Real>(row)) return;
  }
  Team<Real> team(step, row);
  step.solve(team);
}

template <class Step>
void solve_rows(const Step& step, int64_t first, int64_t last) {
  for (int64_t i = first; i < last; ++i)
    (step.wide ? solve_row<double, Step> : solve_row<float, Step>)(step, step.stripe.first + i);
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

int threads_for(int threads, const RankedProblem& step) {
  return useful_threads(threads, step.stripe.size() * step.chunks() * kRankedChunk);
}

}  // namespace

template <class Step>
void run_on_chunks(int threads, const Step& step) {
  auto* solve = SOFTFUSE_DISPATCH(solve_chunks<Step>);
  parallel_for(step.stripe.size() * step.chunks(), threads_for(threads, step),
               [&](int64_t first, int64_t last, int /*thread*/) { solve(step, first, last); });
}

template <class Step>
void run_on_rows(int threads, const Step& step) {
  auto* solve = SOFTFUSE_DISPATCH(solve_rows<Step>);
  parallel_for(step.stripe.size(), threads_for(threads, step),
               [&](int64_t first, int64_t last, int /*thread*/) { solve(step, first, last); });
}

template void run_on_chunks(int, const SummaryStep&);
template void run_on_chunks(int, const FilteredStep&);
template void run_on_chunks(int, const ShortDrawStep&);
template void run_on_rows(int, const HeadStep&);
template void run_on_rows(int, const CutStep&);
template void run_on_rows(int, const PlainDrawStep&);
template void run_on_rows(int, const DrawStep&);
template void run_on_rows(int, const TrialStep&);
template void run_on_rows(int, const ReportStep&);
template void run_on_rows(int, const CorrectionStep&);

}  // namespace softfuse::cpu
#endif
