// The CPU's team and part: see core/topk/ranked.h.
#if defined(SOFTFUSE_CPU_TOPK_TEAM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_TOPK_TEAM_INL_H_
#undef SOFTFUSE_CPU_TOPK_TEAM_INL_H_
#else
#define SOFTFUSE_CPU_TOPK_TEAM_INL_H_
#endif

#include <algorithm>
#include <functional>

#include "core/topk/lone_team.h"
#include "cpu/simd/fragment-inl.h"
#include "cpu/topk/group_maxima-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

struct OneValue : Fragment {
  explicit OneValue(const Extent& entries) : Fragment(entries, 0, 1) {}

  template <class Real>
  static void scale_and_cap(const Scorer<Real>& scorer, const Fragment& fragment, Real* values) {
    scorer.scale_all(values, fragment.count());
    fragment.cap(scorer, values);
  }
};

template <class Real>
struct Part {
  static constexpr int kSize = kRankedChunk;

  Fragment fragment;
  alignas(kCacheLine) Real ranked[kSize];
  alignas(kCacheLine) Real slopes[kSize];  // Only under a masking option.
  bool may_hide;

  HWY_NOINLINE Part(const RankedProblem& problem, const SourceRow<Real>& row, int chunk)
      : fragment(
            problem.entries, int64_t{chunk} * kSize,
            static_cast<int>(smaller<int64_t>(problem.length() - int64_t{chunk} * kSize, kSize))),
        may_hide(problem.masking.given) {
    problem.read<Until::kRanking>(row, fragment, ranked, may_hide ? slopes : nullptr);
    if (!problem.allowed.present()) return;
    const int64_t offset = problem.allowed.offset(problem.rows, row.index);
    for (int first = 0; first < fragment.count(); first += 32) {
      const std::uint32_t word = problem.allowed_from(offset, chunk * kSize + first);
      for (int i = 0; i < smaller(fragment.count() - first, 32); ++i) {
        const bool is_allowed = (word >> i & 1U) != 0;
        ranked[first + i] = is_allowed ? ranked[first + i] : -kInfinity<Real>;
        slopes[first + i] = is_allowed ? slopes[first + i] : -1;
      }
    }
  }

  [[nodiscard]] HWY_NOINLINE typename Rank<Real>::Key best_key() const {
    int nans = 0;
    for (int i = 0; i < fragment.count(); ++i) nans |= static_cast<int>(std::isnan(ranked[i]));
    const Real best = nans != 0 ? kNaN<Real> : fragment.max(ranked);
    return Rank<Real>::of(best, may_hide && best == -kInfinity<Real> ? fragment.max(slopes) : 1);
  }

  template <class Visit>
  void for_each_from(Entry<Real> floor, const Visit& visit) const {
    const Real lowest = value_of(floor);
    for (int i = 0; i < fragment.count(); ++i) {
      if (ranked[i] < lowest) continue;
      const auto item = entry_of<Real>(Rank<Real>::of(ranked[i], may_hide ? slopes[i] : 1),
                                       static_cast<int>(fragment.entry(i)));
      if (item >= floor) visit(item);
    }
  }
};

template <class Arithmetic>
class Team : public LoneTeam {
 public:
  using Real = Arithmetic;
  using One = OneValue;
  using Part = HWY_NAMESPACE::Part<Real>;
  static constexpr int64_t kLongestRow = kLongestRankedRow;

  Team(const RankedProblem& problem, int64_t row)
      : problem_(problem), source_(problem.source_row<Real>(row)) {}

  [[nodiscard]] int64_t row() const { return source_.index; }
  [[nodiscard]] One one() const { return One(problem_.entries); }

  // Largest first.
  static void sort(Entry<Real>* items, int count) {
    std::sort(items, items + count, std::greater());
  }

  [[nodiscard]] Part read(int chunk) const { return {problem_, source_, chunk}; }

  // An entry that about k others beat, or 0 if finding one would not pay.
  [[nodiscard]] HWY_NOINLINE Entry<Real> guess_for(int64_t k) const {
    if (k <= problem_.chunks() || !GroupMaxima<Real>::are_worth_it(k, problem_.length())) return 0;
    GroupMaxima<Real> groups(k);
    for (int chunk = 0; chunk < problem_.chunks(); ++chunk) {
      const Part part = read(chunk);
      groups.take_in(part.ranked, part.fragment.count());
    }
    return floor_of<Real>(groups.bar());
  }

  // Some group of lanes calls `visit(part)` for each chunk that is `wanted`.
  template <class Wanted, class Visit>
  void for_each_part(const Wanted& wanted, const Visit& visit) const {
    for (int chunk = 0; chunk < problem_.chunks(); ++chunk) {
      if (wanted(chunk)) visit(read(chunk));
    }
  }

 private:
  const RankedProblem& problem_;
  SourceRow<Real> source_;
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
