// Computes the spoiled rows of an accumulator again: see core/attention/repair.h. Each function
// takes the row's place in the work tile, and its finished accumulator.
#pragma once

#include "core/attention/attention.h"

namespace softfuse::cpu {

template <class Real, class Problem>
void repair_result(const Problem& problem, const MatmulWorkTile& work_tile, int64_t row, Span keys,
                   Real* acc);

template <class Real>
void repair_query_gradient(const AttentionGradientProblem& problem, const FoldWorkTile& work_tile,
                           int64_t row, Real* acc);

template <class Real>
SOFTFUSE_INLINE bool are_finite(const Real* values, int64_t count) {
  int others = 0;  // Not a short circuit, so that the loop vectorises.
  for (int64_t i = 0; i < count; ++i) {
    others |= static_cast<int>(!(std::fabs(values[i]) < kInfinity<Real>));
  }
  return others == 0;
}

}  // namespace softfuse::cpu
