// What comes after Hopper's backward kernel: a block turns a piece of the float32 accumulators into
// q's gradient. They are transposed, and in the order of a warpgroup's registers.
#include "cuda/attention/backward_visits.cuh"
#include "cuda/attention/tiles_sm90.cuh"
#include "cuda/common/lines.cuh"
#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda::sm90 {
namespace {

// Of the piece that begins `within` a tile's accumulator.
template <int kRows>
__device__ __forceinline__ Accumulator<float, kRows> sum_of_copies(const BackwardPlan& plan,
                                                                   int matrix, int tile,
                                                                   int within) {
  Accumulator<float, kRows> acc;
  for_each_copy<float>(plan, matrix, tile, [&](const float* copy) {
    const auto* terms = reinterpret_cast<const float4*>(copy + within);
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const float4 four = __ldcs(terms + i * kWarpgroup + threadIdx.x);
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) acc.values[4 * i + j] += values[j];
    }
  });
  return acc;
}

// `problem` has a work tile for each piece. The last come first, since they may still be in L2.
template <class T, int kSize>
__global__ __launch_bounds__(kWarpgroup, 8) void query_gradient_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ HopperBackwardPlan plan) {
  constexpr int kTileRows = backward_rows(kSize);
  constexpr int kRows = piece_rows(kTileRows, kSize);
  // The padding spreads a quad's queries over the banks.
  alignas(kVectorBytes) __shared__ float piece[kRows][kBox + 4];
  const int64_t index = gridDim.x - 1 - blockIdx.x;
  const FoldWorkTile work_tile = problem.work_tile(index);
  const auto first_row = static_cast<int>(work_tile.rows.first);
  const int warp = warp_index();
  await_previous_kernel();

  sum_of_copies<kRows>(
      plan, static_cast<int>(work_tile.kept), first_row / kTileRows,
      first_row % kTileRows * kSize + static_cast<int>(work_tile.columns.first) * kRows)
      .map([&](int half, int slot, float sum) {
        return piece[column_of(slot)][warp * kWarpRows + row_in_warp(half)] =
                   sum * problem.narrow_scorer.scale;
      });
  __syncthreads();

  const int first = warp * kWarpRows;
  if (first >= kRows) return;
  Accumulator<float, kBox> acc;
#pragma unroll
  for (int i = 0; i < kBox / 2; i += 2) {
    load_aligned<2>(&piece[first + row_in_warp(i / 2 % 2)][column_of(i / 4 * 2)], acc.values + i);
  }
  __syncwarp();
  const MatrixView target = work_tile.target.cut({first, first + kWarpRows}, {0, kBox});
  store_by_lines<T>(target, acc, reinterpret_cast<std::byte*>(piece[first]));
  check_query_gradients(problem, index, first, acc);
}

}  // namespace

void launch_query_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                           const MatmulPlan& shape, const HopperBackwardPlan& plan) {
  const Tiling& tiling = problem.tiling;
  const auto pieces = query_pieces(problem, piece_rows(tiling.rows, tiling.columns), kBox);
  const Grid grid{.blocks = pieces.work_tiles(), .threads = kWarpgroup, .dependent = true};
  visit_type_and_size(shape, [&]<class T, class Size>(T, Size) {
    launch(query_gradient_kernel<T, Size::value>, queue, grid, pieces, plan);
  });
}

}  // namespace softfuse::cuda::sm90
