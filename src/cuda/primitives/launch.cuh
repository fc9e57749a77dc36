// Starts kernels, with any number of blocks.
#pragma once

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/status.h"

namespace softfuse::cuda {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  // The kernel follows one of ours and calls await_previous_kernel(), so on Hopper it may start
  // before that one ends.
  bool dependent = false;
};

inline Grid grid_of(const Plan& plan) {
  return {.blocks = plan.blocks, .threads = plan.threads, .shared_bytes = plan.shared_bytes};
}

// Always asks for the device's most, so that calls from several threads cannot undo each other.
template <class Function>
void allow_shared_bytes(Function* kernel, const Queue& queue, int bytes) {
  constexpr int kAllowedByDefault = 48 * kKiB;
  if (bytes <= kAllowedByDefault) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             queue.limits().shared_per_block),
        "raise a kernel's shared memory");
}

inline cudaLaunchConfig_t config_of(const Queue& queue, const Grid& grid,
                                    cudaLaunchAttribute* attribute) {
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream());
  config.attrs = attribute;
  config.numAttrs = attribute->id == cudaLaunchAttributeIgnore ? 0 : 1;
  return config;
}

// The kernel's first argument is the number of blocks that earlier launches took: 0, unless there
// are more than one grid can hold.
template <class... Params, class... Args>
void launch(void (*kernel)(int64_t, Params...), const Queue& queue, const Grid& grid,
            const Args&... args) {
  allow_shared_bytes(kernel, queue, grid.shared_bytes);
  cudaLaunchAttribute attribute{};
  if (grid.cluster > 1) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  } else if (grid.dependent && queue.limits().dependent_launch) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }

  cudaLaunchConfig_t config = config_of(queue, grid, &attribute);
  const int64_t most = round_up(int64_t{1} << 30, grid.cluster);
  for (int64_t first = 0; first < grid.blocks; first += most) {
    config.gridDim = static_cast<unsigned>(std::min(most, grid.blocks - first));
    check(cudaLaunchKernelEx(&config, kernel, first, args...), "launch a kernel");
  }
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the previous kernel has ended and its writes are visible.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Calls `visit(T{}, plain)` with the input's element type and the plan's form as a constant.
template <class Visit>
auto visit_form(const RowProblem& problem, const Plan& plan, const Visit& visit) {
  return visit_narrow_dtype(problem.x.dtype, [&](auto element) {
    return plan.plain ? visit(element, std::true_type{}) : visit(element, std::false_type{});
  });
}

}  // namespace softfuse::cuda
