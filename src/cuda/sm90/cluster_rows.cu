// A row that fits the shared memory of a cluster: read once, written once. Each warp sends its
// segments' states straight into every block of the cluster.
#include <cooperative_groups.h>

#include "cuda/primitives/launch.cuh"
#include "cuda/rows/kernels.h"
#include "cuda/rows/slice.cuh"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kLargestPortableCluster = 8;

template <class T, bool kPlain>
__global__ __maxnreg__(80) void cluster_rows_kernel(int64_t first_block,
                                                    const __grid_constant__ RowProblem problem,
                                                    const __grid_constant__ SlicePlan plan) {
#if __CUDA_ARCH__ >= 900
  using Cluster = cooperative_groups::cluster_group;
  // A block's shared memory exists only once it has started. The loads hide the wait for that.
  __cluster_barrier_arrive_relaxed();
  const auto slice = Slice<T, kPlain>::of_block(problem, plan, first_block + blockIdx.x);
  slice.fetch();
  Cluster::barrier_wait();

  slice.reduce([&](int segment, State<float> state) {
    if (lane_index() >= (problem.reduces() ? 1 : plan.slices)) return;
    *Cluster::map_shared_rank(slice.states() + slice.leaf_of(segment), lane_index()) = state;
  });
  Cluster::sync();
  slice.finish();
#endif
}

template <class Function>
void allow_large_clusters(Function* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow large clusters");
}

}  // namespace

void launch_cluster(const RowLaunch& call) {
  Grid grid = grid_of(call.plan);
  grid.cluster = call.plan.slice.slices;
  visit_form(call.problem, call.plan, [&](auto element, auto plain) {
    auto* kernel = cluster_rows_kernel<decltype(element), decltype(plain)::value>;
    if (grid.cluster > kLargestPortableCluster) allow_large_clusters(kernel);
    launch(kernel, call.queue, grid, call.problem, call.plan.slice);
  });
}

int largest_cluster() {
  auto* kernel = cluster_rows_kernel<float, true>;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  if (attributes.ptxVersion < 90) return 1;

  allow_large_clusters(kernel);
  cudaLaunchConfig_t config{};
  config.gridDim = kWarpSize;
  config.blockDim = kMaxSliceThreads;
  int blocks = 1;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "size a cluster");
  return std::clamp(blocks, 1, kWarpSize);
}

}  // namespace softfuse::cuda::sm90
