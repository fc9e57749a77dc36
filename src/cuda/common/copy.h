// A kernel for the usual copy.
#pragma once

#include "core/array_maps.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

// False unless both arrays are whole aligned vectors, and nothing is summed.
bool try_launch_copy(const Queue& queue, const CopyMap& map);

}  // namespace softfuse::cuda
