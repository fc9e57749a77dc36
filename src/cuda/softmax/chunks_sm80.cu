// Merges the chunks that a first pass left in the workspace: a warp for each kFanIn of them.
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/softmax/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int kWarps = 4;

template <class Real>
__global__ void merge_chunks_kernel(int64_t first_block, const __grid_constant__ RowProblem problem,
                                    Chunks<Real> from, Chunks<Real> to) {
  let_next_kernel_start();
  const int64_t group = (first_block + blockIdx.x) * kWarps + warp_index();
  const int64_t row = group / to.per_row;
  const int64_t first = (group - row * to.per_row) * kFanIn;
  await_previous_kernel();
  if (row >= problem.rows.count) return;

  const int count = static_cast<int>(min(from.per_row - first, int64_t{kFanIn}));
  const State<Real> state = merge_in_warp(from.states + row * from.per_row + first, count);
  if (lane_index() != 0) return;
  if (to.per_row == 1 && problem.reduces()) {
    problem.write_result(row, state);
  } else {
    to.states[group] = state;
  }
}

}  // namespace

template <class Real>
Chunks<Real> merge_chunks(const RowLaunch& call, int64_t per_row, int at_most) {
  const int64_t rows = call.problem.rows.count;
  Chunks<Real> chunks{.states = reinterpret_cast<State<Real>*>(call.workspace), .per_row = per_row};
  while (chunks.per_row > at_most) {
    const Chunks<Real> merged{.states = chunks.states + rows * chunks.per_row,
                              .per_row = ceil_div(chunks.per_row, kFanIn)};
    const Grid grid{.blocks = ceil_div(rows * merged.per_row, kWarps),
                    .threads = kWarps * kWarpSize,
                    .dependent = true};
    launch(merge_chunks_kernel<Real>, call.queue, grid, call.problem, chunks, merged);
    chunks = merged;
  }
  return chunks;
}

template Chunks<float> merge_chunks(const RowLaunch&, int64_t, int);
template Chunks<double> merge_chunks(const RowLaunch&, int64_t, int);

}  // namespace softfuse::cuda
