#include "cuda/attention/plan.h"

#include <algorithm>
#include <span>

#include "core/arena.h"

namespace softfuse::cuda {
namespace {

using sm90::kBox;

// What all of the 16-bit kernels need. A scale of at most 1 cannot overflow, and keeps the order of
// the raw scores.
template <class Problem>
bool suits_pipelines(const Attending<Problem>& problem) {
  const Scorer<float>& scorer = problem.narrow_scorer;
  const auto fits = [&](const BatchedView& batched) {
    const MatrixView& matrix = batched.first;
    return matrix.columns > 0 && matrix.columns <= 4 * kBox &&
           matrix.rows < MatmulSource::kPlainLength && has_aligned_rows(batched, problem.batch);
  };
  return !problem.wide && size_of(problem.x.dtype) == 2 && scorer.scale > 0 && scorer.scale <= 1 &&
         !scorer.applies_temperature() && !problem.temperature.present() &&
         problem.rows.count > 0 && problem.length() > 0 &&
         problem.batch.count < MatmulSource::kPlainLength && fits(problem.q) && fits(problem.k) &&
         fits(problem.v);
}

// Fewer would leave half of a tile of Hopper's empty, or half of a backward kernel's warps idle.
template <class Problem>
bool has_many_keys(const Attending<Problem>& problem) {
  return problem.length() > (problem.is_invariant ? 0 : kBox);
}

template <class Problem>
bool suits_hopper(const Attending<Problem>& problem, const DeviceLimits& limits) {
  return limits.largest_cluster > 1 && has_many_keys(problem) &&
         problem.batch.rank <= sm90::kMostBatchAxes && suits_pipelines(problem);
}

// Tiles of keys have to start where dropout's blocks of draws do.
bool has_pipelined_options(const MatmulSource& problem) {
  const Matrix& mask = problem.masking.mask;
  const bool has_usual_type =
      mask.dtype == DType::kBool || mask.dtype == DType::kFloat32 || mask.dtype == problem.x.dtype;
  return problem.narrow_scorer.softcap <= kLargestFastCap &&
         (!mask.present() || (has_usual_type && problem.is_contiguous(mask))) &&
         !(problem.dropout.active && problem.masking.start % kDrawsPerBlock != 0);
}

// The backward kernel gets a softcap's slopes from scores to which nothing has been added.
bool has_pipelined_gradient(const AttentionGradientProblem& problem) {
  return has_pipelined_options(problem) &&
         !(problem.masking.adds() && problem.narrow_scorer.caps());
}

// Its plan counts keys and tiles in an int.
bool may_have_five_products(const AttentionGradientProblem& problem) {
  constexpr int64_t kMostTiles = 1 << 28;
  const int64_t longest = std::max(problem.height(), problem.length());
  return problem.side == Side::kAll && problem.rows.count > 0 && problem.length() > 0 &&
         longest < MatmulSource::kPlainLength &&
         ceil_div(longest, kWarpSize) < kMostTiles / problem.batch.count;
}

template <class Problem>
int compiled_size(const Attending<Problem>& problem) {
  return power_of_two_above(std::max({problem.depth(), problem.width(), int64_t{kBox}}));
}

// Short products leave the softmax exposed, and registers for a third warpgroup to hide it.
int forward_warpgroups(const AttentionProblem& problem) {
  const int64_t height = problem.height();
  if (height <= kBox) return 1;
  const bool is_lean = problem.is_plain() && std::max(problem.depth(), problem.width()) <= kBox;
  const bool pads_little = 8 * round_up(height, 3 * kBox) <= 9 * round_up(height, 2 * kBox);
  return is_lean && pads_little ? 3 : 2;
}

template <class Problem>
int panel_for(const Attending<Problem>& problem, TileShape shape) {
  const int small = small_head_panel(shape);
  return std::max(problem.depth(), problem.width()) <= small ? small : shape.panel();
}

// Beside its stages, a block has a tile of q for each warpgroup, and the warps' spare memory.
MatmulPlan hopper_plan(const AttentionProblem& problem, int warpgroups,
                       const DeviceLimits& limits) {
  const int size = compiled_size(problem);
  const int rows = warpgroups * kBox;
  const bool has_all = sm90::needs_all_options(problem);
  MatmulPlan plan{.tiling = {rows, sm90::attention_keys(size), size, limits.multiprocessors},
                  .operands = problem.x.dtype,
                  .plain = problem.is_plain(),
                  .threads = (rows / kBox + (has_all ? 2 : 1)) * sm90::kWarpgroup,
                  .hopper = true,
                  .persistent = true};
  plan.stage_bytes = 2 * plan.tiling.keys * size;
  plan.shared_bytes =
      rows * (2 * size * sm90::query_stages(size) + sm90::spare_bytes(size, has_all) / kWarpRows) +
      (has_all ? sm90::kKeptStages * sm90::kKeptBytes : 0) +
      sm90::assignments(size) * sm90::kAssignmentBytes + sm90::kSwizzleBytes;
  const int room = limits.shared_per_block - plan.shared_bytes - sm90::kSwizzleBytes;
  plan.stages = std::min(room / plan.stage_bytes, sm90::kMostStages);
  plan.shared_bytes += plan.stages * plan.stage_bytes;
  return plan;
}

template <class Problem>
bool suits_strips(const Attending<Problem>& problem) {
  return suits_pipelines(problem) && has_pipelined_options(problem) && !problem.dropout.active &&
         has_near_rows(problem.q) && has_near_rows(problem.k) && has_near_rows(problem.v);
}

bool has_backward_strips(const MatmulSource& problem, int size) {
  return problem.length() > kBox && size <= BackwardShape::kWidest;
}

// Two strips, unless their rows would be padding, or their memory would keep out a second block.
MatmulPlan forward_strips_plan(const AttentionProblem& problem, bool may_have_two,
                               const DeviceLimits& limits) {
  const auto plan_for = [&](int strips) {
    const ForwardShape shape{compiled_size(problem), strips};
    MatmulPlan plan = portable_plan(problem, problem.is_plain());
    plan.in_strips = true;
    plan.threads = ForwardShape::kWarps * kWarpSize;
    plan.shared_bytes = shape.tile_bytes() + ForwardShape::kEndingBytes;
    plan.tiling = {shape.rows(), ForwardShape::kKeys, shape.size,
                   resident_blocks(plan, shape.blocks(), limits)};
    return plan;
  };
  const MatmulPlan two = plan_for(2);
  const bool has_two = may_have_two && two.plain && problem.height() > two.tiling.rows / 2 &&
                       two.tiling.columns <= ForwardShape::kWidestForTwo &&
                       two.tiling.slots > limits.multiprocessors;
  return has_two ? two : plan_for(1);
}

// Whether two blocks can each take a panel of a float32 head.
template <class Problem>
bool has_halves(const Attending<Problem>& problem) {
  return std::min(problem.depth(), problem.width()) > 2 * kBox &&
         std::max(problem.depth(), problem.width()) <= 4 * kBox;
}

// Both passes have to decide alike, since they have to agree on the scores. A few queries would not
// repay splitting the keys, nor a wider head splitting q for each tile.
template <class Problem>
bool suits_pieces(const Attending<Problem>& problem, const DeviceLimits& limits) {
  return limits.largest_cluster > 1 && !problem.wide && problem.x.dtype == DType::kFloat32 &&
         problem.queries > kWarpRows && !problem.is_invariant &&
         (std::max(problem.depth(), problem.width()) <= 2 * kBox || has_halves(problem));
}

// Of a portable mainloop, with so many rows of panels, and of squares.
int shared_bytes(const MatmulPlan& plan, int panel, int rows, int square_rows = 0) {
  const TileShape shape{size_of(plan.operands), false};
  if (!has_pieces(plan)) return shape.bytes(rows, panel) + shape.bytes(square_rows, shape.depth());
  return (rows * panel + square_rows * shape.depth()) * sm90::kPieces * 2 + sm90::kSwizzleBytes;
}

MatmulPlan portable_forward_plan(const AttentionProblem& problem, bool in_pieces,
                                 const DeviceLimits& limits) {
  MatmulPlan plan = portable_plan(problem, problem.is_plain());
  plan.hopper = in_pieces;
  if (in_pieces && has_halves(problem)) plan.cluster = 2;
  const TileShape shape{size_of(plan.operands), false};
  const int rows = shape.warps() * kWarpRows;
  const int panel = panel_for(problem, shape);
  plan.threads = shape.warps() * kWarpSize;
  plan.shared_bytes = shared_bytes(plan, panel, rows + 2 * shape.depth());
  plan.tiling = {rows, shape.depth(), panel, resident_blocks(plan, shape, limits)};
  return plan;
}

// Hopper's kernel reads the keys once for all of a matrix's rows, and starts sooner on dense ones.
// But it gives all sequences the same number of parts, and is slow to copy for itself.
bool prefers_tma(const PagedProblem& problem, const DecodePlan& decoding) {
  constexpr int kLongRun = 16;
  const bool has_whole_units = problem.height() >= problem.group * problem.queries;
  return has_whole_units && !is_float8(problem.k.first.dtype) &&
         problem.key_pool.size % kLongRun == 0 &&
         (problem.height() > kWarpRows || !(problem.has_table() || decoding.is_listed));
}

}  // namespace

bool has_aligned_mask(const ScoreSource& problem) {
  const Matrix& mask = problem.masking.mask;
  return reinterpret_cast<std::uintptr_t>(mask.data) % kVectorBytes == 0 &&
         std::ranges::all_of(std::span(mask.strides.step, problem.rows.rank), [&](int64_t step) {
           return step * size_of(mask.dtype) % kVectorBytes == 0;
         });
}

MatmulPlan plan_attention(const AttentionProblem& problem, const DeviceLimits& limits) {
  if (suits_hopper(problem, limits) && has_pipelined_options(problem)) {
    return hopper_plan(problem, forward_warpgroups(problem), limits);
  }
  // The general backward kernel has an exact tanh, and would disagree with a fast one.
  const bool agrees =
      !problem.narrow_scorer.caps() ||
      (has_backward_strips(problem, compiled_size(problem)) && !problem.masking.adds());
  if (suits_strips(problem) && agrees) {
    return forward_strips_plan(problem, true, limits);
  }
  return portable_forward_plan(problem, suits_pieces(problem, limits), limits);
}

MatmulPlan plan_attention(const PagedProblem& problem, const DeviceLimits& limits) {
  // A packed array's tiles of keys begin with their sequences, and so out of step with a mask's.
  const bool shifts_mask =
      problem.masking.mask.present() && problem.packing.present() && !problem.has_table();
  const bool has_one_scale =  // In a work tile.
      problem.k_scale.array.rows == 0 || problem.height() <= problem.group * problem.queries;
  const auto fits = [&](const BatchedView& first_slot, const PagePool& pool) {
    return (!is_float8(first_slot.first.dtype) || first_slot.first.columns % kVectorBytes == 0) &&
           pool.count < MatmulSource::kPlainLength &&
           has_aligned_rows(first_slot, problem.batch, pool);
  };
  if (suits_hopper(problem, limits) && has_pipelined_options(problem) &&
      !sm90::needs_all_options(problem) && !shifts_mask && has_one_scale &&
      fits(problem.k, problem.key_pool) && fits(problem.v, problem.value_pool)) {
    // Beside three warpgroups, the producer would lack the registers for its copies.
    MatmulPlan plan = hopper_plan(problem, std::min(forward_warpgroups(problem), 2), limits);
    plan.plain &= !problem.k_scale.changes();
    return plan;
  }
  if (suits_strips(problem) && !shifts_mask) return forward_strips_plan(problem, false, limits);
  return portable_forward_plan(problem, false, limits);
}

MatmulPlan plan_attention(const AttentionGradientProblem& problem, const DeviceLimits& limits) {
  const bool may_take_all = may_have_five_products(problem);
  const bool may_be_pipelined = may_take_all && has_pipelined_gradient(problem) &&
                                has_aligned_rows(problem.upstream, problem.batch);
  const int size = compiled_size(problem);
  if (may_be_pipelined && suits_hopper(problem, limits)) {
    return {.tiling = {.rows = sm90::backward_rows(size),
                       .keys = sm90::backward_keys(size),
                       .columns = size,
                       .slots = limits.multiprocessors,
                       .takes_both = true},
            .operands = problem.x.dtype,
            .plain = problem.is_plain(),
            .hopper = true};
  }
  if (may_be_pipelined && suits_strips(problem) && has_near_rows(problem.upstream) &&
      has_backward_strips(problem, size)) {
    return {.tiling = {.rows = BackwardShape{size}.rows(),
                       .keys = BackwardShape::kKeys,
                       .columns = size,
                       .slots = limits.multiprocessors,
                       .takes_both = true},
            .operands = problem.x.dtype,
            .plain = problem.is_plain(),
            .shared_bytes = BackwardShape::kSharedBytes,
            .in_strips = true};
  }
  MatmulPlan plan = portable_plan(problem, problem.is_plain() && problem.side != Side::kScores);
  const TileShape shape{size_of(plan.operands), false};
  plan.hopper = suits_pieces(problem, limits);
  const int keys = shape.depth();
  const int rows = plan.hopper ? kBox : keys;
  const int panel = panel_for(problem, shape);
  plan.threads = rows / kWarpRows * kWarpSize;
  const bool finds_residues = problem.side == Side::kScores && problem.of == GradientOf::kResidue;
  if (plan.hopper && has_halves(problem) && (may_take_all || finds_residues)) plan.cluster = 2;
  const bool takes_all =
      may_take_all && std::max(problem.depth(), problem.width()) <= int64_t{panel} * plan.cluster;
  const int squares = takes_all ? 2 : static_cast<int>(problem.loops_over_rows());
  plan.shared_bytes = shared_bytes(plan, panel, 2 * (rows + keys), squares * rows);
  plan.tiling = {rows, keys, panel, resident_blocks(plan, shape, limits) / plan.cluster, takes_all};
  return plan;
}

bool may_decode(const AttentionProblem& problem, const DeviceLimits& limits) {
  const int64_t rows = problem.group * problem.queries;
  if (!problem.is_plain() || problem.packing.present() || problem.length() <= 2 * kDecodeKeys ||
      std::max(problem.height(), rows) > kWarpRows) {
    return false;
  }
  // Most steps of a model's generation end here, without the host's time for a plan.
  return problem.masking.lengths.present() || problem.height() < rows ||
         !suits_hopper(problem, limits);
}

CachePlan::CachePlan(const PagedProblem& problem, const DeviceLimits& limits, std::byte* workspace)
    : tiles(plan_attention(problem, limits)), decoding(plan_decoding(problem, limits)) {
  if (problem.packing.present()) {
    if (!decoding.takes(problem.queries))
      row_tiles = problem.most_row_tiles(decoding.few_queries + 1);
  } else if (tiles.hopper && !problem.is_invariant && prefers_tma(problem, decoding)) {
    decoding = {};
  }
  Arena arena(workspace);
  if (tiles.hopper && !decodes_all()) claimed = arena.take<std::byte>(sizeof(sm90::ClaimCount));
  if (row_tiles > 0) listed_tiles = arena.take<RowTile>(row_tiles);
  if (decoding.is_listed) decoding.list = arena.take<DecodeTile>(decoding.tiles);
  partial_outs = arena.take<float>(decoding.partial_slots * problem.partial_pitch());
  partial_states = arena.take<State<float>>(decoding.partial_slots);
  bytes = arena.used();
}

bool claims_work_tiles(const AttentionProblem& problem, const MatmulPlan& plan) {
  const bool are_uneven = problem.masking.narrows() || problem.block_mask.present();
  return plan.persistent && are_uneven && problem.work_tiles() > plan.tiling.slots;
}

}  // namespace softfuse::cuda
