// The forms of attention's portable kernel.
#include "cuda/attention/forward.cuh"

namespace softfuse::cuda {

void launch_attention(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan) {
  launch_work_tiles(portable_form_of(plan, kForwardKernel<AttentionProblem>), queue, problem, plan);
}

void launch_attention(const Queue& queue, const PagedProblem& problem, const MatmulPlan& plan) {
  launch_work_tiles(portable_form_of(plan, kForwardKernel<PagedProblem>), queue, problem, plan);
}

}  // namespace softfuse::cuda
