// linear_sample with no filter: Hopper's linear mainloop, with the epilogue that draws.
#include "cuda/sample/draw_epilogue.cuh"

namespace softfuse::cuda::sm90 {

void launch_linear(const Queue& queue, const LinearSampleProblem& problem, const LinearPlan& plan) {
  launch_form<kWidestLinear, DrawEpilogue>(queue, problem, plan);
}

}  // namespace softfuse::cuda::sm90
