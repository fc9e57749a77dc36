// Merges the parts that the decoding kernel has left. It is on the path of every token, so a warp
// takes 128 columns of a row in one straight pass, and each of its lanes weighs one part.
#include "cuda/attention/decode_work.cuh"
#include "cuda/attention/kernels.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/common/reduce.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kLaneColumns = 4;
constexpr int kWarpColumns = kWarpSize * kLaneColumns;
constexpr int kInFlight = 16;

// `weight` is that of the part `first` + the lane's index.
__device__ __forceinline__ void add_parts(float* sums, const PagedProblem& problem,
                                          const RowParts& parts, int first, float weight,
                                          int column) {
  const int count = min(parts.count - first, kWarpSize);
#pragma unroll 1
  for (int done = 0; done < count; done += kInFlight) {
    float values[kInFlight][kLaneColumns] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (done + i < count && column < problem.width())
        load_aligned<kLaneColumns>(
            problem.partial_out<float>(parts.slot(first + done + i)) + column, values[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float own = __shfl_sync(~0U, weight, done + i);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) sums[j] += own * values[i][j];
    }
  }
}

__device__ __forceinline__ void merge_row(const PagedProblem& problem, const DecodePlan& plan,
                                          const DecodeWork& work, int row, int column) {
  const RowPlace place = work.place_of(row);
  const RowParts parts = work.parts_of(row);
  const MatrixView result = work.result(place);
  const auto state_of = [&](int part) {
    return part < parts.count ? problem.partial_state<float>(parts.slot(part))
                              : State<float>::empty();
  };
  await_previous_kernel();
  const int turns = ceil_div(parts.count, kWarpSize);
  const State<float> first = state_of(lane_index());
  const auto in_turn = [&](int turn) {
    return turn == 0 ? first : state_of(turn * kWarpSize + lane_index());
  };
  const State<float> whole = turns == 1 ? merge<float>(LaneScope(), 1, in_turn)
                                        : merge<float>(LaneScope(), turns, in_turn);

  // The weights are normalised first, or large values would overflow their sum.
  const float factor = problem.factor_for(whole.sum);
  float sums[kLaneColumns] = {};
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn)
    add_parts(sums, problem, parts, turn * kWarpSize, rescaled(in_turn(turn), whole.max) * factor,
              column);
  if (column >= problem.width()) return;
  visit_narrow_dtype(result.dtype, [&]<class Out>(Out /*element*/) {
    for (int j = 0; j < kLaneColumns; ++j)
      reinterpret_cast<Out*>(result.data)[(column + j) * result.column_step] = narrow<Out>(sums[j]);
  });
  if (column == 0) write_reduction(whole, problem.rows, plan.index.at(place), problem.state, {});
}

// The block of each part takes a share of its rows. The list of work is whole before it starts.
__global__ __launch_bounds__(kDecodeWarps* kWarpSize) void merge_decoded_kernel(
    int64_t /*first_block*/, const __grid_constant__ PagedProblem problem,
    const __grid_constant__ DecodePlan plan) {
  let_next_kernel_start();
  for_own_work(problem, plan, [&](const DecodeWork& work) {
    if (work.parts() == 1) return;
    const int panels = ceil_div(static_cast<int>(problem.width()), kWarpColumns);
#pragma unroll 1
    for (int item = warp_index() * work.parts() + work.part(); item < work.rows() * panels;
         item += kDecodeWarps * work.parts()) {
      merge_row(problem, plan, work, item / panels,
                item % panels * kWarpColumns + lane_index() * kLaneColumns);
    }
  });
  if (blockIdx.x == 0) await_previous_kernel();
}

}  // namespace

void launch_merge(const Queue& queue, const PagedProblem& problem, const DecodePlan& plan) {
  launch(merge_decoded_kernel, queue,
         {.blocks = plan.blocks, .threads = kDecodeWarps * kWarpSize, .dependent = true}, problem,
         plan);
}

}  // namespace softfuse::cuda
