// GPUs to plan for.
#pragma once

#include <array>

#include "cuda/caps.h"
#include "cuda/softmax/plan.h"

namespace softfuse::cuda {

inline constexpr DeviceLimits kH100{.multiprocessors = 132,
                                    .shared_per_multiprocessor = 228 * kKiB,
                                    .shared_per_block = 227 * kKiB,
                                    .largest_cluster = 16,
                                    .dependent_launch = true,
                                    .cooperative_launch = true,
                                    .clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};
inline constexpr std::array kGpus{kH100, kA100, kRtx3060, kL4, kB200, kRtx5090};

}  // namespace softfuse::cuda
