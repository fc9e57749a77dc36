// The gradient of a loss or a reduction, whose forward pass kept the state: one read and one write,
// with no sum over the row.
#include "cuda/gradient/kernels.h"
#include "cuda/gradient/segment.cuh"
#include "cuda/primitives/launch.cuh"

namespace softfuse::cuda {
namespace {

template <class T>
__global__ __maxnreg__(64) void from_state_kernel(int64_t first_block,
                                                  const __grid_constant__ GradientProblem problem,
                                                  const __grid_constant__ VectorPlan plan) {
  const int64_t group = group_index(first_block + blockIdx.x, plan);
  const int64_t index = group / plan.segments;
  await_previous_kernel();
  if (index >= problem.rows.count) return;

  const GradientProblem::Row<float> row{
      problem.row<float>(index), 0, problem.x_gradient.offset(problem.rows, index), {}};
  const Segment<T> segment(problem, plan, group - index * plan.segments, row.gradient_offset);
  Vector<T> x[kLaneVectors];
#pragma unroll
  for (int step = 0; step < kLaneVectors; ++step) {
    x[step] = segment.run(step).within(row.visible).fetch(problem.x, row.x_offset);
  }
  const Coefficients<float> coefficients = problem.kept<float>(index);
#pragma unroll
  for (int step = 0; step < kLaneVectors; ++step) {
    const auto run = segment.run(step, x + step);
    if (!run.is_empty()) problem.apply(row, coefficients, run);
  }
}

}  // namespace

void launch_from_state(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan) {
  visit_narrow_dtype(problem.x.dtype, [&](auto element) {
    launch(from_state_kernel<decltype(element)>, queue,
           {.blocks = plan.blocks, .threads = plan.threads, .dependent = true}, problem, plan);
  });
}

}  // namespace softfuse::cuda
