// The best k of a row's entries, which come fragment by fragment and in order.
#if defined(SOFTFUSE_CPU_TOPK_CHOICE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_TOPK_CHOICE_INL_H_
#undef SOFTFUSE_CPU_TOPK_CHOICE_INL_H_
#else
#define SOFTFUSE_CPU_TOPK_CHOICE_INL_H_
#endif

#include <algorithm>
#include <span>

#include "core/topk/topk.h"
#include "cpu/merge_tree.h"
#include "cpu/simd/fragment-inl.h"
#include "cpu/topk/candidate.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
class Choice {
 public:
  // `room` is as large as room_for_choice() says, and may begin with some candidates.
  Choice(int64_t k, Candidate* room, int64_t held = 0) : k_(k), room_(room), held_(held) {}

  // Sets aside the entries that may be chosen, and returns the state of all. `rest` has the steps
  // that turn `ranked` values into scores.
  HWY_NOINLINE State<double> take_in(const Fragment& fragment, const Real* ranked,
                                     const Real* slopes, const Scorer<Real>& rest,
                                     Prefetcher prefetcher) {
    const int count = fragment.count();
    const Real best = max_of<Real>(ranked, count);
    alignas(kCacheLine) Real scores[Fragment::kSize];
    alignas(kCacheLine) Real weights[Fragment::kSize];
    State<Real> state;
    if (rest.changes()) {
      std::copy_n(ranked, count, scores);
      rest.apply(fragment, scores);
      state = reduce_chunk<Real>(scores, count, max_of<Real>(scores, count), weights, prefetcher);
    } else {
      state = reduce_chunk<Real>(ranked, count, best, weights, prefetcher);
    }

    if (Rank<Real>::of(std::isnan(state.max) ? state.max : best, 1) > bar_) {
      set_aside(fragment, ranked, slopes);
    }
    return in_double(state);
  }

  // In no order. They are fewer than k only if the entries were.
  std::span<Candidate> keep_best() {
    if (held_ >= k_) {
      std::nth_element(room_, room_ + k_ - 1, room_ + held_);
      held_ = k_;
      bar_ = room_[k_ - 1].key;
    }
    return {room_, room_ + held_};
  }

  void write(const TopKProblem& problem, int64_t row, State<double> state) {
    keep_best();
    std::sort(room_, room_ + k_);
    const Scorer<Real> rest = problem.after_ranking(problem.scorer<Real>(row));
    const auto score_at = [&](int64_t place) HWY_ATTR {
      Real score = Rank<Real>::score(room_[place].key);
      rest.apply(Fragment(problem.entries, 0, 1), &score);
      return score;
    };
    if (problem.renormalize) {
      state = merge_in_order(0, k_, [&](int64_t place) { return state_of_score(score_at(place)); });
    }
    const Normaliser<double> normaliser = problem.normaliser(state);
    for (int64_t place = 0; place < k_; ++place) {
      problem.write(row, place, score_at(place), room_[place].index, normaliser);
    }
  }

 private:
  // Few entries pass the bar, so a whole vector of them is tried first.
  void set_aside(const Fragment& fragment, const Real* ranked, const Real* slopes) {
    const hn::ScalableTag<Real> d;
    auto lowest = splat(Rank<Real>::score(bar_));
    for (int first = 0; first < fragment.count(); first += kLanes<Real>) {
      const int last = std::min(first + kLanes<Real>, fragment.count());
      const bool is_whole = last - first == kLanes<Real>;
      if (is_whole && hn::AllTrue(d, hn::Lt(hn::LoadU(d, ranked + first), lowest))) continue;
      for (int i = first; i < last; ++i) {
        // Entries come in order, so one that ties with the bar has lost.
        const auto key = Rank<Real>::of(ranked[i], slopes[i]);
        if (key > bar_) room_[held_++] = {.key = key, .index = fragment.entry(i)};
      }
      if (held_ >= 2 * k_) {
        keep_best();
        lowest = splat(Rank<Real>::score(bar_));
      }
    }
  }

  int64_t k_;
  Candidate* room_;
  int64_t held_;
  std::uint64_t bar_ = Rank<Real>::kAbsent;
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
