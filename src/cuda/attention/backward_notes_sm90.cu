// What comes before Hopper's backward kernel: a warp takes its notes of a tile of rows, and
// finds where TMA reads it.
#include "cuda/attention/row_notes.cuh"
#include "cuda/attention/tiles_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

__global__ __launch_bounds__(kNoteWarps* kWarpSize) void row_notes_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ HopperBackwardPlan plan) {
  let_next_kernel_start();
  const int index = static_cast<int>(blockIdx.x) * kNoteWarps + warp_index();
  if (index >= plan.all_tiles) return;
  const RowTileEntry entry(problem, plan, index);
  const int matrix = entry.matrix;
  take_notes(problem, plan, entry, index);

  KeyHead& head = plan.heads[entry.head];
  TilePlace& place = plan.places[index];
  // Each of four lanes finds the place of an operand.
  const BatchedView* operands[] = {&problem.q, &problem.upstream, &problem.k, &problem.v};
  BoxPlace* places[] = {&place.q, &place.upstream, &head.k, &head.v};
  const bool leads = index % (plan.members * plan.row_tiles) == 0;
  const int lane = lane_index();
  if (lane >= (leads ? 4 : 2)) return;
  *places[lane] = place_of(*operands[lane], problem.batch, matrix);
  if (lane >= 2) {
    const Fold& fold = lane == 2 ? problem.fold : problem.value_fold;
    head.offsets[lane - 2] = offset_of(fold.kept, fold.out.strides, entry.head);
  }
  if (lane == 0 && problem.masking.mask.present())
    place.mask = mask_of_tile(problem, matrix, entry.tile);
}

}  // namespace

void launch_row_notes(const Queue& queue, const AttentionGradientProblem& problem,
                      const HopperBackwardPlan& plan) {
  const Grid grid{.blocks = ceil_div(plan.all_tiles, kNoteWarps),
                  .threads = kNoteWarps * kWarpSize};
  launch(row_notes_kernel, queue, grid, problem, plan);
}

}  // namespace softfuse::cuda::sm90
