// The gradient of a loss or a reduction, whose forward pass kept the state: one read and one write,
// with no sum over the row.
#include "cuda/gradient/kernels.h"
#include "cuda/gradient/segment.cuh"
#include "cuda/primitives/launch.cuh"

namespace softfuse::cuda {
namespace {

template <class T, class Out, bool kPlain>
__global__ __maxnreg__(64) void from_state_kernel(int64_t first_block,
                                                  const __grid_constant__ GradientProblem problem,
                                                  const __grid_constant__ VectorPlan plan) {
  // Backwards, to start with what the forward pass left in L2.
  const int64_t group = group_index(plan.blocks - 1 - first_block - blockIdx.x, plan);
  const int64_t index = group / plan.segments;
  await_previous_kernel();
  if (index >= problem.rows.count) return;

  if constexpr (kPlain) {
    __builtin_assume(!problem.masking.given);
    __builtin_assume(!problem.masking.banded);
    __builtin_assume(problem.masking.lengths.data == nullptr);
    __builtin_assume(!problem.chosen.renormalize);
  }
  GradientProblem::Row<float> row{problem.row<float>(index), 0, 0, {}};
  if (kPlain) row.scorer = {};
  const Segment<T, Out> segment(problem, plan, index, group - index * plan.segments, row.visible);
  Vector<T> x[kLaneVectors];
  segment.fetch(problem.x, row.x_offset, x);
  const Coefficients<float> coefficients = problem.kept<float>(index);
  // Unrolled, the options' branches would spread the loop past the instruction cache.
  constexpr int kUnroll = kPlain ? kLaneVectors : 1;
#pragma unroll kUnroll
  for (int step = 0; step < kLaneVectors; ++step) {
    const auto run = segment.run(step, x);
    if (!run.is_empty()) static_cast<void>(problem.apply(row, coefficients, run));
#pragma unroll
    for (int i = 1; i < kLaneVectors; ++i) x[i - 1] = x[i];
  }
}

}  // namespace

void launch_from_state(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan) {
  const auto kernel_for = [&]<class T, class Out>(T /*element*/, Out /*of_gradient*/) {
    return problem.has_score_options() ? from_state_kernel<T, Out, false>
                                       : from_state_kernel<T, Out, true>;
  };
  const auto kernel = visit_narrow_dtype(problem.x_gradient.dtype, [&](auto out) {
    return problem.x.dtype == DType::kFloat32 ? kernel_for(float{}, out) : kernel_for(out, out);
  });
  launch(kernel, queue, {.blocks = plan.blocks, .threads = plan.threads, .dependent = true},
         problem, plan);
}

}  // namespace softfuse::cuda
