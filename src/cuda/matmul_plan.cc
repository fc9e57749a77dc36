#include "cuda/matmul_plan.h"

#include <algorithm>
#include <cstdlib>

namespace softfuse::cuda {
namespace {

constexpr ProductTuning kTuning;
constexpr int kReservedSharedBytes = kKiB;  // By the system, for each block.

int knob(const char* name, int fallback) { const char* v = std::getenv(name); return v && *v ? atoi(v) : fallback; }  // KNOB

MatmulPlan portable_plan(const MatmulSource& problem, bool plain) {
  return {.tiling = {}, .operands = problem.wide ? DType::kFloat64 : problem.x.dtype, .plain = plain};
}

TileShape shape_of(const MatmulPlan& plan) { return {size_of(plan.operands), plan.plain}; }

// At least two, and an even number, for RawTile::stage.
int warps_for(const MatmulSource& problem, TileShape shape) {
  return std::max(2 * at_most(ceil_div(problem.height(), 2 * kWarpRows), shape.warps() / 2), 2);
}

int64_t resident_blocks(const MatmulPlan& plan, const DeviceLimits& limits) {
  const TileShape shape = shape_of(plan);
  const int by_registers = shape.blocks() * shape.warps() * kWarpSize / plan.threads;
  const int by_memory =
      limits.shared_per_multiprocessor / (plan.shared_bytes + kReservedSharedBytes);
  return int64_t{limits.multiprocessors} * std::clamp(by_memory, 1, by_registers);
}

// What the copy engine can describe: rows of unit stride that start at aligned addresses.
bool fits_tensor_map(const Stack& stack, const Extent& batch) {
  constexpr int64_t kLongest = int64_t{1} << 30;
  const auto is_aligned = [](int64_t step) {
    return step >= 0 && step < int64_t{1} << 39 && step * 2 % kVectorBytes == 0;
  };
  const Patch& matrix = stack.first;
  return batch.rank <= sm90::kMostBatchAxes && batch.count < kLongest && matrix.column_step == 1 &&
         std::min(matrix.rows, matrix.columns) > 0 &&
         std::max(matrix.rows, matrix.columns) < kLongest &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % kVectorBytes == 0 &&
         is_aligned(matrix.row_step) && (matrix.row_step > 0 || matrix.rows == 1) &&
         (batch.count == 1 ||
          std::all_of(stack.strides.step, stack.strides.step + batch.rank, is_aligned));
}

MatmulPlan hopper_plan(const MatmulProblem& problem, const DeviceLimits& limits) {
  using sm90::kBox;
  MatmulPlan plan = portable_plan(problem, true);
  const int rows = problem.height() > kBox ? 2 * kBox : kBox;
  const int columns = std::clamp(power_of_two_above(at_most(problem.width(), 4 * kBox)), kBox, 4 * kBox);
  const bool same_keys = !problem.masking.narrows();
  const bool pairs_up = ceil_div(problem.height(), rows) % 2 == 0;
  plan.hopper = true;
  plan.persistent = same_keys && knob("PERSIST", 1);
  plan.cluster = same_keys && pairs_up && columns >= knob("SHARED", kTuning.shared_value_columns) ? 2 : 1;
  plan.threads = (rows / kBox + 1) * sm90::kWarpgroup;
  plan.stage_bytes = (rows + columns) * sm90::kBoxRowBytes;
  const int spare_bytes = rows / kWarpRows * kSpareBytes;
  plan.stages = std::min((limits.shared_per_block - spare_bytes - 2 * sm90::kSwizzleBytes) / plan.stage_bytes,
                         knob("HSTAGES", sm90::kMostStages));
  plan.shared_bytes = plan.stages * plan.stage_bytes + spare_bytes + sm90::kSwizzleBytes;
  plan.tiling = {rows * plan.cluster, kBox, columns, limits.multiprocessors / plan.cluster};
  return plan;
}

}  // namespace

MatmulPlan plan_matmul(const MatmulProblem& problem, const DeviceLimits& limits) {
  MatmulPlan plan = portable_plan(problem, problem.is_plain());
  const TileShape shape = shape_of(plan);
  if (limits.largest_cluster > 1 && plan.plain && shape.element_bytes == 2 &&
      problem.height() * problem.length() >= kTuning.fewest_hopper_scores &&
      fits_tensor_map(problem.a, problem.batch) && fits_tensor_map(problem.v, problem.batch)) {
    return hopper_plan(problem, limits);
  }
  const int warps = warps_for(problem, shape);
  plan.threads = warps * kWarpSize;
  plan.stage_bytes =
      shape.bytes(warps * kWarpRows, shape.depth()) + shape.bytes(shape.depth(), shape.panel());
  const int room = limits.shared_per_multiprocessor / shape.blocks() - kReservedSharedBytes;
  plan.stages = knob("STAGES", room >= 3 * plan.stage_bytes ? 3 : 2);
  plan.shared_bytes = plan.stages * plan.stage_bytes;
  plan.tiling = {warps * kWarpRows, shape.depth(), shape.panel(), resident_blocks(plan, limits)};
  return plan;
}

MatmulPlan plan_matmul(const ScoreGradientProblem& problem, const DeviceLimits& limits) {
  MatmulPlan plan = portable_plan(problem, problem.is_plain() && !problem.sums());
  const TileShape shape = shape_of(plan);
  const int rows = warps_for(problem, shape) * kWarpRows;
  const int depth = shape.depth();
  const int upstream_tiles = problem.width() > depth ? 2 : 1;
  const int sums_bytes = problem.sums() ? rows * depth * size_of(reduced_dtype(plan.operands)) : 0;
  plan.threads = rows / kWarpRows * kWarpSize;
  plan.stages = 2;
  plan.stage_bytes = shape.bytes(rows + depth, depth);
  plan.shared_bytes = 2 * plan.stage_bytes + shape.bytes(upstream_tiles * rows, depth) + sums_bytes;
  const int64_t slots = resident_blocks(plan, limits);
  // A strip of tiles shares its setup and its upstream, while that leaves several waves of blocks.
  const int64_t tiles = problem.batch.count * ceil_div(problem.height(), rows) * ceil_div(problem.length(), depth);
  const int strip = problem.sums() ? 1 : std::max(at_most(tiles / (4 * slots), knob("STRIP", kTuning.strip_tiles)), 1);
  plan.tiling = {rows, strip * depth, depth, slots};
  return plan;
}

MatmulPlan plan_matmul(const ValueGradientProblem& problem, const DeviceLimits& limits) {
  MatmulPlan plan = portable_plan(problem, problem.is_plain());
  const TileShape shape = shape_of(plan);
  const int keys = shape.warps() * kWarpRows;
  plan.threads = shape.warps() * kWarpSize;
  plan.stages = 2;
  const int terms_bytes = problem.wide ? sizeof(RowTerms<double>) : sizeof(RowTerms<float>);
  plan.stage_bytes = shape.bytes(shape.depth(), keys) + shape.bytes(shape.depth(), shape.panel()) + shape.depth() * terms_bytes;
  plan.shared_bytes = shape.bytes(shape.depth(), keys) + plan.stages * plan.stage_bytes;
  plan.tiling = {shape.depth(), keys, shape.panel(), resident_blocks(plan, limits)};
  return plan;
}

}  // namespace softfuse::cuda
