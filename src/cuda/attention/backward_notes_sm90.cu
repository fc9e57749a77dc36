// What comes before Hopper's backward kernel: a warp describes a tile of rows, and tells the blocks
// of keys that it sees.
#include "cuda/attention/backward_visits.cuh"
#include "cuda/attention/tiles_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kWarps = 4;

// Both 16-bit types have all of an exponent's bits set in what is not finite.
__device__ bool is_finite(const BatchedView& batched, const Extent& batch, int matrix, int row) {
  const MatrixView own = batched.at(batch, matrix).rows_from(row, 1);
  const unsigned exponent = own.dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
  bool all = true;
#pragma unroll 8
  for (int i = 0; i < own.columns; ++i) {
    all &= (reinterpret_cast<const std::uint16_t*>(own.data)[i] & exponent) != exponent;
  }
  return all;
}

struct Row {
  float exponent = -kInfinity<float>;
  float offset = 0;
  int2 visible{};
  bool is_unusual = false;
  bool is_unsafe = false;
  bool is_lone = false;

  __device__ Row(const AttentionGradientProblem& problem, int matrix, int row) {
    if (row >= problem.height()) return;
    const int64_t index = matrix * problem.height() + row;
    const RowTerms<float> terms = problem.terms<float>(index);
    const Span keys = problem.visible(index);
    const bool is_nan = isnan(terms.inverse_sum);
    is_lone = terms.inverse_sum == 1;
    // Under a mask, only its state shows that a row sees nothing.
    const bool may_be_blind =
        terms.inverse_sum == 0 || keys.size() == 0 ||
        (is_lone && problem.sinks.present() && terms.max == problem.sink<float>(index));
    is_unsafe =
        is_nan || (may_be_blind && !(is_finite(problem.q, problem.batch, matrix, row) &&
                                     is_finite(problem.upstream, problem.batch, matrix, row)));
    if (terms.inverse_sum == 0 || keys.size() == 0 || (is_unsafe && !is_nan)) {
      is_lone = false;
      return;
    }
    exponent = fmaf(terms.max, -kLog2E, log2f(terms.inverse_sum));
    offset = terms.offset;
    visible = {static_cast<int>(keys.first), static_cast<int>(keys.last)};
    is_unusual = is_nan || !(fabsf(terms.max) < kModerateScore);
  }
};

__global__ __launch_bounds__(kWarps* kWarpSize) void row_notes_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ HopperBackwardPlan plan) {
  let_next_kernel_start();
  const int index = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  if (index >= plan.all_tiles) return;
  const RowTileEntry entry(problem, plan, index);
  const int matrix = entry.matrix;
  const int tile = entry.tile;
  const int rows = problem.tiling.rows;

  auto* notes = reinterpret_cast<float*>(plan.notes + int64_t{plan.tile_index(matrix, tile)} *
                                                          rows * kRowNoteBytes);
  int2 hull{INT_MAX, 0};
  TileNotes own{.last_common = INT_MAX};
#pragma unroll 1
  for (int i = lane_index(); i < rows; i += kWarpSize) {
    const Row row(problem, matrix, tile * rows + i);
    notes[i] = row.exponent;
    notes[rows + i] = row.offset;
    reinterpret_cast<int2*>(notes)[rows + i] = row.visible;
    if (row.visible.y > 0) hull = {min(hull.x, row.visible.x), max(hull.y, row.visible.y)};
    own.first_common = max(own.first_common, row.visible.x);
    own.last_common = min(own.last_common, row.visible.y);
    own.is_unusual |= row.is_unusual;
    own.is_unsafe |= row.is_unsafe;
    own.has_lone |= row.is_lone;
  }
  entry.record({__reduce_min_sync(~0U, hull.x), __reduce_max_sync(~0U, hull.y)});

  const TileNotes all{.first_common = __reduce_max_sync(~0U, own.first_common),
                      .last_common = __reduce_min_sync(~0U, own.last_common),
                      .is_unusual = !all_in_warp(!own.is_unusual),
                      .is_unsafe = !all_in_warp(!own.is_unsafe),
                      .has_lone = !all_in_warp(!own.has_lone)};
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
  if (lane != 0) return;
  plan.tile_notes[index] = all;
  if (const Matrix& array = problem.masking.mask; array.present()) {
    const int64_t first = matrix * problem.height() + tile * rows;
    place.mask = array.data + array.offset(problem.rows, first) * size_of(array.dtype);
  }
}

}  // namespace

void launch_row_notes(const Queue& queue, const AttentionGradientProblem& problem,
                      const HopperBackwardPlan& plan) {
  const Grid grid{.blocks = ceil_div(plan.all_tiles, kWarps), .threads = kWarps * kWarpSize};
  launch(row_notes_kernel, queue, grid, problem, plan);
}

}  // namespace softfuse::cuda::sm90
