// The forms of Hopper's linear kernel for losses and their gradients, with any options.
#include "cuda/linear/loss_epilogues.cuh"
#include "cuda/linear/mainloop_sm90.cuh"

namespace softfuse::cuda::sm90 {

void launch_with_any_options(const Queue& queue, const LinearLossProblem& problem,
                             const LinearPlan& plan) {
  launch_form<kWidestLinear, LossEpilogues<AnyScores>::Forward>(queue, problem, plan);
}

void launch_with_any_options(const Queue& queue, const LinearGradientProblem& problem,
                             const LinearPlan& plan) {
  launch_form<kWidestLinear, LossEpilogues<AnyScores>::Backward>(queue, problem, plan);
}

}  // namespace softfuse::cuda::sm90
