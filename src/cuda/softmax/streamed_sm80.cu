// The online softmax, for rows that are too long for the chip or too few to fill it. One pass finds
// the max and sum together, and a second normalises.
#include "cuda/common/launch.cuh"
#include "cuda/softmax/grid.cuh"
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/slices.cuh"

namespace softfuse::cuda {
namespace {

template <class Form>
__global__ __maxnreg__(Form::kRegisters) void streamed_chunks_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan, State<float>* chunks) {
  await_previous_kernel();
  // Only now: the second pass reads x before it waits for this one.
  let_next_kernel_start();
  const auto slice = Form::at(problem, plan, first_block + blockIdx.x);
  slice.fetch_all();
  slice.reduce_segments(slice.left_out());
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  slice.publish_chunks(
      [&](int chunk, State<float> state) { chunks[slice.row() * plan.chunks + chunk] = state; });
}

template <class Form>
__global__ __maxnreg__(Form::kRegisters) void streamed_normalise_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan, Chunks<float> chunks) {
  // Backwards, to start with what the first pass left in L2.
  const int64_t block = problem.rows.count * plan.slices - 1 - (first_block + blockIdx.x);
  const auto slice = Form::at(problem, plan, block);
  slice.fetch_all();

  State<float> state;
  if (problem.state_given()) {
    state = problem.state.read<float>(problem.rows, slice.row());
  } else {
    await_previous_kernel();
    const int count = static_cast<int>(chunks.per_row);
    for (int chunk = static_cast<int>(threadIdx.x); chunk < count; chunk += blockDim.x) {
      slice.chunks()[chunk] = chunks.states[slice.row() * count + chunk];
    }
    __syncthreads();
    state = merge_in_warp(slice.chunks(), count);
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
    Chunks<float> chunks{};
    if (!problem.state_given()) {
      grid.dependent = true;
      launch(streamed_chunks_kernel<Form>, call.queue, grid, problem, plan,
             reinterpret_cast<State<float>*>(call.workspace));
      chunks = merge_chunks<float>(call, plan.chunks, problem.reduces() ? 1 : kFanIn);
    }
    if (!problem.reduces()) {
      launch(streamed_normalise_kernel<Form>, call.queue, grid, problem, plan, chunks);
    }
  });
}

}  // namespace softfuse::cuda
