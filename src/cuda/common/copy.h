// A kernel for the usual copy.
#pragma once

#include "core/array_tasks.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

// False unless both arrays are whole aligned vectors, and nothing is summed.
bool try_launch_copy(const Queue& queue, const CopyTask& task);

}  // namespace softfuse::cuda
