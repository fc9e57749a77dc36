#include "ops/loss/steps.h"

namespace softfuse {
namespace {

// By the row kernels, which are faster than a row reduction.
void measure_states(const Backend& backend, Arena& arena, LossProblem& problem) {
  const SavedRows& saved = problem.targets.saved;
  problem.states = {saved.max, saved.rest};
  if (!saved.present() || !problem.progress.finishes) {
    const DType dtype = reduced_dtype(problem.x.dtype);
    for (Operand* half : {&problem.states.max, &problem.states.sum}) {
      *half = {arena.take<std::byte>(problem.rows.count * size_of(dtype)), dtype,
               dense_strides(problem.rows)};
    }
  }
  RowProblem states;
  static_cast<ScoreSource&>(states) = problem;
  states.epilogue = RowEpilogue::kState;
  states.state = problem.states;
  states.left_out = problem.targets.index;
  states.first_index = problem.targets.first_class;
  problem.leaves_out_target = true;
  backend.run_in(arena, states);
}

}  // namespace

void direct_terms(LossOutput& problem, const Summation* sum, int64_t first_row) {
  if (sum == nullptr) return;
  problem.terms = sum->terms() + first_row;
  if (sum->weights() != nullptr) problem.weights = sum->weights() + first_row;
}

void find_bests(const Backend& backend, Arena& arena, LossProblem& problem) {
  constexpr int64_t kSideBySide = 256;  // Entries, which make a GPU's loads whole cache lines.
  constexpr int64_t kFewestFragments = 8;
  constexpr int64_t kMostParts = 256;
  if (!problem.predictions.present() || problem.rows.count == 0) return;
  const MapShape wanted = backend.map_shape();
  const int64_t most = problem.length() / (kFewestFragments * wanted.fragment_size);
  problem.best_parts =
      std::clamp(std::max(wanted.items / problem.rows.count, kSideBySide / wanted.fragment_size),
                 int64_t{1}, std::clamp(most, int64_t{1}, kMostParts));
  problem.bests = arena.take<Best>(problem.rows.count * problem.best_parts);
  backend.run_map(BestMap{problem});
}

void solve_loss(const Backend& backend, Arena& arena, LossProblem problem) {
  const Arena::Loan loan(arena);
  if (problem.rows.count > 0 && problem.progress.measures) {
    if (backend.absorbs_map(problem)) {
      backend.reduce_rows(problem, Pass::kWhole);
      return;
    }
    if (problem.needs_totals()) {
      measure_chunks(backend, arena, problem);
    } else {
      measure_states(backend, arena, problem);
    }
    find_bests(backend, arena, problem);
  }
  backend.run_map(problem);
}

}  // namespace softfuse
