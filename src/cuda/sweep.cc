// Losses and backward passes: plans a problem and starts its kernel.
#include "cuda/gradient/kernels.h"

namespace softfuse::cuda {

int64_t leaf_length(const Queue& /*queue*/, const LossProblem& problem) {
  return plan_sweep(problem).leaf_length;
}

int64_t leaf_length(const Queue& queue, const GradientProblem& problem) {
  return plan_from_output(problem, queue.limits()) ? problem.length()
                                                   : plan_sweep(problem).leaf_length;
}

void sweep(const Queue& queue, const LossProblem& problem, Pass pass) {
  launch_sweep(queue, problem, pass);
}

void sweep(const Queue& queue, const GradientProblem& problem, Pass pass) {
  if (const auto whole = plan_from_output(problem, queue.limits())) {
    launch_from_output(queue, problem, *whole);
  } else if (const auto elementwise = plan_from_state(problem)) {
    launch_from_state(queue, problem, *elementwise);
  } else {
    launch_sweep(queue, problem, pass);
  }
}

}  // namespace softfuse::cuda
