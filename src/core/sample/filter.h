// What min-p, top-k and top-p keep. Each keeps a prefix of the ranking, so together they are a
// floor.
#pragma once

#include "core/sample/sample.h"
#include "core/topk/selection.h"

namespace softfuse {

// Under `total`, from 64 random bits.
SOFTFUSE_INLINE Mass random_mass(std::uint64_t bits, Mass total) {
  return static_cast<Mass>(static_cast<unsigned __int128>(bits) * total >> 64U);
}

enum class Verdict : std::uint8_t { kKept, kDropped, kUnsure };

// Top-p keeps an entry if the mass above it is under its goal. This says so only where the
// selection, whose sums round otherwise, must agree.
struct Threshold {
  Mass keeps;
  Mass drops;

  [[nodiscard]] SOFTFUSE_INLINE Verdict verdict(Mass least, Mass most) const {
    if (most <= keeps) return Verdict::kKept;
    return least > drops ? Verdict::kDropped : Verdict::kUnsure;
  }
};

template <class Team>
class Filter {
 public:
  using Real = typename Team::Real;
  using Item = Entry<Real>;

  // The row has weights.
  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE Filter(const RankedRow<Team>& row, const RowFilters& filters)
      : row_(row), top_k_(filters.is_greedy ? 1 : filters.top_k), floor_(row.finite()) {
    if (filters.min_p > 0) floor_ = floor_at(filters.min_p);
    if (filters.top_p == 1 || filters.is_greedy) return;
    // So that a float32 0.8 of five equal entries is four of them.
    share_ = filters.top_p * (1 - double{std::numeric_limits<Real>::epsilon()});
    if (top_k_ == 0 || filters.joint) whole_ = row.weight_from(filters.joint ? 0 : floor_);
  }

  [[nodiscard]] SOFTFUSE_INLINE bool needs_selection() const { return top_k_ > 0 || has_top_p(); }
  // That of min-p.
  [[nodiscard]] SOFTFUSE_INLINE Item floor() const { return floor_; }

  struct Selected {
    Prefix<Item> kept;
    Item drawn;
  };

  // The definition of what is kept. With random `bits`, it also draws from those entries.
  SOFTFUSE_EITHER_SIDE
  [[nodiscard]] SOFTFUSE_INLINE Selected select(const std::uint64_t* bits = nullptr) const {
    enum : std::uint8_t { kTopKAlone, kAllFilters, kDraw };
    Tally goal{Tally::kAnyMass, Tally::kAnyCount};
    if (top_k_ > 0) goal.count = static_cast<std::uint32_t>(smaller(top_k_, kLongestRankedRow));
    if (whole_ > 0) goal.mass = larger<Mass>(row_.mass_of(share_ * whole_), 1);
    Selection<Team, true> selection(row_);
    if (needs_selection()) selection.expect(goal.count);
    Prefix<Item> kept{floor_, {}};
    // Lighter entries than this have at most half of what top-p drops between them.
    if (whole_ > 0)
      kept.floor = larger(floor_, floor_at((1 - share_) * whole_ / 2 / row_.length()));
    // A loop, so that a GPU has the code of a selection once.
    SOFTFUSE_ROLLED
    for (int turn = has_top_p() && whole_ == 0 ? kTopKAlone : kAllFilters;; ++turn) {
      const Prefix<Item> found = selection.reach(goal, kept.floor);
      if (turn == kDraw) return {kept, found.floor};
      kept = found;
      if (turn == kAllFilters && bits == nullptr) return {kept, 0};
      const Mass all = kept.tally.mass;
      const Mass next = turn == kAllFilters ? random_mass(*bits, all) + 1
                                            : to_mass(share_ * static_cast<double>(all));
      goal = {clamped<Mass>(next, 1, all), Tally::kAnyCount};
    }
  }

  // Without top-k.
  [[nodiscard]] SOFTFUSE_INLINE Threshold threshold() const {
    constexpr double kMargin = 0x1p-15;  // Far more than the weights' rounding.
    const Mass goal = row_.mass_of(share_ * whole_);
    const Mass margin = row_.mass_of(share_ * whole_ * kMargin) + row_.length();
    return {goal - smaller(margin, goal), goal + margin};
  }

  // For an entry that min-p keeps, from the summaries alone.
  SOFTFUSE_EITHER_SIDE
  [[nodiscard]] SOFTFUSE_INLINE Verdict judge(Item entry) const {
    if (!has_top_p()) return Verdict::kKept;
    const Real weight = row_.weight_of(entry);
    Bounds own{};
    row_.for_each_own_chunk([&](int chunk) { own = own + bounds_of(chunk, entry, weight); });
    const Bounds above = row_.team().sum(own);
    return threshold().verdict(above.least, above.most);
  }

 private:
  struct Bounds {
    Mass least;
    Mass most;

    SOFTFUSE_INLINE friend Bounds operator+(Bounds a, Bounds b) {
      return {a.least + b.least, a.most + b.most};
    }
  };

  [[nodiscard]] SOFTFUSE_INLINE bool has_top_p() const { return share_ < 1; }

  [[nodiscard]] SOFTFUSE_INLINE Item floor_at(double weight) const {
    return floor_of<Real>(row_.weigher().lowest_with(std::log(weight)));
  }

  // Of the weight that a chunk has above an entry of this `weight`.
  [[nodiscard]] SOFTFUSE_INLINE Bounds bounds_of(int chunk, Item entry, Real weight) const {
    const Item ceiling = row_.ceiling_of(chunk);
    if (ceiling <= entry) return {};
    const Real best = row_.weight_of(ceiling);
    const Real all = row_.summary(chunk).sum * best;
    const Real least = ceiling - (kRankedChunk - 1) > entry ? best : 0;
    // Often all the others together weigh less than the entry.
    return {row_.mass_of(least), row_.mass_of(all * Real{1.001} - best < weight ? least : all)};
  }

  const RankedRow<Team>& row_;
  int64_t top_k_;
  Item floor_;
  double share_ = 1;
  double whole_ = 0;  // What top-p takes its share of; or 0 if top-k has to find that.
};

// Leaves each row's cut, for later steps.
struct CutStep : SampleProblem {
  static constexpr bool kReadsChunks = true;

  SOFTFUSE_EITHER_SIDE
  template <class Team>
  SOFTFUSE_INLINE void solve(Team& team) const {
    const RowFilters filters = filters_of(team.row());
    const RankedRow<Team> row(*this, team);
    Cut<typename Team::Real> cut{row.finite(), value_of(row.top()), kNaN<double>};
    if (filters.are_valid() && row.has_weights()) {
      const Filter<Team> filter(row, filters);
      Prefix<Entry<typename Team::Real>> kept{filter.floor(), {}};
      if (filter.needs_selection()) kept = filter.select().kept;
      cut.floor = kept.floor;
      const bool is_known = kept.tally.mass > 0 && sizeof(typename Team::Real) == sizeof(float);
      cut.sum = is_known ? row.weight_in(kept.tally.mass) : row.weight_from(cut.floor);
    } else if (filters.are_valid()) {
      cut.sum = row.weight_of(row.top());
    }
    if (team.rank() == 0) cut_of<typename Team::Real>(team.row()) = cut;
  }
};

// Writes what the cut has left of each row.
struct FilteredStep : RankedProblem {
  Matrix out{};
  // For a backward pass. `out` then gets x, with -inf for the entries that were dropped.
  double* temperatures = nullptr;  // For each row, with 1 in place of 0.

  SOFTFUSE_EITHER_SIDE
  template <class Real, class One, class Part, class Lanes>
  SOFTFUSE_INLINE void solve(int64_t row, int chunk, const Weigher<Real, One>& weigher,
                             const Part& part, const Lanes& lanes) const {
    const Cut<Real> cut = cut_of<Real>(row);
    const auto& fragment = part.fragment;
    Real results[Part::kSize];
    if (temperatures == nullptr) {
      weigher.below(cut.top).take_logs(fragment, part.ranked, results);
    } else {
      fragment.load(x, x.offset(rows, row), results);
      if (chunk == 0 && lanes.leads() && temperature.present())
        temperatures[row] = has_zero_temperature(row) ? 1 : temperature.read(rows, row);
    }
    set_below(part, cut.floor, results, -kInfinity<Real>);
    if (temperatures == nullptr) normalise(fragment, static_cast<Real>(cut.sum), results);
    fragment.store(out, out.offset(rows, row), results);
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void normalise(const Fragment& fragment, Real sum, Real* results) const {
    if (sum == 0) sum = masking.given ? 1 : kNaN<Real>;
    if (log) {
      const Real shift = std::log(sum);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) results[i] -= shift;
    } else {
      const Real factor = reciprocal(sum);
      fragment.exp(results, Real{0}, results);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) results[i] *= factor;
    }
  }
};

}  // namespace softfuse
