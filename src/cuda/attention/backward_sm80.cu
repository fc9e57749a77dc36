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

  const Scorer<float>& scorer = problem.narrow_scorer;
  const Span rows = tile_span(entry.tile, problem.tiling.rows);
  int2 common{0, 0};
  if (rows.last <= problem.height() && scorer.scale > 0 && scorer.scale <= 1 &&
      !scorer.applies_temperature()) {
    common.y = INT_MAX;
    for (int64_t row = rows.first + lane_index(); row < rows.last; row += kWarpSize) {
      const Span own = problem.visible(entry.matrix * problem.height() + row);
      common = {max(common.x, static_cast<int>(own.first)),
                min(common.y, static_cast<int>(own.last))};
    }
    common = {__reduce_max_sync(~0U, common.x), __reduce_min_sync(~0U, common.y)};
  }
  if (lane_index() > 0) return;
  plan.tile_rows[index] = {problem.q.at(problem.batch, entry.matrix).data,
                           problem.upstream.at(problem.batch, entry.matrix).data, common.x,
                           common.y};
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
  launch_five_products(portable_form_of(shape, kFiveProductsKernel),
                       portable_form_of(shape, kQueryGradientKernel), queue, problem, shape,
                       workspace);
}

}  // namespace softfuse::cuda
