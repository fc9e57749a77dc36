// Which draws from a linear layer stay on chip.
#include "core/sample/linear.h"
#include "cuda/sample/kernels.h"

namespace softfuse::cuda {

bool fuses_draw(const Queue& queue, const LinearSampleProblem& problem) {
  return !problem.wide && !problem.masking.given && problem.narrow_scorer.scale > 0 &&
         suits_hopper(problem.logits, queue.limits());
}

Tiling tiling(const Queue& queue, const LinearSampleProblem& problem) {
  return plan_draw(problem.logits, queue.limits()).tiling;
}

void run(const Queue& queue, const LinearSampleProblem& problem) {
  if constexpr (kWithHopper)
    sm90::launch_linear(queue, problem, plan_draw(problem.logits, queue.limits()));
}

}  // namespace softfuse::cuda
