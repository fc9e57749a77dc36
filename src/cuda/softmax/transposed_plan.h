// The plan for rows that are strided in x and contiguous in the result. Plain host code.
#pragma once

#include <optional>

#include "core/product.h"
#include "cuda/softmax/plan.h"

namespace softfuse::cuda {

// A block holds a slice of some neighbouring rows, as *lines* of 32-bit words: a line is one row of
// floats, or two of 16-bit entries.
struct TransposedPlan {
  static constexpr int kGroup = 4;  // Entries that a lane takes together.

  Extent batch{};  // The axes other than a row's own, and that of its neighbours.
  BatchedView x{};
  BatchedView out{};
  Scorer<float> scorer{};  // It keeps a row's order.
  int lines = 0;
  int lanes = 0;    // For each line.
  int entries = 0;  // Of a slice.
  int pitch = 0;    // Of the lines, in words.
  int lead = 0;     // A block fetches into L2 for the tile that is this many further on, if any.
  int64_t slices = 0;
  int64_t row_tiles = 0;
  bool is_clustered = false;  // Otherwise several slices take two passes.
  bool loads_words = false;
  bool stores_groups = false;
  int shared_bytes = 0;
  std::size_t workspace_bytes = 0;
};

std::optional<TransposedPlan> plan_transposed(const RowProblem& problem, const DeviceLimits& device,
                                              const Tuning& tuning = {});

}  // namespace softfuse::cuda
