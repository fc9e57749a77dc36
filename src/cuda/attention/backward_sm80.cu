// The portable forms of attention's backward pass in five products, and the tables that it reads.
#include "cuda/attention/five_products.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kEntryWarps = 4;

__global__ __launch_bounds__(kEntryWarps* kWarpSize) void row_tiles_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ BackwardPlan plan) {
  const int index = static_cast<int>(blockIdx.x) * kEntryWarps + warp_index();
  if (index >= plan.all_tiles) return;
  const RowTileEntry entry(problem, plan, index);
  const Span keys = keys_in_warp(problem, entry.matrix, tile_span(entry.tile, problem.tiling.rows));
  entry.record(keys.size() > 0 ? int2{static_cast<int>(keys.first), static_cast<int>(keys.last)}
                               : int2{});
}

}  // namespace

void launch_row_tiles(const Queue& queue, const AttentionGradientProblem& problem,
                      const BackwardPlan& plan) {
  clear_tables(queue, plan);
  launch(row_tiles_kernel, queue,
         {.blocks = ceil_div(plan.all_tiles, kEntryWarps), .threads = kEntryWarps * kWarpSize},
         problem, plan);
}

void launch_five_products(const Queue& queue, const AttentionGradientProblem& problem,
                          const MatmulPlan& shape, std::byte* workspace) {
  launch_five_products(queue, problem, shape, workspace,
                       [&](auto kernel_for) { return portable_form_of(shape, kernel_for); });
}

}  // namespace softfuse::cuda
