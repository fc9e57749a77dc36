// The kernel for the flags of a mask's blocks.
#pragma once

#include "core/attention/block_mask_map.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

void launch_block_mask(const Queue& queue, const BlockMaskMap& map);

}  // namespace softfuse::cuda
