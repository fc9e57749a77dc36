// What a team knows of its row from the summaries, and the sums that it finds by reading chunks.
#pragma once

#include "core/topk/ranked.h"

namespace softfuse {

// A weight in fixed point. Sums of these are exact, and so the same in any order.
using Mass = std::uint64_t;

template <class Real>
SOFTFUSE_INLINE Mass to_mass(Real scaled) {
  return std::llrint(scaled);
}

// The bits that it takes to write a number.
template <class Unsigned>
SOFTFUSE_INLINE int width_of(Unsigned number) {
  if constexpr (sizeof(Unsigned) > sizeof(std::uint64_t)) {
    const auto upper = static_cast<std::uint64_t>(number >> 64U);
    return upper != 0 ? 64 + width_of(upper) : width_of(static_cast<std::uint64_t>(number));
  } else {
#ifdef __CUDA_ARCH__
    return 64 - __clzll(number);
#else
    return static_cast<int>(std::bit_width(number));
#endif
  }
}

// The mass of a row's top entry. That of all entries is then under 2^62.
template <class Real>
SOFTFUSE_INLINE Real unit_mass(const RankedProblem& problem) {
  return static_cast<Real>(Mass{1} << (62 - width_of<std::uint32_t>(problem.length())));
}

// The running sum of `count` amounts. Each thread keeps where its stretch of them ends.
template <class Team, class Amount>
class RunningSum {
 public:
  struct Place {
    int index;
    Amount before;
    Amount after;
  };

  SOFTFUSE_EITHER_SIDE
  template <class AmountAt>
  SOFTFUSE_INLINE void add_up(Team& team, int count, const AmountAt& amount_at) {
    stretch_ = (count + team.size() - 1) >> (width_of<std::uint32_t>(team.size()) - 1);
    stretches_ = smaller(count, team.size());
    Amount own{};
    const int last = clamped((team.rank() + 1) * stretch_, 0, count);
    SOFTFUSE_ROLLED
    for (int i = team.rank() * stretch_; i < last; ++i) own = own + amount_at(i);
    ends_->at[team.rank()] = team.running_sum(own, total_);
    team.sync();
  }

  [[nodiscard]] SOFTFUSE_INLINE Amount total() const { return total_; }

  // The first place whose sum `is_enough`, which the total must be. Any thread may ask.
  SOFTFUSE_EITHER_SIDE
  template <class AmountAt, class IsEnough>
  [[nodiscard]] SOFTFUSE_INLINE Place find(const AmountAt& amount_at, const IsEnough& is_enough) {
    int first = 0;
    SOFTFUSE_ROLLED
    for (int last = stretches_ - 1; first < last;) {
      const int middle = (first + last) / 2;
      if (is_enough(ends_->at[middle])) {
        last = middle;
      } else {
        first = middle + 1;
      }
    }
    Place place{first * stretch_, first > 0 ? ends_->at[first - 1] : Amount{}, ends_->at[first]};
    SOFTFUSE_ROLLED
    for (; stretch_ > 1; ++place.index, place.before = place.after) {
      place.after = place.before + amount_at(place.index);
      if (is_enough(place.after)) break;
    }
    return place;
  }

 private:
  struct Ends {
    Amount at[Team::kMostThreads];
  };

  typename Team::template Shared<Ends> ends_;
  Amount total_{};
  int stretch_ = 0;
  int stretches_ = 0;
};

// All of a team's threads make the same calls, and get the same results.
template <class Team>
class RankedRow {
 public:
  using Real = typename Team::Real;
  using Item = Entry<Real>;
  // A sum of weights. In float it is a mass, and so does not depend on the team's size.
  using Total = std::conditional_t<std::is_same_v<Real, float>, Mass, double>;

  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE RankedRow(const RankedProblem& problem, Team& team)
      : team_(team),
        summaries_(problem.summaries_of<Real>(team.row())),
        length_(static_cast<int>(problem.length())),
        chunks_(problem.chunks()),
        unit_(unit_mass<Real>(problem)),
        weigher_(problem.weigher<Real>(team.row(), team.one())) {
    team.await_earlier_steps();
    for_each_own_chunk([&](int chunk) { top_ = larger(top_, ceiling_of(chunk)); });
    top_ = team.max(top_);
    weigher_ = weigher_.below(value_of(top_));
  }

  // The floor of all entries that have a weight.
  SOFTFUSE_INLINE static Item finite() {
    return floor_of<Real>(Rank<Real>::of(-kLargest<Real>, 1));
  }

  [[nodiscard]] SOFTFUSE_INLINE Team& team() const { return team_; }
  [[nodiscard]] SOFTFUSE_INLINE int length() const { return length_; }
  [[nodiscard]] SOFTFUSE_INLINE int chunks() const { return chunks_; }
  [[nodiscard]] SOFTFUSE_INLINE const auto& weigher() const { return weigher_; }
  [[nodiscard]] SOFTFUSE_INLINE Summary<Real>& summary(int chunk) const {
    return summaries_[chunk];
  }

  // The best key, at the start of the first chunk that has it. No entry is above that.
  [[nodiscard]] SOFTFUSE_INLINE Item top() const { return top_; }
  [[nodiscard]] SOFTFUSE_INLINE Item ceiling_of(int chunk) const {
    return entry_of<Real>(summaries_[chunk].best, chunk * kRankedChunk);
  }
  // False for an empty row, a NaN or +inf, and a bad temperature.
  [[nodiscard]] SOFTFUSE_INLINE bool has_weights() const {
    return weigher_.log_of(value_of(top_)) == 0;
  }

  [[nodiscard]] SOFTFUSE_INLINE Real weight_of(Item item) const {
    return weigher_.weight_of(value_of(item));
  }
  [[nodiscard]] SOFTFUSE_INLINE Real weight_of_chunk(int chunk) const {
    return summaries_[chunk].sum * weight_of(ceiling_of(chunk));
  }
  template <class Number>
  [[nodiscard]] SOFTFUSE_INLINE Mass mass_of(Number weight) const {
    return to_mass(weight * unit_);
  }
  template <class Number>
  [[nodiscard]] SOFTFUSE_INLINE Total total_of(Number weight) const {
    if constexpr (std::is_same_v<Total, Mass>) {
      return mass_of(weight);
    } else {
      return weight;
    }
  }
  [[nodiscard]] SOFTFUSE_INLINE double weight_in(Total total) const {
    return std::is_same_v<Total, Mass> ? static_cast<double>(total) * reciprocal(unit_) : total;
  }

  SOFTFUSE_EITHER_SIDE
  template <class Visit>
  SOFTFUSE_INLINE void for_each_own_chunk(const Visit& visit) const {
    SOFTFUSE_ROLLED
    for (int chunk = team_.rank(); chunk < chunks_; chunk += team_.size()) visit(chunk);
  }

  // Calls `visit(part)` for the chunks that may have entries from `floor` up.
  SOFTFUSE_EITHER_SIDE
  template <class Visit>
  SOFTFUSE_INLINE void for_each_part_from(Item floor, const Visit& visit) const {
    team_.for_each_part([&](int chunk) { return ceiling_of(chunk) >= floor; }, visit);
  }

  // The best entry of a chunk among those that `passes`. One set of lanes may ask alone.
  SOFTFUSE_EITHER_SIDE
  template <class Passes>
  [[nodiscard]] SOFTFUSE_INLINE Item best_in(int chunk, Item floor, const Passes& passes) const {
    Item best = 0;
    team_.read(chunk).for_each_from(floor, [&](Item item) {
      if (passes(item)) best = larger(best, item);
    });
    return team_.lanes().max(best);
  }
  [[nodiscard]] SOFTFUSE_INLINE Item entry_at(int64_t index) const {
    return best_in(static_cast<int>(index / kRankedChunk), 0,
                   [&](Item item) { return place_of(item) == index; });
  }

  // With 0 for the entries below `floor`.
  SOFTFUSE_EITHER_SIDE
  template <class Part>
  SOFTFUSE_INLINE void weigh_from(Item floor, const Part& part, Real* weights) const {
    weigher_.weigh(part.fragment, part.ranked, weights);
    set_below(part, floor, weights, 0);
  }

  // Of all entries from `floor` up, in a row that has weights.
  SOFTFUSE_EITHER_SIDE
  [[nodiscard]] SOFTFUSE_INLINE double weight_from(Item floor) const {
    if (floor <= finite()) return whole_weight();
    Total own = 0;
    for_each_part_from(floor, [&](const auto& part) {
      Real weights[Team::Part::kSize];
      weigh_from(floor, part, weights);
      own += total_of(part.fragment.sum(weights));
    });
    return weight_in(team_.sum(own));
  }

  // 0 for an empty row, and NaN for any other that has no weights.
  SOFTFUSE_EITHER_SIDE
  [[nodiscard]] SOFTFUSE_INLINE double whole_weight() const {
    if (!has_weights()) return weight_of(top_);
    Total own = 0;
    for_each_own_chunk([&](int chunk) { own += total_of(weight_of_chunk(chunk)); });
    return weight_in(team_.sum(own));
  }

  // The cut that an earlier step has left, or else the whole row.
  [[nodiscard]] SOFTFUSE_INLINE Cut<Real> cut(const RankedProblem& problem) const {
    if (problem.cuts != nullptr) return problem.cut_of<Real>(team_.row());
    return {finite(), value_of(top_), whole_weight()};
  }

 private:
  Team& team_;
  Summary<Real>* summaries_;
  int length_;
  int chunks_;
  Real unit_;
  Weigher<Real, typename Team::One> weigher_;
  Item top_ = 0;
};

// For logarithms of weights that sum to this.
SOFTFUSE_INLINE Normaliser<double> normaliser_for(const TopKProblem& problem, double sum) {
  return problem.normaliser(State<double>::from(sum == 0 ? -kInfinity<double> : 0, sum));
}

}  // namespace softfuse
