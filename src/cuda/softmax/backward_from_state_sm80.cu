// The gradient of a loss or a reduction, whose forward pass kept the state: one read and one write,
// with no sum over the row.
#include "cuda/common/launch.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/softmax/plain_gradient.cuh"
#include "cuda/softmax/segment.cuh"

namespace softfuse::cuda {
namespace {

// With kFinds, rows have one segment, and the block finds their coefficients while x arrives.
template <class T, class Out, bool kPlain, bool kFinds>
__global__ __maxnreg__(64) void from_state_kernel(int64_t first_block,
                                                  const __grid_constant__ GradientProblem problem,
                                                  const __grid_constant__ VectorPlan plan) {
  // Backwards, to start with what the forward pass left in L2.
  const int64_t block = plan.blocks - 1 - first_block - blockIdx.x;
  const int64_t group = group_index(block, plan);
  // Past the last row, a block's lanes have a segment past that row's end.
  const int64_t index = min(kFinds ? group : group / plan.segments, problem.rows.count - 1);
  await_previous_kernel();

  if constexpr (kPlain) {
    assume_none(problem.masking);
    __builtin_assume(!problem.chosen.renormalize);
  }
  GradientProblem::Row<float> row{problem.row<float>(index), 0, 0, {}};
  if (kPlain) row.scorer = {};
  const Segment<T, Out> segment(problem, problem.x_gradient, plan, index,
                                group - index * plan.segments, row.visible);
  Vector<T> x[kLaneVectors];
  segment.fetch(problem.x, row.x_offset, x);
  Coefficients<float> coefficients;
  if constexpr (kFinds) {
    const int64_t most = plan.threads >> (__ffs(plan.lanes) - 1);
    const int64_t first = block * most;
    const auto rows = static_cast<int>(min(most, problem.rows.count - first));
    coefficients = find_coefficients(problem, first, rows, dynamic_shared_memory())[index - first];
  } else {
    coefficients = problem.kept<float>(index);
  }
  // Unrolled, the options' branches would spread the loop past the instruction cache.
  constexpr int kUnroll = kPlain ? kLaneVectors : 1;
#pragma unroll kUnroll
  for (int step = 0; step < kLaneVectors; ++step) {
    const auto fragment = segment.fragment(step, x);
    if (!fragment.is_empty()) static_cast<void>(problem.apply(row, coefficients, fragment));
#pragma unroll
    for (int i = 1; i < kLaneVectors; ++i) x[i - 1] = x[i];
  }
}

}  // namespace

void launch_from_state(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan,
                       Pass pass) {
  const bool finds = pass == Pass::kWhole;
  const auto kernel_for = [&]<class T, class Out>(T /*element*/, Out /*of_gradient*/) {
    if (problem.has_score_options()) return from_state_kernel<T, Out, false, false>;
    return finds ? from_state_kernel<T, Out, true, true> : from_state_kernel<T, Out, true, false>;
  };
  const auto kernel = visit_narrow_dtype(problem.x_gradient.dtype, [&](auto out) {
    return problem.x.dtype == DType::kFloat32 ? kernel_for(float{}, out) : kernel_for(out, out);
  });
  const Grid grid{.blocks = plan.blocks,
                  .threads = plan.threads,
                  .shared_bytes = finds ? coefficient_bytes(problem, plan.threads / plan.lanes) : 0,
                  .dependent = true};
  launch(kernel, queue, grid, problem, plan);
}

}  // namespace softfuse::cuda
