// A row that fits one block's shared memory: read once, written once.
#include "cuda/common/launch.cuh"
#include "cuda/softmax/grid.cuh"
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/slices.cuh"

namespace softfuse::cuda {
namespace {

template <class Form>
__global__ __maxnreg__(Form::kRegisters) void block_rows_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan) {
  const Form slice(problem, plan, first_block + blockIdx.x, 0);
  slice.fetch_all();
  slice.reduce_segments(slice.left_out());
  __syncthreads();
  if (problem.reduces() && threadIdx.x >= kWarpSize) return;
  const State<float> state = merge_in_warp(slice.segment_states(), plan.chunks);
  if (!problem.reduces()) {
    slice.normalise(state);
  } else if (threadIdx.x == 0) {
    problem.write_result(slice.row(), state);
  }
}

}  // namespace

void launch_block(const RowLaunch& call) {
  visit_usual_slice(call.problem, call.plan, [&]<class Form>(std::type_identity<Form>) {
    launch(block_rows_kernel<Form>, call.queue, grid_of(call.plan), call.problem, call.plan.slice);
  });
}

}  // namespace softfuse::cuda
