// merge_states and state_logsumexp: a thread for each row.
#include "cuda/backend.h"
#include "cuda/primitives/launch.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void merge_states_kernel(int64_t first_block,
                                    const __grid_constant__ MergeProblem problem) {
  const int64_t row = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  if (row < problem.rows.count) problem.solve(row);
}

}  // namespace

void run(const MergeProblem& problem, const Queue& queue) {
  launch(merge_states_kernel, queue,
         {.blocks = ceil_div(problem.rows.count, kThreads), .threads = kThreads}, problem);
}

}  // namespace softfuse::cuda
