// The grid of a product whose stages lie in swizzled shared memory.
#pragma once

#include <algorithm>

#include "cuda/matmul_plan.h"
#include "cuda/primitives/launch.cuh"

namespace softfuse::cuda::sm90 {

inline Grid swizzled_grid(const MatmulPlan& plan, int64_t items) {
  return {.blocks = (plan.persistent ? std::min(items, plan.tiling.slots) : items) * plan.cluster,
          .threads = plan.threads,
          .shared_bytes = plan.shared_bytes,
          .static_shared_bytes = kSwizzleBytes,
          .cluster = plan.cluster};
}

}  // namespace softfuse::cuda::sm90
