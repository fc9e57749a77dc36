// What a draw reports about its token.
#pragma once

#include "core/sample/sample.h"
#include "core/topk/ranked_row.h"

namespace softfuse {

// Each token's log-probability and rank, after any cut.
struct ReportStep : SampleProblem {
  static constexpr bool kReadsChunks = true;

  Operand logprobs{};
  Operand ranks{};

  SOFTFUSE_EITHER_SIDE
  template <class Team>
  SOFTFUSE_INLINE void solve(Team& team) const {
    using Real = typename Team::Real;
    const RankedRow<Team> row(*this, team);
    double logprob = kNaN<double>;
    int64_t rank = 0;
    if (const int64_t token = token_of(team.row()); token >= 0) {
      const Cut<Real> cut = row.cut(*this);
      const Entry<Real> entry = row.entry_at(token);
      logprob = row.weigher().log_of(value_of(entry)) - std::log(cut.sum);
      const auto floor = larger(cut.floor, floor_of<Real>(key_of(entry)));
      int own = 0;
      row.for_each_part_from(floor, [&](const auto& part) {
        Real ones[Team::Part::kSize];
        SOFTFUSE_UNROLL
        for (Real& one : ones) one = 1;
        set_below(part, floor, ones, 0);
        own += static_cast<int>(part.fragment.sum(ones));
      });
      rank = team.sum(own);
    }
    if (team.rank() > 0) return;
    logprobs.write(rows, team.row(), logprob);
    *ranks.at<int64_t>(rows, team.row()) = rank;
  }
};

}  // namespace softfuse
