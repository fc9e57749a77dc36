// Which kernel a loss or a backward pass gets, and in what shape. Plain host code, like plan.h.
#pragma once

#include <optional>

#include "core/gradient.h"
#include "cuda/plan.h"

namespace softfuse::cuda {

inline constexpr int kSweepThreads = 256;

// The general kernel, for every option, type and layout.
struct SweepPlan {
  bool along = true;  // A warp's lanes follow a row; otherwise they take neighbouring rows.
  int parts = 1;      // Threads that share a row. A power of two, as is...
  int columns = 1;    // ...the number of rows in a block.
  int64_t leaf_length = 0;
};

SweepPlan plan_sweep(const ScoreSource& problem, const Tuning& tuning = {});

inline constexpr int kLaneVectors = 4;  // Of each array, in a lane's registers.
inline constexpr int kMaxVectorThreads = 1024;

// The kernels for contiguous rows, whose lanes hold vectors.
struct VectorPlan {
  int lanes = 0;            // That share a segment; a power of two.
  int segment = 0;          // Its entries.
  int64_t segments = 0;     // Per row.
  bool by_address = false;  // Vectors start at the aligned address below the segment.
  int slices = 1;           // Blocks in a row's cluster.
  int threads = 0;
  int64_t blocks = 0;
};

// Each is nothing if that kernel cannot take the problem.
std::optional<VectorPlan> plan_from_output(const GradientProblem& problem,
                                           const DeviceLimits& device, const Tuning& tuning = {});
std::optional<VectorPlan> plan_from_state(const GradientProblem& problem,
                                          const Tuning& tuning = {});

}  // namespace softfuse::cuda
