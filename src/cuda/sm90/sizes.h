// The sizes of TMA's boxes, of a warpgroup and of a pipeline. Plain host code.
#pragma once

#include "cuda/common/limits.h"

namespace softfuse::cuda::sm90 {

inline constexpr int kBox =
    64;  // 16-bit elements in a swizzled row, and rows in a warpgroup's tile.
inline constexpr int kBoxRowBytes = 2 * kBox;
inline constexpr int kFloatBox = kBox / 2;
inline constexpr int kPieces = 3;  // Of a float: see split.cuh.
inline constexpr int kShiftedRowBytes = kBoxRowBytes + kVectorBytes;
inline constexpr int kSwizzleBytes = 8 * kBoxRowBytes;
inline constexpr int kWarpgroup = 4 * kWarpSize;
inline constexpr int kMostStages = 8;
inline constexpr int kMostBatchAxes = 3;

// A matrix's coordinates along the batch axes of a tensor map.
struct BoxPlace {
  int at[kMostBatchAxes];
};

}  // namespace softfuse::cuda::sm90
