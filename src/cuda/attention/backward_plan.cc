#include "cuda/attention/backward_plan.h"

#include <cmath>
#include <numbers>

namespace softfuse::cuda {
namespace {

constexpr std::size_t kLine = 128;
// Of the accumulators' copies, which would otherwise grow with the GPU.
constexpr int64_t kMostCopiedBytes = 36 << 20;

// How many tiles of rows a work tile takes on average. With packing or a mask it is a guess.
int64_t mean_visits(const AttentionGradientProblem& problem) {
  constexpr int64_t kGuess = 2048;
  Span rows{0, problem.height()};
  if (problem.packing.present() || problem.block_mask.present()) {
    rows.last = std::min(rows.last, kGuess);
  } else {
    const Span middle = tile_span(problem.key_tiles / 2, problem.tiling.keys);
    rows = overlap(rows, problem.masking.queries_seeing(middle, problem.masking.total));
  }
  const int64_t tiles = ceil_div(rows.size(), problem.tiling.rows);
  return std::max<int64_t>(tiles * problem.fold.summed.count / problem.fold.parts, 1);
}

}  // namespace

// The parts follow `claimed`, each from the start of a line.
template <class T>
void BackwardPlan::place(T*& part, int64_t count) {
  auto* first = reinterpret_cast<std::byte*>(claimed);
  part = first == nullptr ? nullptr : reinterpret_cast<T*>(first + bytes - kLine);
  bytes += round_up(count * sizeof(T), kLine);
}

BackwardPlan::BackwardPlan(const AttentionGradientProblem& problem, const MatmulPlan& kernel,
                           std::byte* workspace)
    : members(static_cast<int>(problem.fold.summed.count)),
      blocks(static_cast<int>(problem.key_tiles)),
      row_tiles(static_cast<int>(problem.row_tiles)),
      all_tiles(static_cast<int>(problem.batch.count * row_tiles)),
      parts(static_cast<int>(problem.fold.parts)) {
  // So many visits apart, a block seldom has to wait for its turn. The kernel of strips asks for it
  // a visit early, and passes it on a visit late.
  const int64_t visits_apart = kernel.in_strips ? 8 : 4;
  const Tiling& tiling = problem.tiling;
  const int64_t key_heads = problem.fold.kept.count;
  const int64_t columns = kernel.hopper ? tiling.columns : round_up(problem.depth(), kWarpRows);
  accumulator_terms = static_cast<int>(tiling.rows * columns);
  const int64_t tile_bytes = int64_t{accumulator_terms} * (problem.wide ? 8 : 4);

  const int64_t wanted = ceil_div(visits_apart * tiling.slots, all_tiles);
  // Beyond this, adding up the copies would take longer than the turns that they save.
  const auto most = static_cast<int64_t>(std::sqrt(2.0 * blocks));
  copies = power_of_two_above(std::min(wanted, most));
  while (copies > 1 && tile_bytes * all_tiles * kernel.cluster * copies > kMostCopiedBytes)
    copies /= 2;

  const int64_t apart = ceil_div(visits_apart * tiling.slots, mean_visits(problem) * parts);
  const int64_t balanced =
      problem.masking.banded ? ceil_div(visits_apart * tiling.slots, blocks * parts) : 1;
  constexpr int kMostHeads = 32;  // The rows of more would have left L2 by their next block.
  group = at_most(key_heads, at_most(std::max(apart, balanced), kMostHeads));
  first_group = static_cast<int>((key_heads - 1) % group + 1);
  run = at_most(std::max<int64_t>(balanced / apart, 1), blocks);
  runs = ceil_div(blocks, run);
  work_tiles = static_cast<unsigned>(key_heads * runs * run * parts);

  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(workspace) % kLine;
  claimed = reinterpret_cast<unsigned*>(workspace + skipped);
  bytes = 2 * kLine;  // Its own, and what may be skipped.
  const int64_t all_copies =
      problem.wants_queries() ? int64_t{kernel.cluster} * copies * all_tiles : 0;
  place(seeing, key_heads * blocks);
  place(turns, all_copies);
  zeroed_bytes = bytes - kLine;
  place(tiles, all_tiles);
  place(tile_rows, is_pipelined(kernel) ? 0 : all_tiles);
  place(accumulators, all_copies * tile_bytes);
}

NotedBackwardPlan::NotedBackwardPlan(const AttentionGradientProblem& problem,
                                     const MatmulPlan& kernel, std::byte* workspace)
    : BackwardPlan(problem, kernel, workspace),
      has_aligned_mask(cuda::has_aligned_mask(problem)),
      exponent_scale(problem.narrow_scorer.scale * std::numbers::log2e_v<float>),
      dropout_scale(static_cast<float>(problem.dropout.scale)) {
  const Matrix& mask = problem.masking.mask;
  mask_row_bytes = problem.height() > 1 ? mask.offset(problem.rows, 1) * size_of(mask.dtype) : 0;
  place(tile_notes, all_tiles);
  place(notes, int64_t{all_tiles} * problem.tiling.rows * kRowNoteBytes);
}

sm90::HopperBackwardPlan::HopperBackwardPlan(const AttentionGradientProblem& problem,
                                             const MatmulPlan& kernel, std::byte* workspace)
    : NotedBackwardPlan(problem, kernel, workspace) {
  place(heads, problem.fold.kept.count);
  place(places, all_tiles);
}

}  // namespace softfuse::cuda
