// The online softmax, for rows that are too long for the chip or too few to fill it. One pass finds
// the max and sum together, and a second normalises.
#include "cuda/common/launch.cuh"
#include "cuda/softmax/grid.cuh"
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/slices.cuh"

namespace softfuse::cuda {
namespace {

template <class Form>
__global__ __maxnreg__(Form::kRegisters) void streamed_leaves_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan, State<float>* leaves) {
  await_previous_kernel();
  // Only now: the second pass reads x before it waits for this one.
  let_next_kernel_start();
  const auto slice = Form::at(problem, plan, first_block + blockIdx.x);
  slice.fetch_all();
  slice.reduce_segments();
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  slice.publish_leaves(
      [&](int leaf, State<float> state) { leaves[slice.row() * plan.leaves + leaf] = state; });
}

template <class Form>
__global__ __maxnreg__(Form::kRegisters) void streamed_normalise_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan, Leaves<float> leaves) {
  // Backwards, to start with what the first pass left in L2.
  const int64_t block = problem.rows.count * plan.slices - 1 - (first_block + blockIdx.x);
  const auto slice = Form::at(problem, plan, block);
  slice.fetch_all();

  State<float> state;
  if (problem.state_given()) {
    state = problem.state.read<float>(problem.rows, slice.row());
  } else {
    await_previous_kernel();
    const int count = static_cast<int>(leaves.per_row);
    for (int leaf = static_cast<int>(threadIdx.x); leaf < count; leaf += blockDim.x) {
      slice.leaves()[leaf] = leaves.states[slice.row() * count + leaf];
    }
    __syncthreads();
    state = merge_in_warp(slice.leaves(), count);
  }
  slice.await();
  slice.normalise(state);
}

}  // namespace

void launch_streamed(const RowLaunch& call) {
  const RowProblem& problem = call.problem;
  const SlicePlan& plan = call.plan.slice;
  visit_slice(problem, call.plan, [&]<class Form>(std::type_identity<Form>) {
    Grid grid = grid_of(call.plan);
    Leaves<float> leaves{};
    if (!problem.state_given()) {
      grid.dependent = true;
      launch(streamed_leaves_kernel<Form>, call.queue, grid, problem, plan,
             reinterpret_cast<State<float>*>(call.workspace));
      leaves = merge_leaves<float>(call, plan.leaves, problem.reduces() ? 1 : kFanIn);
    }
    if (!problem.reduces()) {
      launch(streamed_normalise_kernel<Form>, call.queue, grid, problem, plan, leaves);
    }
  });
}

}  // namespace softfuse::cuda
