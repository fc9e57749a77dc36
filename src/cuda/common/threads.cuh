// Where a thread stands in its block.
#pragma once

#include "cuda/common/limits.h"

namespace softfuse::cuda {

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int warp_count() { return static_cast<int>(blockDim.x / kWarpSize); }

// The shuffle proves to the compiler that the whole warp has one value, so that branches on it need
// no reconvergence. Call it where the warp is converged.
__device__ inline int warp_index() {
  return __shfl_sync(~0U, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

// This thread's row in the first pass over a tile, where some `lanes` share each. The rows of one
// warp lie `spacing` apart.
__device__ inline int first_row_of_thread(int lanes, int spacing, int warp) {
  const int lane_bits = __ffs(lanes) - 1;
  const int among_spaced = warp & (spacing - 1);
  return ((warp - among_spaced) * kWarpSize >> lane_bits) + (lane_index() >> lane_bits) * spacing +
         among_spaced;
}

// A barrier for the block's first `warps` alone.
__device__ inline void sync_first_warps(int warps) {
  asm volatile("bar.sync 1, %0;" ::"r"(warps * kWarpSize) : "memory");
}

}  // namespace softfuse::cuda
