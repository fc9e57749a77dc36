// Transposed rows without a cluster. Those that exceed a block's slice are read twice.
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/transposed_tile.cuh"

namespace softfuse::cuda {
namespace {

// `in_memory` receives the chunks, or holds the state of each row to normalise by.
template <class T, bool kScales>
__global__ __maxnreg__(48) void transposed_rows_kernel(int64_t first_block,
                                                       const __grid_constant__ TransposedPlan plan,
                                                       bool log, Stage stage,
                                                       State<float>* in_memory) {
  using Tile = TransposedTile<T, kScales>;
  // Blocks that run together read neighbouring rows.
  int64_t slice = first_block + blockIdx.x;
  const int64_t row_tile = take_digit(slice, plan.batch.count * plan.row_tiles);
  const Tile tile(plan, row_tile, slice);
  await_previous_kernel();
  tile.fetch();
  typename Tile::States states{};
#pragma unroll
  for (int i = 0; i < Tile::kRows; ++i) {
    if (stage == Stage::kNormalise && tile.has_row(i)) states[i] = in_memory[tile.index_of(i)];
  }
  Tile::await();
  if (stage != Stage::kNormalise) tile.reduce(states);
  if (stage != Stage::kChunks) {
    tile.normalise(states, log);
    return;
  }
#pragma unroll
  for (int i = 0; i < Tile::kRows; ++i) {
    if (tile.lane() == 0 && tile.has_row(i))
      in_memory[tile.index_of(i) * plan.slices + slice] = states[i];
  }
}

}  // namespace

void launch_transposed(const RowLaunch& call, const TransposedPlan& plan) {
  const auto kernel = visit_narrow_dtype(call.problem.x.dtype, [&]<class T>(T /*element*/) {
    return plan.scorer.changes() ? transposed_rows_kernel<T, true>
                                 : transposed_rows_kernel<T, false>;
  });
  run_stages<float>(call, plan.slices, [&](Stage stage, State<float>* states) {
    launch(kernel, call.queue, grid_of(plan), plan, call.problem.logs(), stage, states);
  });
}

}  // namespace softfuse::cuda
