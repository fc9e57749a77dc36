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
#include "cpu/topk/group_maxima-inl.h"
#include "cpu/topk/places-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
class Choice {
 public:
  // `room` is as large as room_for_choice() says, and may begin with some candidates. Those that
  // tie are in the order of their indices.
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

    if (held_ == 0 && !std::isnan(state.max) && GroupMaxima<Real>::are_worth_it(k_, count)) {
      GroupMaxima<Real> groups(k_);
      groups.take_in(ranked, count);
      bar_ = groups.bar() - 1;
    }
    if (Rank<Real>::of(std::isnan(state.max) ? state.max : best, 1) > bar_) {
      set_aside(fragment, ranked, slopes);
    }
    return in_double(state);
  }

  // They are fewer than k only if the entries were. Unless they are many, the best come first.
  HWY_NOINLINE std::span<Candidate> keep_best() {
    if (held_ <= Places<Real>::kMost) {
      sort_few();
    } else if (held_ >= k_) {
      std::nth_element(room_, room_ + k_ - 1, room_ + held_);
      if (k_ <= Places<Real>::kMost) std::sort(room_, room_ + k_);
    }
    if (held_ >= k_) {
      held_ = k_;
      bar_ = room_[k_ - 1].key;
    }
    return {room_, room_ + held_};
  }

  void write(const TopKProblem& problem, int64_t row, State<double> state) {
    keep_best();
    if (k_ > Places<Real>::kMost) std::sort(room_, room_ + k_);
    const Scorer<Real> rest = problem.after_ranking(problem.scorer<Real>(row));
    alignas(kCacheLine) Real scores[Fragment::kSize];
    alignas(kCacheLine) double values[Fragment::kSize];
    const auto for_each_part = [&](const auto& visit) HWY_ATTR {
      for_each_fragment(problem.entries, {0, k_}, [&](const Fragment& part) HWY_ATTR {
        for (int i = 0; i < part.count(); ++i)
          scores[i] = Rank<Real>::score(room_[part.entry(i)].key);
        rest.apply(part, scores);
        visit(part, part.count());
      });
    };
    if (problem.renormalize) {
      state = State<double>::empty();
      for_each_part([&](const Fragment& /*part*/, int count) HWY_ATTR {
        NoPrefetcher none;
        state = merge(state, reduce_chunk<double>(scores, count, max_of<double>(scores, count),
                                                  values, none));
      });
    }
    const Normaliser<double> normaliser = problem.normaliser(state);
    for_each_part([&](const Fragment& part, int count) HWY_ATTR {
      transform<double>(scores, values, count, [&](Vector<double> score) HWY_ATTR {
        const auto distance = hn::Sub(score, splat(normaliser.max));
        const auto factor = splat(normaliser.factor);
        return problem.log ? hn::Sub(distance, factor)
                           : hn::Mul(unbounded_exp<double>(distance), factor);
      });
      for (int i = 0; i < count; ++i)
        problem.write_value(row, part.entry(i), values[i], room_[part.entry(i)].index);
    });
  }

 private:
  HWY_INLINE void set_aside(const Fragment& fragment, const Real* ranked, const Real* slopes) {
    const hn::ScalableTag<Real> d;
    const hn::RebindToSigned<decltype(d)> integers;
    const auto lowest = splat(Rank<Real>::score(bar_));
    hn::TFromD<decltype(integers)> slots[Fragment::kSize];
    int found = 0;
    across<Real>(fragment.count(), [&](int at, auto... lanes) HWY_ATTR {
      auto passes = hn::Not(hn::Lt(load<Real>(ranked + at, lanes...), lowest));
      ((passes = hn::And(passes, hn::FirstN(d, lanes))), ...);
      hn::StoreU(hn::Compress(hn::Iota(integers, at), hn::RebindMask(integers, passes)), integers,
                 slots + found);
      found += static_cast<int>(hn::CountTrue(d, passes));
    });
    const int64_t full = most_candidates(k_);
    for (int done = 0; done < found;) {
      const auto end = static_cast<int>(std::min<int64_t>(found, done + full - held_));
      Candidate* next = room_ + held_;
      for (const auto bar = bar_; done < end; ++done) {
        const auto slot = static_cast<int>(slots[done]);
        const auto key = Rank<Real>::of(ranked[slot], slopes[slot]);
        *next = {.key = key, .index = fragment.entry(slot)};
        // Entries come in order, so one that ties with the bar has lost.
        next += key > bar ? 1 : 0;
      }
      held_ = next - room_;
      if (held_ == full) keep_best();
    }
  }

  HWY_INLINE void sort_few() {
    const auto count = static_cast<int>(held_);
    const Places<Real> places(count, [&](int i) { return room_[i].key; });
    Candidate sorted[Places<Real>::kMost];
    for (int i = 0; i < count; ++i) sorted[places[i]] = room_[i];
    std::copy_n(sorted, std::min(held_, k_), room_);
  }

  int64_t k_;
  Candidate* room_;
  int64_t held_;
  std::uint64_t bar_ = Rank<Real>::kAbsent;
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
