// The launcher of Hopper's linear kernel for a draw.
#pragma once

#include "cuda/backend.h"
#include "cuda/linear/plan.h"

namespace softfuse::cuda::sm90 {

void launch_linear(const Queue& queue, const LinearSampleProblem& problem, const LinearPlan& plan);

}  // namespace softfuse::cuda::sm90
