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
  await_previous_kernel();
  let_next_kernel_start();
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

// The same bits from registers alone, with a warp for each segment.
template <class T, bool kScales>
__global__ __maxnreg__(80) void direct_block_kernel(int64_t first_block,
                                                    const __grid_constant__ RowProblem problem) {
  constexpr int kWidth = kVector<T>;
  const int64_t row = first_block + blockIdx.x;
  const int segment = warp_index();
  const int first = segment * kSegment + lane_index() * kWidth;
  const auto for_each_vector = [&](const auto& visit) {
#pragma unroll
    for (int slot = 0; slot < kLaneSlots; slot += kWidth) {
      if (slot * kWarpSize < static_cast<int>(problem.length()) - first)
        visit(slot, slot * kWarpSize);
    }
  };
  const T* x = in_global_memory(problem.x.at<T>(problem.rows, row)) + first;
  T* out = in_global_memory(problem.out.at<T>(problem.rows, row)) + first;
  ThreadScores<float, kLaneSlots, kWidth> scores;
#pragma unroll
  for (float& score : scores.values) score = -kInfinity<float>;
  await_previous_kernel();
  let_next_kernel_start();
  for_each_vector([&](int slot, int at) { load_aligned<kWidth>(x + at, scores.values + slot); });
  if constexpr (kScales) problem.narrow_scorer.apply_factors(scores.values, kLaneSlots);

  __shared__ State<float> states[kMaxSliceThreads / kWarpSize];
  const State<float> own = scores.reduce(LaneScope());
  if (lane_index() == 0) states[segment] = own;
  __syncthreads();
  const State<float> state = merge_in_warp(states, warp_count());
  if (!problem.reduces()) {
    scores.normalise(state, problem.logs());
    for_each_vector([&](int slot, int at) { store_vector(out + at, scores.values + slot); });
  } else if (threadIdx.x == 0) {
    problem.write_result(row, state);
  }
}

}  // namespace

void launch_block(const RowLaunch& call) {
  Grid grid = grid_of(call.plan);
  grid.dependent = true;
  if (call.plan.direct) {
    grid.shared_bytes = 0;
    const auto kernel = visit_narrow_dtype(call.problem.x.dtype, [&]<class T>(T /*element*/) {
      return call.plan.plain ? direct_block_kernel<T, false> : direct_block_kernel<T, true>;
    });
    launch(kernel, call.queue, grid, call.problem);
    return;
  }
  visit_usual_slice(call.problem, call.plan, [&]<class Form>(std::type_identity<Form>) {
    launch(block_rows_kernel<Form>, call.queue, grid, call.problem, call.plan.slice);
  });
}

}  // namespace softfuse::cuda
