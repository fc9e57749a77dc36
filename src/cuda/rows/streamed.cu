// The online softmax, for rows that are too long for the chip or too few to fill it. One pass finds
// the max and sum together, and a second normalises.
#include "cuda/primitives/launch.cuh"
#include "cuda/rows/kernels.h"
#include "cuda/rows/slice.cuh"

namespace softfuse::cuda {
namespace {

template <class T, bool kPlain>
__global__ __maxnreg__(kPlain ? 64 : 80) void streamed_leaves_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan, State<float>* leaves) {
  const auto slice = Slice<T, kPlain>::at(problem, plan, first_block + blockIdx.x);
  await_previous_kernel();
  // Only now: the second pass reads x before it waits for this one.
  let_next_kernel_start();
  slice.fetch();
  slice.reduce_segments();
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  slice.publish_leaves(
      [&](int leaf, State<float> state) { leaves[slice.row() * plan.leaves + leaf] = state; });
}

template <class T, bool kPlain>
__global__ __maxnreg__(kPlain ? 64 : 80) void streamed_normalise_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan, Leaves<float> leaves) {
  // Backwards, to start with what the first pass left in L2.
  const int64_t block = problem.rows.count * plan.slices - 1 - (first_block + blockIdx.x);
  const auto slice = Slice<T, kPlain>::at(problem, plan, block);
  slice.fetch();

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
  await_staged();
  __syncwarp();
  slice.normalise(state);
}

}  // namespace

void launch_streamed(const RowLaunch& call) {
  const RowProblem& problem = call.problem;
  const SlicePlan& plan = call.plan.slice;
  visit_form(problem, call.plan, [&](auto element, auto plain) {
    using T = decltype(element);
    constexpr bool kPlain = decltype(plain)::value;
    Grid grid = grid_of(call.plan);
    Leaves<float> leaves{};
    if (!problem.state_given()) {
      grid.dependent = true;
      launch(streamed_leaves_kernel<T, kPlain>, call.queue, grid, problem, plan,
             reinterpret_cast<State<float>*>(call.workspace));
      leaves = merge_leaves<float>(call, plan.leaves, problem.reduces() ? 1 : kFanIn);
    }
    if (!problem.reduces()) {
      launch(streamed_normalise_kernel<T, kPlain>, call.queue, grid, problem, plan, leaves);
    }
  });
}

}  // namespace softfuse::cuda
