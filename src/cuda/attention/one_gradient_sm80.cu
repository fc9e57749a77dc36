// The portable forms of the mainloop for one gradient of attention.
#include "cuda/attention/one_gradient.cuh"

namespace softfuse::cuda {

void launch_attention(const Queue& queue, const AttentionGradientProblem& problem,
                      const MatmulPlan& plan) {
  launch_work_tiles(portable_form_of(plan, one_gradient_kernel_for(problem, plan)), queue, problem,
                    plan);
}

}  // namespace softfuse::cuda
