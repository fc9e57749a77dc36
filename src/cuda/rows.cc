// softmax, log_softmax, logsumexp and softmax_state: plans a problem and starts its kernel.
#include "cuda/backend.h"
#include "cuda/plan.h"
#include "cuda/rows/kernels.h"

namespace softfuse::cuda {

std::size_t workspace_size(const RowProblem& problem, const Queue& queue) {
  return plan_rows(problem, queue.limits()).workspace_bytes;
}

std::string_view kernel_name(const RowProblem& problem, const Queue& queue) {
  return name_of(plan_rows(problem, queue.limits()).kernel);
}

void run(const RowProblem& problem, const Queue& queue, std::byte* workspace) {
  Plan plan = plan_rows(problem, queue.limits());
  const RowLaunch call{.problem = problem, .plan = plan, .queue = queue, .workspace = workspace};
  switch (plan.kernel) {
    case Kernel::kShort:
      launch_short(call);
      break;
    case Kernel::kBlock:
      launch_block(call);
      break;
    case Kernel::kCluster:
      sm90::launch_cluster(call);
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
