// The grid of a product whose stages lie in swizzled shared memory.
#pragma once

#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/matmul/plan.h"

namespace softfuse::cuda::sm90 {

inline Grid swizzled_grid(const MatmulPlan& plan, int64_t work_tiles) {
  return {.blocks = (plan.persistent ? std::min(work_tiles, plan.tiling.slots) : work_tiles) *
                    plan.cluster,
          .threads = plan.threads,
          .shared_bytes = plan.shared_bytes,
          .static_shared_bytes = kSwizzleBytes,
          .cluster = plan.cluster};
}

}  // namespace softfuse::cuda::sm90
