// The token at a position whose draft was drawn from a known distribution.
#pragma once

#include "core/sample/draft.h"
#include "core/sample/draw.h"

namespace softfuse {

// With p the row's distribution and q the draft's, the token is the draft with probability p / q.
// Otherwise it is drawn from the positive part of p - q (Leviathan et al., 2023).
struct CorrectionStep : VerifyProblem {
  static constexpr bool kReadsChunks = true;

  SOFTFUSE_EITHER_SIDE
  template <class Team>
  SOFTFUSE_INLINE void solve(Team& team) const {
    const bool takes_best = is_row_greedy(team.row());
    const RankedRow<Team> row(*this, team);
    const auto cut = row.cut(*this);
    int64_t token = -1;
    if (takes_best && filters_of(team.row()).are_valid()) {
      token = greedy_token(row, nullptr);
    } else if (cut.sum > 0) {
      token = correct(row, cut);
    }
    if (team.rank() == 0) write_token(team.row(), token);
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Team, class Real>
  [[nodiscard]] SOFTFUSE_INLINE int64_t correct(const RankedRow<Team>& row,
                                                const Cut<Real>& cut) const {
    Team& team = row.team();
    const RowStream stream = stream_of(team.row());
    const int64_t drafted = draft_of(team.row());
    const int64_t offset = draft_probs.offset(rows, team.row());
    if (drafted >= 0) {
      const auto entry = row.entry_at(drafted);
      const double p = entry < cut.floor ? 0 : row.weight_of(entry) / cut.sum;
      const double q = draft_probability(team.row(), drafted);
      if (!is_probability(q)) return -1;
      if (random_share(stream.draws(RowStream::kAcceptance).low) * q < p) return drafted;
    }

    bool subtracts = drafted >= 0;
    const auto weigh = [&](const auto& part, Real* weights) {
      row.weigh_from(cut.floor, part, weights);
      if (subtracts) subtract(part.fragment, offset, static_cast<Real>(cut.sum), weights);
    };
    // If q covers p everywhere, by rounding, nothing is left. A second turn then draws from p.
    SOFTFUSE_ROLLED
    for (;; subtracts = false) {
      row.for_each_part_from(cut.floor, [&](const auto& part) {
        Real weights[Team::Part::kSize];
        weigh(part, weights);
        const Real sum = team.lanes().sum(part.fragment.sum(weights));
        if (team.lanes().leads()) row.summary(part.fragment.entry(0) / kRankedChunk).sum = sum;
      });
      team.sync();
      ChunkChoice choice(row, [&](int chunk) {
        return row.ceiling_of(chunk) >= cut.floor ? row.summary(chunk).sum : 0;
      });
      if (choice.total() == 0 && subtracts) continue;
      const Draws draws = stream.draws(RowStream::kCorrection);
      const auto part = team.read(choice.draw(draws.low));
      Real weights[Team::Part::kSize];
      weigh(part, weights);
      return place_of(draw_entry(team.lanes(), part, weights, draws.high));
    }
  }

  // In weights, whose sum is `whole`. NaN leaves 0.
  SOFTFUSE_EITHER_SIDE
  template <class Fragment, class Real>
  SOFTFUSE_INLINE void subtract(const Fragment& fragment, int64_t offset, Real whole,
                                Real* weights) const {
    Real q[Fragment::kSize];
    fragment.load(draft_probs, offset, q);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      const Real left = weights[i] - q[i] * whole;
      weights[i] = left > 0 ? smaller(left, weights[i]) : 0;
    }
  }
};

}  // namespace softfuse
