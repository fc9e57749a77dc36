#include "cuda/softmax/column_plan.h"

#include <algorithm>

namespace softfuse::cuda {

ColumnPlan ColumnPlan::cut(int64_t length, int64_t thread_entries) const {
  ColumnPlan plan = *this;
  plan.chunk_length = parts * thread_entries;
  plan.chunks = ceil_div(length, plan.chunk_length);
  plan.blocks = blocks / chunks * plan.chunks;
  return plan;
}

std::optional<ColumnPlan> plan_columns(const ScoreSource& problem, const Matrix& array,
                                       const ColumnShape& shape, const DeviceLimits& device) {
  constexpr int kLongRowParts = 8;
  constexpr int kMostParts = 32;
  constexpr int kFewestEntries = 8;  // Of a thread in a chunk, which it adds up in turn.
  constexpr int kMostEntries = 128;
  constexpr int kLongestWholeRow = 1024;
  constexpr int kBlocksPerMultiprocessor = 8;
  const Extent& rows = problem.rows;
  const int64_t length = problem.length();
  if (array.strides.step[0] != 1 || rows.size[0] < kWarpSize || rows.count == 0 || length == 0)
    return std::nullopt;

  const int vector = kVectorBytes / size_of(array.dtype);
  const auto is_whole = [&](int64_t count) { return count % vector == 0; };
  const bool is_long = length > kLongestWholeRow;
  const int wanted =
      at_most(ceil_div(length, shape.thread_entries), is_long ? kLongRowParts : shape.most_parts);
  // Entries that lie a vector's length apart have the same phase, and a thread's must.
  const int for_phase = is_whole(array.entries.step[0]) ? 1 : at_most(length, vector);
  const int most_lanes =
      power_of_two_above(at_most(ceil_div(rows.size[0], vector) + 1, shape.most_rows / vector));
  ColumnPlan plan{.chunk_length = length, .chunks = 1};
  plan.parts = power_of_two_above(
      std::max({wanted, for_phase, std::min(kColumnThreads / most_lanes, kMostParts)}));
  plan.lanes = kColumnThreads / plan.parts;

  const bool is_aligned =
      reinterpret_cast<std::uintptr_t>(array.data) % kVectorBytes == 0 &&
      is_whole(array.entries.step[0]) &&
      std::all_of(array.strides.step + 1, array.strides.step + rows.rank, is_whole);
  // Otherwise the first vector starts before the tile.
  plan.rows = (plan.lanes - (is_aligned ? 0 : 1)) * vector;
  plan.tiles = ceil_div(rows.size[0], plan.rows);
  const int64_t lines = rows.count / rows.size[0];
  plan.blocks = lines * plan.tiles;
  if (!is_long) return plan;

  const int64_t tiles = lines * ceil_div(rows.size[0], plan.lanes * vector);
  const int64_t chunks =
      std::max(ceil_div(int64_t{kBlocksPerMultiprocessor} * device.multiprocessors, tiles),
               ceil_div(length, plan.parts * kMostEntries));
  return plan.cut(length, round_up(ceil_div(length, chunks * plan.parts), kFewestEntries));
}

std::optional<ColumnPlan> plan_column_states(const RowProblem& problem,
                                             const DeviceLimits& device) {
  if (!problem.reduces() || !problem.is_plain() || problem.wide || problem.has_unit_stride())
    return std::nullopt;
  // Enough entries to pay for the merge of their states.
  return plan_columns(problem, problem.x, {.thread_entries = 32}, device);
}

}  // namespace softfuse::cuda
