// Which kernel a fused product gets, and in what shape. Plain host code.
#pragma once

#include "core/matmul_gradient.h"
#include "cuda/plan.h"

namespace softfuse::cuda {

inline constexpr int kWarpRows = 16;  // Of a tensor core's result.

// The shared memory through which a warp writes results that are not whole vectors.
inline constexpr int kSpareColumns = 32;
inline constexpr int kSpareBytes = kWarpRows * (kSpareColumns * 4 + kVectorBytes);

// The tiles of the portable kernels, for operands of so many bytes.
struct TileShape {
  int element_bytes;
  bool plain;

  // Of one step of a product: a thread has 8 words of each of its two rows.
  [[nodiscard]] SOFTFUSE_INLINE constexpr int depth() const { return element_bytes == 2 ? 64 : 32; }
  [[nodiscard]] SOFTFUSE_INLINE constexpr int panel() const { return element_bytes == 8 ? 64 : 128; }
  // Two blocks leave a thread 128 registers, and three smaller ones 168.
  [[nodiscard]] SOFTFUSE_INLINE constexpr int warps() const {
    return element_bytes == 2 && plain ? 8 : 4;
  }
  [[nodiscard]] SOFTFUSE_INLINE constexpr int blocks() const {
    return element_bytes == 8 || warps() == 8 ? 2 : 3;
  }
  // In shared memory. One more vector staggers the rows across the banks.
  [[nodiscard]] SOFTFUSE_INLINE constexpr int bytes(int rows, int columns) const {
    return rows * (columns * element_bytes + kVectorBytes);
  }
};

namespace sm90 {

inline constexpr int kBox = 64;  // Elements in a swizzled row, and rows in a warpgroup's tile.
inline constexpr int kBoxRowBytes = 2 * kBox;
inline constexpr int kSwizzleBytes = 8 * kBoxRowBytes;
inline constexpr int kWarpgroup = 4 * kWarpSize;
inline constexpr int kMostStages = 8;
inline constexpr int kMostBatchAxes = 3;

}  // namespace sm90

// Chosen by measuring, on an H100.
struct ProductTuning {
  int strip_tiles = 16;            // At most, in a block of the scores' gradient.
  int shared_value_columns = 128;  // From this width, pairs of Hopper's blocks share their v.
  int fewest_hopper_scores = 128 * 128;  // Smaller matrices need many blocks to a multiprocessor.
};

struct MatmulPlan {
  Tiling tiling;
  DType operands;  // As the tensor cores take them.
  bool plain;
  bool hopper = false;
  int threads = 0;
  int stages = 1;  // Tiles in shared memory at once.
  int stage_bytes = 0;
  int shared_bytes = 0;
  int cluster = 1;          // Blocks that share their tiles of v.
  bool persistent = false;  // A block takes item after item, and loads ahead across them.
};

MatmulPlan plan_matmul(const MatmulProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_matmul(const ScoreGradientProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_matmul(const ValueGradientProblem& problem, const DeviceLimits& limits);

}  // namespace softfuse::cuda
