// The tiles of the kernels that use mma.sync. Plain host code.
#pragma once

#include "cuda/common/limits.h"

namespace softfuse::cuda {

inline constexpr int kWarpRows = 16;  // Of a tensor core's result.

// The shared memory through which a warp writes results that are not whole vectors.
inline constexpr int kSpareColumns = 32;
inline constexpr int kSpareBytes = kWarpRows * (kSpareColumns * 4 + kVectorBytes);

// The tiles of the portable kernels, for operands of so many bytes.
struct TileShape {
  int element_bytes;
  bool lean;  // The kernel needs few registers: a plain backward one.

  // Of one step of a product: a thread has 8 words of each of its two rows.
  [[nodiscard]] SOFTFUSE_INLINE constexpr int depth() const { return element_bytes == 2 ? 64 : 32; }
  [[nodiscard]] SOFTFUSE_INLINE constexpr int panel() const {
    return element_bytes == 8 ? 64 : 128;
  }
  // Two blocks leave a thread 128 registers, and three smaller ones 168.
  [[nodiscard]] SOFTFUSE_INLINE constexpr int warps() const {
    return element_bytes == 2 && lean ? 8 : 4;
  }
  [[nodiscard]] SOFTFUSE_INLINE constexpr int blocks() const {
    return element_bytes == 8 || warps() == 8 ? 2 : 3;
  }
  // In shared memory. One more vector staggers the rows across the banks.
  [[nodiscard]] SOFTFUSE_INLINE constexpr int bytes(int rows, int columns) const {
    return rows * (columns * element_bytes + kVectorBytes);
  }
};

}  // namespace softfuse::cuda
