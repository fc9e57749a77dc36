// A level of one long sum, such as a batch's loss.
#pragma once

#include "core/sums.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

// False unless the parts are meant for a block each.
bool try_launch_long_sum(const Queue& queue, const SumMap& map);

}  // namespace softfuse::cuda
