// The forms of attention's portable mainloops that multiply float32 by wgmma.
#include "cuda/attention/five_products.cuh"
#include "cuda/attention/forward.cuh"
#include "cuda/attention/one_gradient.cuh"
#include "cuda/attention/pieces_sm90.cuh"

namespace softfuse::cuda::sm90 {

void launch_floats(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan) {
  launch_work_tiles(float_form_of(plan, kForwardKernel<AttentionProblem>), queue, problem, plan);
}

void launch_floats(const Queue& queue, const AttentionGradientProblem& problem,
                   const MatmulPlan& plan, std::byte* workspace) {
  if (problem.side == Side::kAll) {
    cuda::launch_five_products(queue, problem, plan, workspace,
                               [&](auto kernel_for) { return float_form_of(plan, kernel_for); });
  } else {
    launch_work_tiles(float_form_of(plan, one_gradient_kernel_for(problem, plan)), queue, problem,
                      plan);
  }
}

}  // namespace softfuse::cuda::sm90
