// The forms of Hopper's linear kernel for losses and their gradients, with the usual options.
#include "cuda/linear/loss_epilogues.cuh"
#include "cuda/linear/mainloop_sm90.cuh"

namespace softfuse::cuda::sm90 {

void launch_linear(const Queue& queue, const LinearLossProblem& problem, const LinearPlan& plan) {
  launch_form<kWidestLinear, LossEpilogues<UsualScores>::Forward>(queue, problem, plan);
}

void launch_linear(const Queue& queue, const LinearGradientProblem& problem,
                   const LinearPlan& plan) {
  launch_form<kWidestLinear, LossEpilogues<UsualScores>::Backward>(queue, problem, plan);
}

}  // namespace softfuse::cuda::sm90
