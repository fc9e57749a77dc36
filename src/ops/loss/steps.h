// The steps of a loss's forward pass on logits in memory, for Backend::perform().
#pragma once

#include <algorithm>

#include "core/loss/loss.h"
#include "ops/common/sums.h"

namespace softfuse {

// Has a problem's rows, the first of which is `first_row` of all, leave their terms for a sum.
void direct_terms(LossOutput& problem, const Summation* sum, int64_t first_row = 0);

// Gives a problem its chunks, for a row reduction.
template <class Problem>
void cut_into_chunks(const Backend& backend, Problem& problem) {
  problem.chunks.length = backend.chunk_length(problem);
  problem.chunks.per_row = std::max<int64_t>(ceil_div(problem.length(), problem.chunks.length), 1);
}

template <class Problem>
void measure_chunks(const Backend& backend, Arena& arena, Problem& problem) {
  cut_into_chunks(backend, problem);
  problem.chunks.totals = arena.take<Totals<double, typename Problem::Sums>>(
      problem.rows.count * problem.chunks.per_row);
  if (problem.rows.count > 0) backend.reduce_rows(problem, Pass::kMeasure);
}

// If the problem has predictions.
void find_bests(const Backend& backend, Arena& arena, LossProblem& problem);

// Measures whole rows as the problem's progress says, and runs its map.
void solve_loss(const Backend& backend, Arena& arena, LossProblem problem);

}  // namespace softfuse
