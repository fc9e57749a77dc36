// Where a thread stands in its block.
#pragma once

#include "cuda/plan.h"

namespace softfuse::cuda {

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int warp_count() { return static_cast<int>(blockDim.x / kWarpSize); }

// The shuffle proves to the compiler that the whole warp has one value, so that branches on it need
// no reconvergence. Call it where the warp is converged.
__device__ inline int warp_index() {
  return __shfl_sync(~0U, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

// A barrier for the block's first `warps` alone.
__device__ inline void sync_first_warps(int warps) {
  asm volatile("bar.sync 1, %0;" ::"r"(warps * kWarpSize) : "memory");
}

}  // namespace softfuse::cuda
