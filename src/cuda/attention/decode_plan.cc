#include "cuda/attention/decode_plan.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "cuda/matmul/plan.h"

namespace softfuse::cuda {
namespace {

bool suits_decoding(const PagedProblem& problem) {
  const auto fits = [&](const BatchedView& batched, const PagePool& pool) {
    const int64_t bytes = batched.first.columns * size_of(batched.first.dtype);
    return bytes > 0 && bytes <= kLongestRowBytes && bytes % kVectorBytes == 0 &&
           has_aligned_rows(batched, problem.batch, pool);
  };
  constexpr int64_t kMostRows = 1 << 24;  // Its kernels count their work in 32 bits.
  return !problem.wide && problem.has_one_axis_of_sequences && size_of(problem.x.dtype) == 2 &&
         !problem.dropout.active && problem.length() > 0 && problem.rows.count < kMostRows &&
         problem.width() <= kDecodeWarps * kMostColumns &&
         has_aligned_rows(problem.q, problem.batch) && fits(problem.k, problem.key_pool) &&
         fits(problem.v, problem.value_pool);
}

int few_queries(const PagedProblem& problem) {
  constexpr int kMostRows = 4 * kWarpRows;  // Of a unit. Each 16 of them read the keys again.
  // Outside pages, an invariant call's queries may have been padded to the longest sequence's.
  if (problem.is_invariant && !problem.has_table())
    return problem.masking.banded && !problem.masking.lower_right ? 0 : 1;
  return std::max(static_cast<int>(kMostRows / problem.group), 1);
}

// Not k itself, since a query for the workspace's size may give both no address.
bool is_v_a_slice_of_k(const PagedProblem& problem) {
  return problem.v.first.data == problem.k.first.data && problem.width() < problem.depth() &&
         problem.value_pool.page_step == problem.key_pool.page_step &&
         problem.value_pool.slot_step == problem.key_pool.slot_step &&
         std::ranges::equal(problem.v.strides.step, problem.k.strides.step);
}

// `offset_of_row` takes a row's index. A step of the heads is one of so many `heads`.
template <class OffsetOfRow>
RowSteps steps_of(const PagedProblem& problem, int64_t heads, const OffsetOfRow& offset_of_row) {
  const auto step = [&](int64_t rows) {
    return rows < problem.rows.count ? offset_of_row(rows) : 0;
  };
  return {step(problem.heads() * problem.queries), step(heads * problem.queries), step(1)};
}

void find_steps(const PagedProblem& problem, DecodePlan& plan) {
  const auto of_rows = [&](const Operand& array) {
    if (!array.present()) return RowSteps{};
    return steps_of(problem, 1, [&](int64_t row) { return array.offset(problem.rows, row); });
  };
  const auto of_matrices = [&](const BatchedView& batched, bool has_rows) {
    return steps_of(problem, has_rows ? 1 : problem.group, [&](int64_t row) {
      const int64_t within = take_digit(row, problem.height());
      return offset_of(problem.batch, batched.strides, row) +
             (has_rows ? within * batched.first.row_step : 0);
    });
  };
  plan.index = steps_of(problem, 1, std::identity());
  plan.q = of_matrices(problem.q, true);
  plan.out = of_matrices(problem.out, true);
  plan.lengths = of_rows(problem.masking.lengths);
  plan.mask = of_rows(problem.masking.mask);
  plan.keys = of_matrices(problem.k, false);
  plan.values = of_matrices(problem.v, false);
  plan.table_step = problem.table_step + of_matrices(problem.table, false).sequence;
  // Exact for keys under 2^30.
  plan.page_shift = 30 + static_cast<int>(std::bit_width(problem.key_pool.size - 1));
  plan.page_inverse = ceil_div(std::uint64_t{1} << plan.page_shift, problem.key_pool.size);
}

StagedRows staged_rows(const MatrixView& matrix, const PagePool& pool, int offset) {
  const int size = size_of(matrix.dtype);
  const int bytes = static_cast<int>(matrix.columns) * size;
  return {offset, bytes, round_up(bytes, kStepBytes), pool.page_step * size, pool.slot_step * size};
}

void size_tiles(const PagedProblem& problem, DecodePlan& plan) {
  plan.k = plan.v = staged_rows(problem.k.first, problem.key_pool, 0);
  plan.stage_bytes = kDecodeKeys * plan.k.pitch();
  if (!is_v_a_slice_of_k(problem)) {
    plan.v = staged_rows(problem.v.first, problem.value_pool, plan.stage_bytes);
    plan.stage_bytes += kDecodeKeys * plan.v.pitch();
  }
  plan.query_pitch = 2 / size_of(problem.k.first.dtype) * plan.k.padded + kVectorBytes;
  plan.warp_columns =
      round_up(ceil_div(static_cast<int>(problem.width()), kDecodeWarps), kFewColumns);
  plan.stages = 1;
  plan.shared_bytes = kExchangeBytes + kWarpRows * plan.query_pitch + plan.stage_bytes;
}

int64_t slots_with(int shared_bytes, const DecodePlan& plan, const DeviceLimits& limits) {
  if (shared_bytes > limits.shared_per_block) return 0;
  const int blocks = limits.blocks_that_fit(shared_bytes);
  return int64_t{limits.multiprocessors} * std::min(blocks, decode_blocks(plan.warp_columns));
}

// Bounds on what any lengths need.
void size_grid(const PagedProblem& problem, DecodePlan& plan) {
  const bool is_packed = problem.packing.present();
  const int64_t sequences =
      is_packed ? std::min(problem.sequences() + 2, problem.queries) : problem.sequences();
  const int64_t queries = std::min<int64_t>(problem.queries, plan.few_queries);
  const int64_t row_tiles = sequences * plan.row_tiles(queries);
  const auto key_tiles = static_cast<int>(ceil_div(problem.length(), kDecodeKeys));
  const int even_parts =
      plan.parts(queries, key_tiles, plan.even_split(row_tiles * plan.key_heads, key_tiles));
  // Making a list takes as long as reading a few tiles.
  const bool may_be_uneven = problem.masking.lengths.present() && sequences > 1 &&
                             key_tiles > 2 * DecodePlan::kShortestPart * even_parts;
  plan.is_listed = is_packed || (plan.is_invariant ? even_parts > 1 : may_be_uneven);
  // A device that finds the lengths even may make one more part.
  const int uneven_parts = plan.parts(is_packed ? 1 : queries, key_tiles, plan.uneven_split(0));
  plan.most_parts = plan.is_listed ? uneven_parts + (plan.is_invariant ? 0 : 1) : even_parts;

  plan.tiles = row_tiles * plan.most_parts;
  plan.blocks = plan.tiles * plan.key_heads;
  plan.partial_slots =
      plan.most_parts == 1
          ? 0
          : sequences * problem.heads() * (plan.is_invariant ? 1 : queries) * plan.most_parts;
  if (!plan.is_listed) return;
  const int64_t split_blocks = plan.most_split_blocks();
  plan.blocks = std::min(plan.blocks, sequences * plan.key_heads + split_blocks);
  if (plan.is_invariant) return;
  plan.tiles = std::min(plan.tiles, row_tiles + ceil_div(split_blocks, plan.key_heads));
  plan.partial_slots =
      std::min(plan.partial_slots, split_blocks * at_most(queries * plan.group, kWarpRows));
}

}  // namespace

bool has_aligned_rows(const BatchedView& first_slot, const Extent& batch, const PagePool& pool) {
  const auto are_aligned = [&](int64_t rows, int64_t step) {
    BatchedView along = first_slot;
    along.first.rows = rows;
    along.first.row_step = step;
    return has_aligned_rows(along, batch);
  };
  const int64_t slots = pool.size == PagePool::kMostKeys ? first_slot.first.rows : pool.size;
  return are_aligned(pool.count, pool.page_step) && are_aligned(slots, pool.slot_step);
}

DecodePlan plan_decoding(const PagedProblem& problem, const DeviceLimits& limits) {
  if (!suits_decoding(problem) || few_queries(problem) == 0) return {};
  DecodePlan plan;
  plan.group = static_cast<int>(problem.group);
  plan.key_heads = static_cast<int>(problem.key_heads);
  plan.is_invariant = problem.is_invariant;
  plan.few_queries = few_queries(problem);
  size_tiles(problem, plan);
  plan.slots = static_cast<int>(slots_with(plan.shared_bytes, plan, limits));
  if (plan.slots == 0 || !(problem.packing.present() || plan.takes(problem.queries))) return {};
  size_grid(problem, plan);
  // Blocks hide each other's waits better than a second stage does, so that may displace none.
  if (slots_with(plan.shared_bytes + plan.stage_bytes, plan, limits) >=
      std::min<int64_t>(plan.blocks, plan.slots)) {
    plan.stages = 2;
    plan.shared_bytes += plan.stage_bytes;
  }
  find_steps(problem, plan);
  return plan;
}

}  // namespace softfuse::cuda
