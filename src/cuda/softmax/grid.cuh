// The grid that a row kernel's plan asks for.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/softmax/plan.h"

namespace softfuse::cuda {

inline Grid grid_of(const Plan& plan) {
  return {.blocks = plan.blocks, .threads = plan.threads, .shared_bytes = plan.shared_bytes};
}

}  // namespace softfuse::cuda
