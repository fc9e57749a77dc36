// softmax_topk: while a fragment is in cache for the state, its entries that may be chosen are set
// aside.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/merge_tree.h"
#include "cpu/parallel.h"
#include "cpu/topk/candidate.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/topk/forward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/topk/choice-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
void choose(const TopKProblem& problem, int64_t index, Candidate* room) {
  const SourceRow<Real> row = problem.row<Real>(index);
  Choice<Real> choice(problem.k, room);
  const auto take_in = [&](int64_t number) HWY_ATTR {
    const Span span =
        overlap({0, problem.length()}, {number * Fragment::kSize, (number + 1) * Fragment::kSize});
    const Fragment fragment(problem.entries, span.first, static_cast<int>(span.size()));
    alignas(kCacheLine) Real scores[Fragment::kSize];
    alignas(kCacheLine) Real slopes[Fragment::kSize];
    problem.read<Until::kRanking>(row, fragment, scores, slopes);
    const std::uintptr_t next = address_of(problem.x, row.x_offset + span.last);
    return choice.take_in(fragment, scores, slopes, problem.after_ranking(row.scorer),
                          {next, next});
  };
  choice.write(problem, index,
               merge_in_order(0, ceil_div(problem.length(), Fragment::kSize), take_in));
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

int threads_for(int threads, const TopKProblem& problem) {
  constexpr int kEntriesPerChoice = 32;  // That take as long to read as one does to choose.
  const int useful = useful_threads(
      threads, problem.rows.count * (problem.length() + kEntriesPerChoice * problem.k));
  return static_cast<int>(std::min<int64_t>(useful, problem.rows.count));
}

}  // namespace

std::size_t workspace_size(int threads, const TopKProblem& problem) {
  return threads_for(threads, problem) * room_for_choice(problem.k, problem.length()) *
         sizeof(Candidate);
}

void run(int threads, const TopKProblem& problem, std::byte* workspace) {
  auto* solve = problem.wide ? SOFTFUSE_DISPATCH(choose<double>) : SOFTFUSE_DISPATCH(choose<float>);
  const int64_t size = room_for_choice(problem.k, problem.length());
  parallel_for(problem.rows.count, threads_for(threads, problem),
               [&](int64_t first, int64_t last, int thread) {
                 auto* room = reinterpret_cast<Candidate*>(workspace) + thread * size;
                 for (int64_t row = first; row < last; ++row) solve(problem, row, room);
               });
}

}  // namespace softfuse::cpu
#endif
