// softmax_matmul and its backward pass: plans a problem and starts its kernel.
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {

Tiling tiling(const Queue& queue, const MatmulProblem& problem) {
  return plan_matmul(problem, queue.limits()).tiling;
}

Tiling tiling(const Queue& queue, const ScoreGradientProblem& problem) {
  return plan_matmul(problem, queue.limits()).tiling;
}

Tiling tiling(const Queue& queue, const ValueGradientProblem& problem) {
  return plan_matmul(problem, queue.limits()).tiling;
}

void run(const Queue& queue, const MatmulProblem& problem, std::byte* /*workspace*/) {
  const MatmulPlan plan = plan_matmul(problem, queue.limits());
  if (plan.hopper) {
    sm90::launch_matmul(queue, problem, plan);
  } else {
    launch_matmul(queue, problem, plan);
  }
}

void run(const Queue& queue, const ScoreGradientProblem& problem, std::byte* /*workspace*/) {
  launch_matmul(queue, problem, plan_matmul(problem, queue.limits()));
}

void run(const Queue& queue, const ValueGradientProblem& problem, std::byte* /*workspace*/) {
  launch_matmul(queue, problem, plan_matmul(problem, queue.limits()));
}

}  // namespace softfuse::cuda
