// GPUs to plan for.
#pragma once

#include "cuda/softmax/plan.h"

namespace softfuse::cuda {

inline constexpr DeviceLimits kH100{.multiprocessors = 132,
                                    .shared_per_multiprocessor = 228 * kKiB,
                                    .shared_per_block = 227 * kKiB,
                                    .largest_cluster = 16,
                                    .dependent_launch = true,
                                    .cooperative_launch = true,
                                    .clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};
inline constexpr DeviceLimits kA100{108, 164 * kKiB, 163 * kKiB, 1, false, true};
inline constexpr DeviceLimits kRtx3060{28, 100 * kKiB, 99 * kKiB, 1, false, true};

}  // namespace softfuse::cuda
