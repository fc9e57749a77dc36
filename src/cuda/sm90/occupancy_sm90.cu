#include "cuda/sm90/occupancy.h"

#include "cuda/common/launch.cuh"

namespace softfuse::cuda::sm90 {
namespace {

__global__ void idle_kernel() {}

}  // namespace

void count_clusters(DeviceLimits& limits) {
  allow_large_clusters(idle_kernel);
  check(cudaFuncSetAttribute(idle_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limits.shared_per_block),
        "give a block a whole multiprocessor");
  const unsigned largest = at_most(limits.clusters.size() - 1, limits.largest_cluster);
  for (unsigned size = 1; size <= largest; ++size) {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{
        .gridDim = size,
        .blockDim = kWarpSize,
        .dynamicSmemBytes = static_cast<std::size_t>(limits.shared_per_block),
        .attrs = &cluster,
        .numAttrs = 1};
    check(cudaOccupancyMaxActiveClusters(&limits.clusters[size], idle_kernel, &config),
          "count a device's clusters");
    limits.clusters[size] = std::max(limits.clusters[size], 1);
  }
}

}  // namespace softfuse::cuda::sm90
