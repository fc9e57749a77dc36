#include "cuda/linear_plan.h"

#include <algorithm>

namespace softfuse::cuda {
namespace {

constexpr int kMostPortableStages = 4;  // As many as await_staged() tells apart.
constexpr int kLargestCluster = 8;      // That every device with clusters has.

bool has_separate_aligned_rows(const Patch& matrix) {
  return has_aligned_rows({matrix}, {}) && matrix.row_step >= matrix.columns &&
         std::max(matrix.rows, matrix.row_step) < MatmulSource::kPlainLength;
}

int spare_bytes_for(const LinearPlan& plan) {
  if (plan.epilogue == Epilogue::kPlain) return plan.x_rows / kWarpRows * kSpareBytes;
  return TileShape{size_of(reduced_dtype(plan.operands)), false}.bytes(plan.x_rows, plan.columns);
}

// Stages are cut to the operands, so that few rows or classes get more of them.
LinearPlan portable_plan(const Logits& logits, LinearPlan plan, const DeviceLimits& limits) {
  const TileShape shape{size_of(plan.operands), true};
  const int rows = shape.warps() * kWarpRows;
  const auto room_for = [&](const Patch& factor, int most) {
    return factor.is_transposed()
               ? shape.bytes(shape.depth(), most)
               : shape.bytes(round_up(at_most(factor.rows, most), kWarpRows), shape.depth());
  };
  plan.columns = shape.panel();
  plan.x_rows = round_up(at_most(logits.height(), rows), kWarpRows);
  plan.x_bytes = room_for(logits.x, rows);
  plan.stage_bytes = plan.x_bytes + room_for(logits.weight, plan.columns);
  const int budget = 2 * shape.bytes(rows + plan.columns, shape.depth());
  plan.stages = std::clamp(budget / plan.stage_bytes, 2, kMostPortableStages);
  plan.spare_bytes = spare_bytes_for(plan);  // The epilogue takes over the stages.
  plan.shared_bytes = std::max(plan.stages * plan.stage_bytes, plan.spare_bytes);
  const int resident =
      std::clamp(limits.shared_per_multiprocessor / (plan.shared_bytes + kKiB), 1, shape.blocks());
  plan.tiling = {rows, shape.depth(), plan.columns, int64_t{limits.multiprocessors} * resident};
  return plan;
}

// As wide as still gives most multiprocessors a tile. A few rows only stream the weight, which
// narrow tiles share out more evenly.
int plain_columns(const Logits& logits, const DeviceLimits& limits) {
  using sm90::kBox;
  const int64_t row_tiles = ceil_div(logits.height(), sm90::kLinearRows);
  const int widest = logits.height() <= kBox ? 2 * kBox : 4 * kBox;
  int columns = std::max(power_of_two_above(at_most(logits.classes(), widest)), kBox);
  while (columns > kBox &&
         2 * row_tiles * ceil_div(logits.classes(), columns) <= limits.multiprocessors) {
    columns /= 2;
  }
  return columns;
}

LinearPlan hopper_plan(const Logits& logits, LinearPlan plan, const DeviceLimits& limits) {
  using namespace sm90;
  plan.hopper = true;
  plan.columns = plan.epilogue == Epilogue::kPlain ? plain_columns(logits, limits) : 2 * kBox;
  plan.x_rows = logits.height() <= kBox ? kBox : kLinearRows;

  // A cluster saves the second pass, unless too many of its blocks would have no classes.
  const bool normalises = plan.epilogue == Epilogue::kPlain || plan.epilogue == Epilogue::kGeneral;
  const int64_t slices = ceil_div(logits.classes(), plan.columns);
  const int largest = std::min(limits.largest_cluster, kLargestCluster);
  const int cluster = power_of_two_above(at_most(slices, 2 * kLargestCluster));
  const int64_t row_tiles = ceil_div(logits.height(), kLinearRows);
  constexpr int kManyRowTiles = 16;  // Among which half a pair is little waste.
  if (normalises && slices > 1 && cluster <= largest && 4 * slices >= 3 * int64_t{cluster}) {
    plan.cluster = cluster;
    plan.splits_classes = true;
  } else if (plan.columns == 4 * kBox && (row_tiles % 2 == 0 || row_tiles > kManyRowTiles)) {
    plan.cluster = 2;
  }
  const int across = plan.splits_classes ? plan.cluster : 1;

  plan.x_bytes = plan.x_rows * kBoxRowBytes;
  plan.stage_bytes = plan.x_bytes + plan.columns * kBoxRowBytes;
  plan.spare_bytes = spare_bytes_for(plan);
  const int other_bytes = plan.spare_bytes + kSwizzleBytes +
                          (plan.splits_classes ? kLinearWarps * across * kInboxBytes : 0);
  plan.stages = std::min((limits.shared_per_block - kSwizzleBytes - other_bytes) / plan.stage_bytes,
                         kMostStages);
  plan.shared_bytes = plan.stages * plan.stage_bytes + other_bytes;
  plan.tiling = {kLinearRows * plan.cluster / across, kBox, plan.columns * across,
                 std::max(limits.multiprocessors / plan.cluster, 1)};
  return plan;
}

LinearPlan plan_for(const Logits& logits, bool wide, Epilogue epilogue,
                    const DeviceLimits& limits) {
  const LinearPlan plan{
      .tiling = {}, .operands = wide ? DType::kFloat64 : logits.x.dtype, .epilogue = epilogue};
  const bool suits_hopper = limits.largest_cluster > 1 && size_of(plan.operands) == 2 &&
                            logits.features() > 0 && has_separate_aligned_rows(logits.x) &&
                            is_aligned_either_way(logits.weight);
  return (suits_hopper ? hopper_plan : portable_plan)(logits, plan, limits);
}

}  // namespace

bool is_aligned_either_way(const Patch& factor) {
  return has_separate_aligned_rows(factor.is_transposed() ? factor.transposed() : factor);
}

bool is_library_product(const ProductProblem& problem) {
  constexpr int64_t kShortestSide = 256;
  const Logits& logits = problem.logits;
  return !problem.wide && size_of(logits.x.dtype) == 2 && problem.out.dtype == logits.x.dtype &&
         !logits.bias.present() && !logits.residual.present() && problem.rows.rank == 1 &&
         std::min({logits.height(), logits.features(), logits.classes()}) >= kShortestSide &&
         is_aligned_either_way(logits.x) && is_aligned_either_way(logits.weight) &&
         has_separate_aligned_rows(as_patch(problem.out, logits));
}

LinearPlan plan_linear(const LinearProblem& problem, const DeviceLimits& limits) {
  const bool is_plain = !problem.wide && !problem.masking.given && !problem.dropout.active &&
                        !problem.temperature.present() && !problem.narrow_scorer.caps() &&
                        !problem.logits.residual.present() && problem.rows.rank == 1;
  return plan_for(problem.logits, problem.wide, is_plain ? Epilogue::kPlain : Epilogue::kGeneral,
                  limits);
}

// A leaf is as many tiles as still fill the device, since fewer entries get into a longer list.
LinearPlan plan_linear(const LinearTopKProblem& problem, const DeviceLimits& limits) {
  // Each tile moves a list's entries. Where most entries are kept, short leaves cost no memory.
  constexpr int64_t kLongestList = 4096;
  constexpr int64_t kEntryBytes = 16;
  const Logits& logits = problem.logits;
  LinearPlan plan = plan_for(logits, problem.wide, Epilogue::kChoice, limits);
  const int64_t tiles = ceil_div(logits.classes(), plan.columns);
  const int64_t steps = std::max<int64_t>(ceil_div(logits.features(), plan.tiling.keys), 1);
  const int64_t leaves =
      plan.tiling.parts_for(ceil_div(logits.height(), plan.tiling.rows), tiles * steps,
                            logits.height() * (problem.k + 2) * kEntryBytes);
  plan.tiling.columns = at_most(ceil_div(tiles, leaves) * plan.columns,
                                2 * problem.k > kLongestList ? kLongestList : kLongestLeaf);
  return plan;
}

LinearPlan plan_linear(const ProductProblem& problem, const DeviceLimits& limits) {
  return plan_for(problem.logits, problem.wide, Epilogue::kProduct, limits);
}

}  // namespace softfuse::cuda
