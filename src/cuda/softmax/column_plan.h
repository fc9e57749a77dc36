// The plan for rows that lie side by side in memory, in a call without options. Plain host code.
#pragma once

#include <optional>

#include "cuda/softmax/plan.h"

namespace softfuse::cuda {

inline constexpr int kColumnThreads = 256;

struct ColumnShape {
  int thread_entries = 0;  // Of each of its rows, if there are enough...
  int most_parts = 8;      // ...and the block has whole rows.
  int most_rows = kColumnThreads * kVectorBytes;
};

struct ColumnPlan {
  int parts = 0;      // Threads that share a row. A power of two, as is...
  int lanes = 0;      // ...the number that lie side by side, each with a vector of rows.
  int rows = 0;       // Of a tile.
  int64_t tiles = 0;  // Along the innermost axis of the rows.
  int64_t chunk_length = 0;
  int64_t chunks = 0;
  int64_t blocks = 0;

  // The same tiles, in chunks of so many entries for each thread.
  [[nodiscard]] ColumnPlan cut(int64_t length, int64_t thread_entries) const;
};

// Vectors are aligned in `array`. Chunks size the workspace, so no address counts for them.
std::optional<ColumnPlan> plan_columns(const ScoreSource& problem, const Matrix& array,
                                       const ColumnShape& shape, const DeviceLimits& device);

// For a reduction.
std::optional<ColumnPlan> plan_column_states(const RowProblem& problem, const DeviceLimits& device);

}  // namespace softfuse::cuda
