// What all of Hopper's attention kernels share.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/attention/tile_scorer.cuh"
#include "cuda/sm90/box_tile.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kMostWarpgroups = 3;  // Of consumers.

// Of a block. Beside those of the consumers, one is the producer's and one may be dropout's.
SOFTFUSE_INLINE constexpr int block_threads(CompiledOptions options, int consumer_warpgroups) {
  return (consumer_warpgroups + (options == CompiledOptions::kAll ? 2 : 1)) * kWarpgroup;
}

}  // namespace softfuse::cuda::sm90
