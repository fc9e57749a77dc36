// Merges the parts of rows that were split. Some lanes share a fragment of a row, each with its own
// parts.
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPartsPerLane = 4;

template <class Real>
__global__ void merge_kernel(int64_t first_block, const __grid_constant__ MatmulProblem problem,
                             int lanes) {
  const int64_t item = ((first_block + blockIdx.x) * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  // Threads past the end take the last item again, since every lane has to join the shuffles.
  const int64_t last = problem.merge_items(Fragment::kSize) - 1;
  const int lane = lane_index() & (lanes - 1);
  await_previous_kernel();
  problem.merge_parts<Real, Fragment>(min(item, last), LaneScope(lanes), lane, lanes,
                                      lane == 0 && item <= last);
}

}  // namespace

void launch_merge(const Queue& queue, const MatmulProblem& problem) {
  const int lanes = std::min(power_of_two_above(ceil_div(problem.parts, kPartsPerLane)), kWarpSize);
  const Grid grid{.blocks = ceil_div(problem.merge_items(Fragment::kSize) * lanes, kThreads),
                  .threads = kThreads,
                  .dependent = true};
  launch(problem.wide ? merge_kernel<double> : merge_kernel<float>, queue, grid, problem, lanes);
}

}  // namespace softfuse::cuda
