// Asks the driver how many clusters run at once. A cluster lies within one group of
// multiprocessors, and the groups' sizes differ from chip to chip.
#pragma once

#include "cuda/common/limits.h"

namespace softfuse::cuda::sm90 {

// Of the current device, whose other limits are set.
void count_clusters(DeviceLimits& limits);

}  // namespace softfuse::cuda::sm90
