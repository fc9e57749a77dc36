// attention and its backward pass: plans a problem and starts its kernel.
#include "cuda/attention/backward_plan.h"
#include "cuda/attention/kernels.h"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {
namespace {

template <class Problem>
std::size_t forward_workspace_size(const Queue& queue, const Problem& problem) {
  const bool counts = claims_work_tiles(problem, plan_attention(problem, queue.limits()));
  return counts ? sizeof(sm90::ClaimCount) : 0;
}

template <class Problem>
void run_forward(const Queue& queue, const Problem& problem, std::byte* workspace) {
  if (const MatmulPlan plan = plan_attention(problem, queue.limits()); plan.hopper) {
    if constexpr (kWithHopper) sm90::launch_attention(queue, problem, plan, workspace);
  } else {
    launch_attention(queue, problem, plan);
  }
  if (problem.parts > 1) launch_merge(queue, problem);
}

}  // namespace

Tiling tiling(const Queue& queue, const AttentionProblem& problem) {
  return plan_attention(problem, queue.limits()).tiling;
}

Tiling tiling(const Queue& queue, const PagedProblem& problem) {
  return plan_attention(problem, queue.limits()).tiling;
}

Tiling tiling(const Queue& queue, const AttentionGradientProblem& problem) {
  return plan_attention(problem, queue.limits()).tiling;
}

std::size_t workspace_size(const Queue& queue, const AttentionProblem& problem) {
  return forward_workspace_size(queue, problem);
}

std::size_t workspace_size(const Queue& queue, const PagedProblem& problem) {
  return forward_workspace_size(queue, problem);
}

void run(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  run_forward(queue, problem, workspace);
}

void run(const Queue& queue, const PagedProblem& problem, std::byte* workspace) {
  run_forward(queue, problem, workspace);
}

std::size_t workspace_size(const Queue& queue, const AttentionGradientProblem& problem) {
  if (problem.side != Side::kAll) return 0;
  const MatmulPlan plan = plan_attention(problem, queue.limits());
  return plan.hopper ? sm90::HopperBackwardPlan(problem, plan, nullptr).bytes
                     : BackwardPlan(problem, plan, nullptr).bytes;
}

void run(const Queue& queue, const AttentionGradientProblem& problem, std::byte* workspace) {
  if (const MatmulPlan plan = plan_attention(problem, queue.limits()); plan.hopper) {
    if constexpr (kWithHopper) sm90::launch_five_products(queue, problem, plan, workspace);
  } else if (problem.side == Side::kAll) {
    launch_five_products(queue, problem, plan, workspace);
  } else {
    launch_attention(queue, problem, plan);
  }
}

}  // namespace softfuse::cuda
