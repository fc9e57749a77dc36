// Starts kernels, with any number of blocks.
#pragma once

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/common/status.h"

namespace softfuse::cuda {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int static_shared_bytes = 0;  // At least the kernel's own, if it also has `shared_bytes`.
  int cluster = 1;
  // The kernel calls await_previous_kernel() before it uses that one's memory, so on Hopper its
  // launch may overlap that one's end.
  bool dependent = false;
  bool cooperative = false;
};

// Always asks for the device's most, so that calls from several threads cannot undo each other.
template <class Function>
void allow_shared_bytes(Function* kernel, const Queue& queue, int bytes, int static_bytes = 0) {
  constexpr int kAllowedByDefault = 48 * kKiB;
  if (bytes + static_bytes <= kAllowedByDefault) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             queue.limits().shared_per_block - static_bytes),
        "raise a kernel's shared memory");
}

template <class Function>
void allow_large_clusters(Function* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow large clusters");
}

class LaunchConfig {
 public:
  LaunchConfig(const Queue& queue, const Grid& grid) {
    config_.blockDim = grid.threads;
    config_.dynamicSmemBytes = grid.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(queue.stream());
    config_.attrs = attributes_;
    if (grid.cluster > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1,
                                                             1};
      // Measured: blocks that may share a multiprocessor leave fewer gaps than spread ones.
      add(cudaLaunchAttributeClusterSchedulingPolicyPreference).clusterSchedulingPolicyPreference =
          cudaClusterSchedulingPolicyLoadBalancing;
    }
    if (grid.dependent && queue.limits().dependent_launch) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* with_blocks(int64_t blocks) {
    config_.gridDim = static_cast<unsigned>(blocks);
    return &config_;
  }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[3]{};
};

// How many blocks of a grid of clusters run at once.
template <class Function>
int64_t resident_blocks(Function* kernel, const Queue& queue, const Grid& grid) {
  allow_shared_bytes(kernel, queue, grid.shared_bytes, grid.static_shared_bytes);
  LaunchConfig config(queue, grid);
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, config.with_blocks(grid.blocks)),
        "count a device's clusters");
  return int64_t{std::max(clusters, 1)} * grid.cluster;
}

// The kernel's first argument is the number of blocks that earlier launches took: 0, unless there
// are more than one grid can hold.
template <class... Params, class... Args>
void launch(void (*kernel)(int64_t, Params...), const Queue& queue, const Grid& grid,
            const Args&... args) {
  constexpr int kLargestPortableCluster = 8;
  allow_shared_bytes(kernel, queue, grid.shared_bytes, grid.static_shared_bytes);
  if (grid.cluster > kLargestPortableCluster) allow_large_clusters(kernel);
  LaunchConfig config(queue, grid);
  const int64_t most = round_up(int64_t{1} << 30, grid.cluster);
  for (int64_t first = 0; first < grid.blocks; first += most) {
    const int64_t blocks = std::min(most, grid.blocks - first);
    check(cudaLaunchKernelEx(config.with_blocks(blocks), kernel, first, args...),
          "launch a kernel");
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

}  // namespace softfuse::cuda
