#include "cuda/attention/plan.h"

#include <algorithm>

namespace softfuse::cuda {
namespace {

using sm90::kBox;

// What all of Hopper's kernels need. A scale of at most 1 cannot overflow, and keeps the order of
// the raw scores.
template <class Problem>
bool suits_hopper(const Attending<Problem>& problem, const DeviceLimits& limits) {
  const Scorer<float>& scorer = problem.narrow_scorer;
  const auto fits = [&](const BatchedView& batched) {
    const MatrixView& matrix = batched.first;
    return matrix.columns > 0 && matrix.columns <= 4 * kBox &&
           matrix.rows < MatmulSource::kPlainLength && has_aligned_rows(batched, problem.batch);
  };
  return limits.largest_cluster > 1 && !problem.wide && size_of(problem.x.dtype) == 2 &&
         scorer.scale > 0 && scorer.scale <= 1 && !scorer.applies_temperature() &&
         !problem.temperature.present() && problem.rows.count > 0 && problem.length() > kBox &&
         problem.batch.rank <= sm90::kMostBatchAxes &&
         problem.batch.count < MatmulSource::kPlainLength && fits(problem.q) && fits(problem.k) &&
         fits(problem.v);
}

// The hardware's tanh has 11 bits, so a larger cap would let a score be off by much.
// Tiles of keys have to start where dropout's blocks of draws do.
bool has_hopper_options(const MatmulSource& problem) {
  constexpr float kLargestCap = 128;
  const Matrix& mask = problem.masking.mask;
  const bool has_usual_type =
      mask.dtype == DType::kBool || mask.dtype == DType::kFloat32 || mask.dtype == problem.x.dtype;
  return problem.narrow_scorer.softcap <= kLargestCap &&
         (!mask.present() || (has_usual_type && problem.is_contiguous(mask))) &&
         !(problem.dropout.active && problem.masking.start % kDrawsPerBlock != 0);
}

// An added mask takes the registers of a softcap's slopes. And beside a sink, only the whole row of
// such a mask shows that its query sees nothing, and so may hold anything.
bool has_hopper_gradient(const AttentionGradientProblem& problem) {
  return has_hopper_options(problem) &&
         !(problem.masking.adds() && (problem.narrow_scorer.caps() || problem.sinks.present()));
}

// A block has `kept_tiles` of kBox rows for each warpgroup, beside its stages.
template <class Problem>
MatmulPlan hopper_plan(const Attending<Problem>& problem, const DeviceLimits& limits,
                       int warpgroups, int kept_tiles) {
  const int64_t widest = std::max({problem.depth(), problem.width(), int64_t{kBox}});
  const int size = power_of_two_above(widest);
  MatmulPlan plan{
      .tiling = {warpgroups * kBox, sm90::attention_keys(size), size, limits.multiprocessors},
      .operands = problem.x.dtype,
      .plain = problem.is_plain(),
      .threads = (warpgroups + 1) * sm90::kWarpgroup,
      .hopper = true};
  plan.stage_bytes = 2 * plan.tiling.keys * size;
  plan.shared_bytes =
      warpgroups * kBox * (2 * kept_tiles * size + kSpareBytes / kWarpRows) + sm90::kSwizzleBytes;
  return plan;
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

void add_stages(MatmulPlan& plan, int stages) {
  plan.stages = stages;
  plan.shared_bytes += stages * plan.stage_bytes;
}

}  // namespace

MatmulPlan plan_attention(const AttentionProblem& problem, const DeviceLimits& limits) {
  if (suits_hopper(problem, limits) && has_hopper_options(problem)) {
    MatmulPlan plan = hopper_plan(problem, limits, forward_warpgroups(problem), 1);
    const int room = limits.shared_per_block - plan.shared_bytes - sm90::kSwizzleBytes;
    add_stages(plan, std::min(room / plan.stage_bytes, sm90::kMostStages));
    plan.persistent = true;
    return plan;
  }
  MatmulPlan plan = portable_plan(problem, problem.is_plain());
  const TileShape shape{size_of(plan.operands), false};
  const int rows = shape.warps() * kWarpRows;
  const int panel = panel_for(problem, shape);
  plan.threads = shape.warps() * kWarpSize;
  plan.shared_bytes = shape.bytes(rows + 2 * shape.depth(), panel);
  plan.tiling = {rows, shape.depth(), panel, resident_blocks(plan, shape, limits)};
  return plan;
}

MatmulPlan plan_attention(const AttentionGradientProblem& problem, const DeviceLimits& limits) {
  // Wide heads leave a thread the registers for one gradient at a time.
  const bool is_wide = std::max(problem.depth(), problem.width()) > 2 * kBox;
  const bool takes_both = problem.side == Side::kKeysAndValues;
  const bool has_own_queries = problem.side == Side::kQueries && problem.fold.summed.count == 1;
  if ((problem.loops_over_rows() ? takes_both != is_wide : has_own_queries) &&
      has_hopper_gradient(problem) && suits_hopper(problem, limits) &&
      has_aligned_rows(problem.upstream, problem.batch)) {
    MatmulPlan plan = hopper_plan(problem, limits, 2, 2);
    plan.plain &= !is_wide;
    plan.stage_bytes = 2 * kBox * plan.tiling.columns;
    add_stages(plan, sm90::streamed_tiles(plan.tiling.columns));
    if (problem.loops_over_rows()) {
      plan.tiling.rows = kBox;
      plan.tiling.keys = 2 * kBox;
      plan.tiling.takes_both = takes_both;
      plan.shared_bytes += plan.stages / 2 * sm90::row_note_bytes(plan.plain);
    } else {
      plan.tiling.keys = sm90::gradient_keys(plan.plain);
    }
    return plan;
  }
  // Square tiles, so that a warp has 16 rows for one product and 16 keys for the next.
  MatmulPlan plan = portable_plan(problem, problem.is_plain() && problem.side != Side::kScores);
  const TileShape shape{size_of(plan.operands), false};
  const int side = shape.depth();
  const int panel = panel_for(problem, shape);
  plan.threads = side / kWarpRows * kWarpSize;
  plan.shared_bytes = shape.bytes(4 * side, panel) + shape.bytes(side, side);
  plan.tiling = {side, side, panel, resident_blocks(plan, shape, limits)};
  return plan;
}

bool claims_work_tiles(const AttentionProblem& problem, const MatmulPlan& plan) {
  return plan.persistent && problem.masking.narrows() && problem.work_tiles() > plan.tiling.slots;
}

}  // namespace softfuse::cuda
