// The grid of a product whose stages lie in swizzled shared memory.
#pragma once

#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/matmul/plan.h"

namespace softfuse::cuda::sm90 {

inline Grid swizzled_grid(const MatmulPlan& plan, int64_t items) {
  return {.blocks = (plan.persistent ? std::min(items, plan.tiling.slots) : items) * plan.cluster,
          .threads = plan.threads,
          .shared_bytes = plan.shared_bytes,
          .static_shared_bytes = kSwizzleBytes,
          .cluster = plan.cluster};
}

}  // namespace softfuse::cuda::sm90
