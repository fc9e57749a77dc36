// A draw from a whole row. It inverts two running sums: that of the chunks, and that of the chosen
// chunk's entries.
#pragma once

#include "core/sample/filter.h"

namespace softfuse {

// Chooses among a row's chunks. `weight_of(chunk)` is measured against the row's top.
template <class Team, class WeightOf>
class ChunkChoice {
 public:
  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE ChunkChoice(const RankedRow<Team>& row, const WeightOf& weight_of)
      : row_(row), weight_of_(weight_of) {
    sums_.add_up(row.team(), row.chunks(), [&](int chunk) { return mass_of(chunk); });
  }

  [[nodiscard]] SOFTFUSE_INLINE Mass total() const { return sums_.total(); }

  [[nodiscard]] SOFTFUSE_INLINE int draw(std::uint64_t bits) {
    const Mass goal = random_mass(bits, sums_.total());
    return sums_
        .find([&](int chunk) { return mass_of(chunk); }, [&](Mass sum) { return sum > goal; })
        .index;
  }

 private:
  [[nodiscard]] SOFTFUSE_INLINE Mass mass_of(int chunk) const {
    return row_.mass_of(weight_of_(chunk));
  }

  const RankedRow<Team>& row_;
  WeightOf weight_of_;
  RunningSum<Team, Mass> sums_;
};

// Chooses among a chunk's entries, of which some have a weight.
SOFTFUSE_EITHER_SIDE
template <class Lanes, class Part, class Real>
SOFTFUSE_INLINE Entry<Real> draw_entry(const Lanes& lanes, const Part& part, const Real* weights,
                                       std::uint64_t bits) {
  const Real unit = Real{0x1p54} * reciprocal(lanes.max(part.fragment.max(weights)));
  Mass masses[Part::kSize];
  Mass own = 0;
  SOFTFUSE_UNROLL
  for (int i = 0; i < part.fragment.count(); ++i) own += masses[i] = to_mass(weights[i] * unit);
  Mass total = 0;
  const Mass end = lanes.running_sum(own, total);
  const Mass goal = random_mass(bits, total);

  Mass before = end - own;
  const bool has_it = before <= goal && goal < end;
  Real value = 0;
  int slot = 0;
  SOFTFUSE_UNROLL
  for (int i = 0; i < part.fragment.count(); before += masses[i++]) {
    if (before > goal) continue;
    value = part.ranked[i];
    slot = i;
  }
  const auto index = static_cast<int>(part.fragment.entry(0)) + slot;
  return lanes.max(has_it ? entry_of<Real>(Rank<Real>::of(value, 1), index) : 0);
}

SOFTFUSE_EITHER_SIDE
template <class Team>
SOFTFUSE_INLINE auto draw_in_chunk(const RankedRow<Team>& row, int chunk, std::uint64_t bits) {
  const auto part = row.team().read(chunk);
  typename Team::Real weights[Team::Part::kSize];
  row.weigher().weigh(part.fragment, part.ranked, weights);
  return draw_entry(row.team().lanes(), part, weights, bits);
}

// What a temperature of 0 gives. Unlike a draw, it can be an infinite entry.
SOFTFUSE_EITHER_SIDE
template <class Team>
SOFTFUSE_INLINE int64_t greedy_token(const RankedRow<Team>& row, const std::uint8_t* picks) {
  using Real = typename Team::Real;
  if (!(value_of(row.top()) > -kInfinity<Real>)) return -1;
  const auto chunk = static_cast<int>(place_of(row.top()) / kRankedChunk);
  if (picks != nullptr) return place_of(row.top()) + picks[chunk];
  return place_of(row.best_in(chunk, row.top() - (kRankedChunk - 1), [](auto) { return true; }));
}

// For rows without filters.
struct PlainDrawStep : SampleProblem {
  static constexpr bool kReadsChunks = false;  // Or only one.

  // If set, each chunk's entry has been drawn already, and there is no x.
  const std::uint8_t* picks = nullptr;

  SOFTFUSE_EITHER_SIDE
  template <class Team>
  SOFTFUSE_INLINE void solve(Team& team) const {
    const bool takes_best = is_row_greedy(team.row());
    const Draws draws = stream_of(team.row()).draws(0);
    const std::uint8_t* own_picks = picks == nullptr ? nullptr : picks + team.row() * chunks();
    const RankedRow<Team> row(*this, team);
    int64_t token = -1;
    if (takes_best) {
      if (team.group() == 0) token = greedy_token(row, own_picks);
    } else if (row.has_weights()) {
      ChunkChoice choice(row, [&](int chunk) { return row.weight_of_chunk(chunk); });
      if (team.group() > 0) return;
      const int chunk = choice.draw(draws.low);
      token = own_picks != nullptr ? chunk * kRankedChunk + own_picks[chunk]
                                   : place_of(draw_in_chunk(row, chunk, draws.high));
    }
    if (team.rank() == 0) write_token(team.row(), token);
  }
};

// The same token for a row of one chunk, which needs no summary.
struct ShortDrawStep : SampleProblem {
  static constexpr bool kHasOneChunk = true;

  SOFTFUSE_EITHER_SIDE
  template <class Real, class One, class Part, class Lanes>
  SOFTFUSE_INLINE void solve(int64_t row, int /*chunk*/, const Weigher<Real, One>& any,
                             const Part& part, const Lanes& lanes) const {
    const auto best = lanes.max(part.best_key());
    const Real top = Rank<Real>::score(best);
    const auto weigher = any.below(top);
    int64_t token = -1;
    if (is_row_greedy(row)) {
      Entry<Real> first = 0;
      part.for_each_from(floor_of<Real>(best), [&](auto item) { first = larger(first, item); });
      first = lanes.max(first);
      if (top > -kInfinity<Real>) token = place_of(first);
    } else if (weigher.log_of(top) == 0) {
      Real weights[Part::kSize];
      weigher.weigh(part.fragment, part.ranked, weights);
      token = place_of(draw_entry(lanes, part, weights, stream_of(row).draws(0).high));
    }
    if (lanes.leads()) write_token(row, token);
  }
};

}  // namespace softfuse
