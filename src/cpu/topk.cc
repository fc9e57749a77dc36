// softmax_topk: while a run is in cache for the state, its entries that may be chosen are set
// aside.
#include <algorithm>
#include <span>

#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/topk.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/run-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// The pairwise merge of state_at(i) over [first, last), which it asks for in order.
template <class StateAt>
State<double> merge_in_order(int64_t first, int64_t last, const StateAt& state_at) {
  if (last - first == 1) return state_at(first);
  const int64_t middle = tree_middle(first, last);
  const State<double> earlier = merge_in_order(first, middle, state_at);
  return merge(earlier, merge_in_order(middle, last, state_at));
}

template <class Real>
class RowChooser {
 public:
  RowChooser(const TopKProblem& problem, int64_t row, std::span<Candidate> room)
      : problem_(problem), row_(problem.row<Real>(row)), room_(room) {}

  void solve() {
    State<double> state = merge_in_order(0, ceil_div(problem_.length(), Run::kSize),
                                         [&](int64_t run) { return take_in(run * Run::kSize); });
    keep_best();
    std::sort(room_.begin(), room_.begin() + problem_.k);
    const auto score_at = [&](int64_t place) { return Rank<Real>::score(room_[place].key); };
    if (problem_.renormalize) {
      state = merge_in_order(0, problem_.k,
                             [&](int64_t place) { return state_of_score(score_at(place)); });
    }
    const Normaliser<double> normaliser = problem_.normaliser(state);
    for (int64_t place = 0; place < problem_.k; ++place) {
      problem_.write(row_.index, place, score_at(place), room_[place].index, normaliser);
    }
  }

 private:
  HWY_NOINLINE State<double> take_in(int64_t first) {
    const auto count = static_cast<int>(std::min<int64_t>(problem_.length() - first, Run::kSize));
    alignas(kCacheLine) Real scores[Run::kSize];
    alignas(kCacheLine) Real slopes[Run::kSize];
    alignas(kCacheLine) Real weights[Run::kSize];
    problem_.read(row_, Run(problem_.entries, first, count), scores, slopes);

    const std::uintptr_t next = address_of(problem_.x, row_.x_offset + first + count);
    Prefetcher prefetcher(next, next);
    const State<Real> state =
        reduce_leaf<Real>(scores, count, max_of<Real>(scores, count), weights, prefetcher);

    // Entries come in order, so one that ties with the bar has lost.
    if (Rank<Real>::of(state.max, 1) > bar_) {
      for (int i = 0; i < count; ++i) {
        const auto key = Rank<Real>::of(scores[i], slopes[i]);
        if (key > bar_) room_[held_++] = {.key = key, .index = first + i};
      }
      if (held_ >= 2 * problem_.k) keep_best();
    }
    return in_double(state);
  }

  // At least k are held.
  void keep_best() {
    const auto last = room_.begin() + problem_.k - 1;
    std::nth_element(room_.begin(), last, room_.begin() + held_);
    held_ = problem_.k;
    bar_ = last->key;
  }

  const TopKProblem& problem_;
  SourceRow<Real> row_;
  std::span<Candidate> room_;
  int64_t held_ = 0;
  std::uint64_t bar_ = Rank<Real>::kAbsent;
};

void choose(const TopKProblem& problem, int64_t row, std::span<Candidate> room) {
  if (problem.wide) {
    RowChooser<double>(problem, row, room).solve();
  } else {
    RowChooser<float>(problem, row, room).solve();
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

int threads_for(int threads, const TopKProblem& problem) {
  const int useful = useful_threads(threads, problem.rows.count * problem.length());
  return static_cast<int>(std::min<int64_t>(useful, problem.rows.count));
}

// Under 2k candidates wait for the next run's.
std::size_t room_per_thread(const TopKProblem& problem) {
  return std::min(2 * problem.k + kRunSize, problem.length());
}

}  // namespace

std::size_t workspace_size(int threads, const TopKProblem& problem) {
  return threads_for(threads, problem) * room_per_thread(problem) * sizeof(Candidate);
}

void run(int threads, const TopKProblem& problem, std::byte* workspace) {
  auto* solve = SOFTFUSE_DISPATCH(choose);
  const std::size_t size = room_per_thread(problem);
  parallel_for(problem.rows.count, threads_for(threads, problem),
               [&](int64_t first, int64_t last, int thread) {
                 const std::span room(reinterpret_cast<Candidate*>(workspace) + thread * size,
                                      size);
                 for (int64_t row = first; row < last; ++row) solve(problem, row, room);
               });
}

}  // namespace softfuse::cpu
#endif
