// A row that fits the shared memory of a cluster: read once, written once. Each warp sends its
// segments' states straight into every block of the cluster.
#include "cuda/primitives/launch.cuh"
#include "cuda/rows/kernels.h"
#include "cuda/rows/slice.cuh"
#include "cuda/sm90/cluster.cuh"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kLargestPortableCluster = 8;

template <class T, bool kPlain>
__global__ __maxnreg__(kPlain ? 64 : 80) void cluster_rows_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan) {
#if __CUDA_ARCH__ >= 900
  const int64_t first_row = first_block == 0 ? 0 : first_block / plan.slices;
  const Slice<T, kPlain> slice(problem, plan, first_row + __clusterIdx().x,
                               __clusterRelativeBlockRank());
  await_previous_kernel();
  slice.fetch();
  const Inbox inbox(reinterpret_cast<std::uint64_t*>(slice.leaves() + plan.leaves), plan.leaves);
  slice.reduce([&](int segment, State<float> state) {
    if (lane_index() < plan.slices)
      inbox.send(state, slice.leaves() + slice.leaf_of(segment), lane_index());
  });
  inbox.await_full();
  slice.normalise(merge_in_warp(slice.leaves(), plan.leaves));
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
  grid.dependent = true;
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
