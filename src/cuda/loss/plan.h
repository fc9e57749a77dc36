// Which kernel a loss or a backward pass gets, and in what shape. Plain host code.
#pragma once

#include <optional>
#include <variant>

#include "core/maps.h"
#include "core/softmax/gradient.h"
#include "cuda/softmax/column_plan.h"
#include "cuda/softmax/plan.h"

namespace softfuse::cuda {

inline constexpr int kRowReductionThreads = 256;

// The general kernel, for every option, type and layout.
struct RowReductionPlan {
  bool along = true;  // A warp's lanes follow a row; otherwise they take neighbouring rows.
  int parts = 1;      // Threads that share a row. A power of two, as is...
  int columns = 1;    // ...the number of rows in a block.
  int64_t chunk_length = 0;
};

inline constexpr int kLaneVectors = 4;  // Of each array, in a lane's registers.
inline constexpr int kMaxVectorThreads = 1024;

// The kernels for contiguous rows, whose lanes hold vectors.
struct VectorPlan {
  int lanes = 0;            // That share a segment; a power of two.
  int segment = 0;          // Its entries.
  int64_t segments = 0;     // Per row.
  bool by_address = false;  // Vectors start at the aligned address below the segment.

  int slices = 1;      // Blocks in a row's cluster.
  int turns = 1;       // Segments of a warp there. It reads all but one again, from L2.
  int64_t chunks = 1;  // Blocks of a row too long for that. They read it twice.
  int threads = 0;
  int64_t blocks = 0;
  int64_t chunk_length = 0;
};

// The kernels for short rows in a call without options. Some rows are whole fragments...
inline constexpr int kMostRowThreads = 256;

struct DirectPlan {
  int width = 0;            // Entries of a fragment: a vector's, or half as many.
  int lanes = 0;            // Threads that share a row; a power of two.
  int steps = 0;            // Fragments of each.
  int rows = 0;             // Per block.
  bool is_aligned = false;  // For fragments, in every row.
  int64_t chunk_length = 0;
};

// ...and others do not suit vectors.
inline constexpr int kTiledThreads = 128;

struct ShortRowPlan {
  int lanes = 0;        // That share a row; a power of two.
  int spacing = 0;      // Between the rows of one warp, chosen so that they meet different banks.
  int rows = 0;         // Per block.
  bool staged = false;  // Each array's rows follow one another, and pass through shared memory.
  int room_bytes = 0;   // For one array's.
  int64_t chunk_length = 0;
};

// The two kernels that measure a loss without options. In one, a thread has a whole row...
inline constexpr int kLossThreads = 128;
inline constexpr int kMostLossWarps = 8;

struct ThreadPlan {
  int64_t chunk_length = 0;
};

// ...and in the other, lanes hold segments of a contiguous row as for a gradient.
struct TotalsPlan {
  VectorPlan vectors;  // Without its blocks.
  int warps = 1;       // That take turns at the segments of a chunk.
  int rows = 1;        // Per block; several only if there is one such warp.
  int chunk_segments = 0;
  int64_t chunk_length = 0;
};

// The kernels for a divergence of contiguous rows without masks. A group of lanes takes a chunk,
// segment by segment, and a warp has at most a chunk for each of its lanes.
inline constexpr int kPairWarps = 2;

struct PairPlan {
  VectorPlan vectors;  // Without its blocks.
  int chunk_segments = 0;
  int warp_chunks = 0;
  int64_t chunk_length = 0;
};

using DivergencePlan = std::variant<PairPlan, RowReductionPlan>;
using LossPlan = std::variant<ThreadPlan, TotalsPlan, RowReductionPlan>;
using GradientPlan =
    std::variant<DirectPlan, ShortRowPlan, VectorPlan, ColumnPlan, RowReductionPlan>;

RowReductionPlan plan_row_reduction(const ScoreSource& problem, const Tuning& tuning = {});
DivergencePlan plan_divergence(const DivergenceProblem& problem, const DeviceLimits& device);
LossPlan plan_loss(const LossProblem& problem, const Tuning& tuning = {});
GradientPlan plan_gradient(const GradientProblem& problem, const DeviceLimits& device,
                           const Tuning& tuning = {});

// See backend.h.
bool absorbs_map(const LossProblem& problem);
bool absorbs_map(const DivergenceProblem& problem, const DeviceLimits& device);
bool absorbs_map(const GradientProblem& problem, const DeviceLimits& device);

}  // namespace softfuse::cuda
