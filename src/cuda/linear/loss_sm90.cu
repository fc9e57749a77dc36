// The forms of Hopper's linear kernel for losses and their gradients.
#include "cuda/linear/loss_sinks.cuh"
#include "cuda/linear/mainloop_sm90.cuh"

namespace softfuse::cuda::sm90 {

void launch_linear(const Queue& queue, const LinearLossProblem& problem, const LinearPlan& plan) {
  launch_form<kWidestLinear, LossSink>(queue, problem, plan);
}

void launch_linear(const Queue& queue, const LinearGradientProblem& problem,
                   const LinearPlan& plan) {
  launch_form<kWidestLinear, GradientSink>(queue, problem, plan);
}

}  // namespace softfuse::cuda::sm90
