#include "cuda/softmax/transposed_plan.h"

#include <algorithm>

namespace softfuse::cuda {
namespace {

// Whether every stretch along the contiguous axis starts and ends on a multiple of `count`
// elements.
bool has_whole_units(const BatchedView& batched, int rank, int count) {
  const MatrixView& given = batched.first;
  const MatrixView matrix = given.column_step == 1 ? given : given.transposed();
  const auto is_whole = [&](int64_t value) { return value % count == 0; };
  return is_whole(reinterpret_cast<std::intptr_t>(matrix.data) / size_of(matrix.dtype)) &&
         is_whole(matrix.columns) && is_whole(matrix.row_step) &&
         std::all_of(batched.strides.step, batched.strides.step + rank, is_whole);
}

// Sets the batch and its matrices, whose rows follow the `axis`th of the problem's.
void lay_out(const RowProblem& problem, int axis, TransposedPlan& plan) {
  const Extent& rows = problem.rows;
  const auto view_of = [&](const Matrix& array) {
    return BatchedView{{array.data, array.dtype, rows.size[axis], problem.length(),
                        array.strides.step[axis], array.entries.step[0]}};
  };
  plan.x = view_of(problem.x);
  plan.out = view_of(problem.out);
  plan.batch = {.rank = std::max(rows.rank - 1, 1), .count = rows.count / rows.size[axis]};
  for (int outer = 0; outer + 1 < rows.rank; ++outer) {
    const int own = outer < axis ? outer : outer + 1;
    plan.batch.size[outer] = rows.size[own];
    plan.x.strides.step[outer] = problem.x.strides.step[own];
    plan.out.strides.step[outer] = problem.out.strides.step[own];
  }
  plan.batch.find_inverses();
}

}  // namespace

std::optional<TransposedPlan> plan_transposed(const RowProblem& problem, const DeviceLimits& device,
                                              const Tuning& tuning) {
  constexpr int kShortestSide = 16;
  constexpr int kGroup = TransposedPlan::kGroup;
  const int64_t* steps = problem.x.strides.step;
  const auto axis = static_cast<int>(std::find(steps, steps + problem.rows.rank, 1) - steps);
  if (!problem.is_at_most_scaled() || problem.wide || problem.reduces() || problem.state_given() ||
      problem.is_contiguous(problem.x) || !problem.is_contiguous(problem.out) ||
      axis == problem.rows.rank ||
      std::min(problem.rows.size[axis], problem.length()) < kShortestSide) {
    return std::nullopt;
  }
  TransposedPlan plan{.scorer = problem.narrow_scorer};
  lay_out(problem, axis, plan);
  const int rows_per_line = 4 / size_of(problem.x.dtype);
  plan.lines = tuning.transposed_lines;
  plan.row_tiles = ceil_div(plan.x.first.rows, plan.lines * rows_per_line);

  const int64_t fewest = ceil_div(problem.length(), tuning.longest_transposed_slice);
  plan.slices = ceil_div(problem.length(), tuning.transposed_slice);
  if (fewest <= device.largest_cluster)
    plan.slices = std::max<int64_t>(
        fewest, at_most(plan.slices, std::min(tuning.preferred_cluster, device.largest_cluster)));
  // Slices begin on whole sectors of the result.
  plan.entries = static_cast<int>(round_up(ceil_div(problem.length(), plan.slices), 4 * kGroup));
  plan.slices = ceil_div(problem.length(), plan.entries);
  plan.is_clustered = plan.slices > 1 && plan.slices <= device.largest_cluster;
  const int64_t fewest_lanes =
      std::max<int64_t>(plan.is_clustered ? plan.slices : 0, int64_t{kGroup} * rows_per_line);
  plan.lanes = power_of_two_above(std::max<int64_t>(
      fewest_lanes,
      at_most(plan.entries / tuning.transposed_lane_entries, kMaxSliceThreads / plan.lines)));
  plan.lead = plan.is_clustered ? tuning.transposed_lead / static_cast<int>(plan.slices) : 0;
  plan.pitch = plan.entries + kGroup;  // An odd number of vectors spreads the lines over the banks.
  plan.loads_words = has_whole_units(plan.x, plan.batch.rank, rows_per_line);
  plan.stores_groups = has_whole_units(plan.out, plan.batch.rank, kGroup);

  // A cluster also has room for every slice's states, and for a barrier.
  const int states =
      plan.is_clustered ? plan.lines * rows_per_line * static_cast<int>(plan.slices) + 1 : 0;
  plan.shared_bytes = plan.lines * plan.pitch * 4 + states * static_cast<int>(sizeof(State<float>));
  if (plan.slices > 1 && !plan.is_clustered)
    plan.workspace_bytes = chunk_workspace(problem, plan.slices);
  return plan;
}

}  // namespace softfuse::cuda
