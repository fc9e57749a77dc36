// A row that fits the shared memory of a cluster: read once, written once. Each warp sends its
// segments' states straight into every block of the cluster.
#include "cuda/common/launch.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/softmax/grid.cuh"
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/slices.cuh"

namespace softfuse::cuda::sm90 {
namespace {

template <class Form>
__global__ __maxnreg__(Form::kRegisters) void cluster_rows_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ SlicePlan plan) {
  const int64_t first_row = first_block == 0 ? 0 : first_block / plan.slices;
  await_previous_kernel();
  const Form slice(problem, plan, first_row + __clusterIdx().x, __clusterRelativeBlockRank());
  slice.fetch_all();
  const Inbox inbox(reinterpret_cast<std::uint64_t*>(slice.chunks() + plan.chunks));
  inbox.open(plan.chunks * int{sizeof(State<float>)});
  slice.reduce([&](int segment, State<float> state) {
    if (lane_index() < plan.slices)
      inbox.send(state, slice.chunks() + slice.chunk_of(segment), lane_index());
  });
  inbox.await_full();
  slice.normalise(merge_in_warp(slice.chunks(), plan.chunks));
}

}  // namespace

void launch_cluster(const RowLaunch& call) {
  Grid grid = grid_of(call.plan);
  grid.cluster = call.plan.slice.slices;
  grid.dependent = true;
  visit_slice(call.problem, call.plan, [&]<class Form>(std::type_identity<Form>) {
    launch(cluster_rows_kernel<Form>, call.queue, grid, call.problem, call.plan.slice);
  });
}

int largest_cluster() {
  auto* kernel = cluster_rows_kernel<RawSlice<float, true>>;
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
