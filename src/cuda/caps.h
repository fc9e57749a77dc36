// What a process may impose on its GPUs, so that one of them can run the plans of all. Plain host
// code.
#pragma once

#include "core/cap.h"
#include "cuda/common/limits.h"

namespace softfuse::cuda {

constexpr DeviceLimits portable_limits(int multiprocessors, int shared_kib) {
  return {.multiprocessors = multiprocessors,
          .shared_per_multiprocessor = shared_kib * kKiB,
          .shared_per_block = (shared_kib - 1) * kKiB,
          .largest_cluster = 1,
          .dependent_launch = false,
          .cooperative_launch = true};
}

// One GPU of each architecture that takes the portable path.
inline constexpr DeviceLimits kRtx3060 = portable_limits(28, 100);
inline constexpr DeviceLimits kL4 = portable_limits(58, 100);
inline constexpr DeviceLimits kRtx5090 = portable_limits(170, 100);
inline constexpr DeviceLimits kA100 = portable_limits(108, 164);
inline constexpr DeviceLimits kB200 = portable_limits(148, 228);

// Level 0 is the portable path, and 1 is Hopper's.
Cap& path_cap();
// Names the architecture of one of those GPUs, or none.
Cap& limits_cap();

// What the caps leave of a GPU's own limits.
DeviceLimits capped(const DeviceLimits& own);
bool allows_hopper_path();

}  // namespace softfuse::cuda
