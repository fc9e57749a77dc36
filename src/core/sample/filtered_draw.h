// A draw under filters.
//
// Under min-p and top-p, draws from the whole row are *candidates*, and the first that is kept is
// the token. Under top-k, or if none is kept, the draw is from the selection's entries, in rank
// order.
//
// The summaries mostly tell whether top-p keeps a candidate. Where they do not, it goes to *trial*:
// one more pass, which the whole device shares, adds up the mass above it.
#pragma once

#include "core/sample/draw.h"

namespace softfuse {

// A candidate matters only if all before it are dropped, so each of these is above the one before.
template <class Real>
struct Trial {
  static constexpr int kMost = 4;

  Entry<Real> entries[kMost];
  Mass above[kMost];
  Mass most;  // Above the first. It falls as chunks are read, and often decides before all are.
  Entry<Real> otherwise;  // The token if all are dropped; or 0 if that is not known.
  Threshold threshold;
  Real top;
  int count;

  [[nodiscard]] SOFTFUSE_INLINE bool keeps_first() const {
    return *static_cast<const volatile Mass*>(&most) <= threshold.keeps;
  }

  // 0 if it is not known.
  [[nodiscard]] SOFTFUSE_INLINE Entry<Real> token() const {
    if (keeps_first()) return entries[0];
    SOFTFUSE_ROLLED
    for (int i = 0; i < count; ++i) {
      const Verdict verdict = threshold.verdict(above[i], above[i]);
      if (verdict != Verdict::kDropped) return verdict == Verdict::kKept ? entries[i] : 0;
    }
    return otherwise;
  }
};

struct TrialProblem : SampleProblem {
  void* trials = nullptr;  // For each of the stripe's rows, if any may have a top-p.

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Trial<Real>& trial_of(int64_t row) const {
    return static_cast<Trial<Real>*>(trials)[row - stripe.first];
  }
};

// Several teams may each take some of a row's chunks.
struct TrialStep : TrialProblem {
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE bool wants(int64_t row) const {
    return trial_of<Real>(row).count > 0 && !trial_of<Real>(row).keeps_first();
  }

  SOFTFUSE_EITHER_SIDE
  template <class Team>
  SOFTFUSE_INLINE void solve(Team& team) const {
    using Real = typename Team::Real;
    constexpr int kMost = Trial<Real>::kMost;
    Trial<Real>& shared = trial_of<Real>(team.row());
    const int count = shared.count;
    Entry<Real> floors[kMost];
    SOFTFUSE_UNROLL
    for (int i = 0; i < kMost; ++i) floors[i] = i < count ? shared.entries[i] + 1 : 0;
    const auto weigher = this->weigher<Real>(team.row(), team.one()).below(shared.top);
    const Summary<Real>* own = summaries_of<Real>(team.row());
    const Real unit = unit_mass<Real>(*this);
    Mass above[kMost] = {};
    Mass read = 0;
    team.for_each_part([&](int chunk) { return own[chunk].best >= key_of(floors[0]); },
                       [&](const auto& part) {
                         Real weights[Team::Part::kSize];
                         weigher.weigh(part.fragment, part.ranked, weights);
                         read += to_mass(part.fragment.sum(weights) * unit);
                         SOFTFUSE_UNROLL
                         for (int i = 0; i < kMost; ++i) {
                           if (i >= count) break;
                           set_below(part, floors[i], weights, 0);
                           above[i] += to_mass(part.fragment.sum(weights) * unit);
                         }
                       });
    SOFTFUSE_UNROLL
    for (int i = 0; i < kMost; ++i) {
      if (i >= count) break;
      const Mass sum = team.lanes().sum(above[i]);
      if (team.lanes().leads()) team.add_to_row(shared.above[i], sum);
    }
    const Mass below = team.lanes().sum(read - smaller(above[0], read));
    if (team.lanes().leads()) team.add_to_row(shared.most, -below);
  }
};

struct DrawStep : TrialProblem {
  static constexpr bool kReadsChunks = true;

  bool follows_trials = false;  // Then it serves only the rows that had one.

  SOFTFUSE_EITHER_SIDE
  template <class Team>
  SOFTFUSE_INLINE void solve(Team& team) const {
    using Real = typename Team::Real;
    if (follows_trials) {
      team.await_earlier_steps();
      const Trial<Real>& trial = trial_of<Real>(team.row());
      const Entry<Real> token = trial.count > 0 ? trial.token() : 0;
      if (token != 0 && team.rank() == 0) write_token(team.row(), place_of(token));
      if (token != 0 || trial.count == 0) return;
    }
    const RowFilters filters = filters_of(team.row());
    const RowStream stream = stream_of(team.row());
    const RankedRow<Team> row(*this, team);
    if (trials != nullptr && !follows_trials && team.rank() == 0)
      trial_of<Real>(team.row()).count = 0;
    int64_t token = -1;
    if (filters.are_valid() && filters.is_greedy) {
      token = greedy_token(row, nullptr);
    } else if (filters.are_valid() && row.has_weights()) {
      token = place_of(draw(row, filters, stream));
    }
    if (team.rank() == 0) write_token(team.row(), token);
  }

 private:
  // Anything, if the row goes to trial.
  SOFTFUSE_EITHER_SIDE
  template <class Team, class Item = Entry<typename Team::Real>>
  [[nodiscard]] SOFTFUSE_INLINE Item draw(const RankedRow<Team>& row, const RowFilters& filters,
                                          const RowStream& stream) const {
    const Filter<Team> filter(row, filters);
    typename Filter<Team>::Selected selected{{filter.floor(), {}}, 0};
    // The selection is slow on a flat row, so the candidates are first judged without it.
    SOFTFUSE_ROLLED
    for (bool selects = filters.top_k > 0 || follows_trials;; selects = true) {
      if (selects) {
        const std::uint64_t bits = stream.draws(RowStream::kAmongKept).low;
        selected = filter.select(&bits);
      }
      if (filters.top_k > 0) return selected.drawn;
      const Item found = first_kept(row, stream, selected.kept.floor, filter, !selects);
      if (found != 0 || selects) return found != 0 ? found : selected.drawn;
    }
  }

  // Of the candidates from `floor` up, the first that the filter keeps, if it `judges`. 0 if there
  // is none. Those that it is unsure of go to trial.
  SOFTFUSE_EITHER_SIDE
  template <class Team, class Item>
  [[nodiscard]] SOFTFUSE_INLINE Item first_kept(const RankedRow<Team>& row, const RowStream& stream,
                                                Item floor, const Filter<Team>& filter,
                                                bool judges) const {
    using Real = typename Team::Real;
    struct Candidates {
      Item at[RowStream::kCandidates];
    };
    Team& team = row.team();
    typename Team::template Shared<Candidates> candidates;
    ChunkChoice choice(row, [&](int chunk) { return row.weight_of_chunk(chunk); });
    Item kept = 0;
    int tried = 0;
    SOFTFUSE_ROLLED
    for (int use = 0; use < RowStream::kCandidates && kept == 0; ++use) {
      if ((use & (team.groups() - 1)) == 0) {  // Each group of lanes draws one.
        const Draws draws = stream.draws(use + team.group());
        const Item own = draw_in_chunk(row, choice.draw(draws.low), draws.high);
        if (team.lanes().leads()) candidates->at[use + team.group()] = own;
        team.sync();
      }
      const Item candidate = candidates->at[use];
      if (candidate < floor) continue;
      floor = candidate + 1;
      const Verdict verdict = judges ? filter.judge(candidate) : Verdict::kKept;
      if (verdict == Verdict::kKept) kept = candidate;
      if (verdict != Verdict::kUnsure) continue;
      if (team.rank() == 0) {
        trial_of<Real>(team.row()).entries[tried] = candidate;
        trial_of<Real>(team.row()).above[tried] = 0;
      }
      if (++tried == Trial<Real>::kMost) break;
    }
    if (tried == 0) return kept;
    if (team.rank() == 0) {
      Trial<Real>& trial = trial_of<Real>(team.row());
      trial.otherwise = kept;
      trial.threshold = filter.threshold();
      trial.most = choice.total() + (choice.total() >> 16U) + row.length();  // With its rounding.
      trial.top = value_of(row.top());
      trial.count = tried;
    }
    return floor - 1;
  }
};

}  // namespace softfuse
