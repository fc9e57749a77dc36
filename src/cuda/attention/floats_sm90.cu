// The forms of attention's portable mainloops that multiply float32 by wgmma.
#include "cuda/attention/five_products.cuh"
#include "cuda/attention/forward.cuh"
#include "cuda/attention/half_heads_sm90.cuh"
#include "cuda/attention/one_gradient.cuh"

namespace softfuse::cuda::sm90 {
namespace {

using Half = PieceTile<2 * kBox>;

// For a kernel that adds up so many tiles of dots at once.
Grid grid_of_halves(const MatmulPlan& plan, int64_t blocks, int tiles) {
  return {.blocks = blocks,
          .threads = plan.threads,
          .shared_bytes = plan.shared_bytes,
          .static_shared_bytes = tiles * kHalfHeadBytes,
          .cluster = HalfHead::kBlocks};
}

}  // namespace

void launch_floats(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan) {
  if (plan.cluster == 1) {
    launch_work_tiles(float_form_of(plan, kForwardKernel<AttentionProblem>), queue, problem, plan);
  } else {
    launch(plan.plain ? attention_kernel<AttentionProblem, true, Half, HalfHead>
                      : attention_kernel<AttentionProblem, false, Half, HalfHead>,
           queue, grid_of_halves(plan, problem.work_tiles(), 1), problem);
  }
}

void launch_floats(const Queue& queue, const AttentionGradientProblem& problem,
                   const MatmulPlan& plan, std::byte* workspace) {
  if (problem.side == Side::kAll) {
    const auto form_of = [&](auto kernel_for) { return float_form_of(plan, kernel_for); };
    const auto of_halves = plan.plain ? five_products_kernel<true, Half, HalfHead>
                                      : five_products_kernel<false, Half, HalfHead>;
    cuda::launch_five_products(plan.cluster == 1 ? form_of(kFiveProductsKernel) : of_halves,
                               form_of(kQueryGradientKernel), queue, problem, plan, workspace);
  } else if (plan.cluster == 1) {
    launch_work_tiles(float_form_of(plan, one_gradient_kernel_for(problem, plan)), queue, problem,
                      plan);
  } else {
    launch(
        plan.plain ? residue_kernel<true, Half, HalfHead> : residue_kernel<false, Half, HalfHead>,
        queue, grid_of_halves(plan, problem.work_tiles() * plan.cluster, 2), problem);
  }
}

}  // namespace softfuse::cuda::sm90
