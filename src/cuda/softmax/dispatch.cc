// softmax, log_softmax, logsumexp and softmax_state: plans a problem and starts its kernel.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/common/transpose.h"
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/plan.h"

namespace softfuse::cuda {
namespace {

// Rows that share a row of the mask run together, so that it is read from memory once. In memory
// order, the scores of one head would push it out of L2 before the next head came.
int axis_of_mask_sharers(const RowProblem& problem) {
  const int64_t* steps = problem.masking.mask.strides.step;
  return static_cast<int>((std::find(steps, steps + problem.rows.rank, 0) - steps) %
                          problem.rows.rank);
}

RowProblem with_axis_first(const RowProblem& given, int axis) {
  RowProblem problem = given;
  for (int64_t* axes : {problem.rows.size, problem.x.strides.step, problem.out.strides.step,
                        problem.temperature.strides.step, problem.state.max.strides.step,
                        problem.state.sum.strides.step, problem.masking.mask.strides.step,
                        problem.masking.lengths.strides.step, problem.masking.query.step,
                        problem.dropout.logical_row.step, problem.left_out.strides.step}) {
    std::rotate(axes, axes + axis, axes + axis + 1);
  }
  problem.rows.find_inverses();
  return problem;
}

// Only a call that is at most scaled has a kernel that is fast where its input and result are
// contiguous along different axes. For others x is copied to the result, which is then normalised
// in place.
std::optional<Transposition> move_to_result(const RowProblem& problem) {
  return problem.reduces() ? std::nullopt : Transposition::of(problem, problem.x, problem.out);
}

RowProblem in_place(RowProblem problem) {
  problem.x = problem.out;
  return problem;
}

}  // namespace

std::size_t workspace_size(const Queue& queue, const RowProblem& problem) {
  if (const auto plan = plan_transposed(problem, queue.limits())) return plan->workspace_bytes;
  if (const auto plan = plan_column_states(problem, queue.limits()))
    return plan->chunks == 1 ? 0 : chunk_workspace(problem, plan->chunks);
  if (move_to_result(problem)) return workspace_size(queue, in_place(problem));
  return plan_rows(problem, queue.limits()).workspace_bytes;
}

std::string_view kernel_name(const Queue& queue, const RowProblem& problem) {
  return name_of(plan_rows(problem, queue.limits()).kernel);
}

void run(const Queue& queue, const RowProblem& problem, std::byte* workspace) {
  if (const auto plan = plan_transposed(problem, queue.limits())) {
    const RowLaunch call{.problem = problem, .plan = {}, .queue = queue, .workspace = workspace};
    if (!plan->is_clustered) {
      launch_transposed(call, *plan);
    } else if constexpr (kWithHopper) {
      sm90::launch_transposed(call, *plan);
    }
    return;
  }
  if (const auto plan = plan_column_states(problem, queue.limits())) {
    launch_column_states({.problem = problem, .plan = {}, .queue = queue, .workspace = workspace},
                         *plan);
    return;
  }
  if (const auto transposition = move_to_result(problem)) {
    launch_transposition(queue, *transposition);
    run(queue, in_place(problem), workspace);
    return;
  }
  Plan plan = plan_rows(problem, queue.limits());
  if (const int axis = axis_of_mask_sharers(problem); axis > 0 && plan.slice.mask_bytes > 0) {
    run(queue, with_axis_first(problem, axis), workspace);
    return;
  }
  const RowLaunch call{.problem = problem, .plan = plan, .queue = queue, .workspace = workspace};
  switch (plan.kernel) {
    case Kernel::kShort:
      launch_short(call);
      break;
    case Kernel::kBlock:
      launch_block(call);
      break;
    case Kernel::kCluster:
      if constexpr (kWithHopper) sm90::launch_cluster(call);
      break;
    case Kernel::kCooperative:
      // The streamed kernels take the same slices and workspace, and give the same bits.
      if (try_launch_cooperative(call)) break;
      plan.threads = plan.slice.warps * kWarpSize;
      launch_streamed(call);
      break;
    case Kernel::kStreamed:
      launch_streamed(call);
      break;
    case Kernel::kStrided:
      launch_strided(call);
      break;
  }
}

}  // namespace softfuse::cuda
