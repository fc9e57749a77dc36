#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/loss/sum.h"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 512;

__global__ __launch_bounds__(kThreads) void long_sum_kernel(int64_t first_block,
                                                            const __grid_constant__ SumMap map) {
  const int64_t part = first_block + blockIdx.x;
  const int64_t first = part * map.terms_per_part;
  const auto count = static_cast<int>(min(map.summed.count - first, map.terms_per_part));
  await_previous_kernel();
  let_next_kernel_start();
  double sum = 0;
  double weight = 0;
#pragma unroll 8
  for (int term = static_cast<int>(threadIdx.x); term < count; term += kThreads) {
    sum += map.terms[first + term];
    if (map.is_mean) weight += map.weights[first + term];
  }
  const ColumnScope<double> block(1);
  sum = block.sum(sum);
  __syncthreads();  // The two sums share their memory.
  weight = map.is_mean ? block.sum(weight) : 1;
  if (threadIdx.x == 0) map.deliver<Fragment>(part, sum, weight);
}

}  // namespace

bool try_launch_long_sum(const Queue& queue, const SumMap& map) {
  if (map.terms_per_part != SumMap::kTermsPerBlock) return false;
  launch(long_sum_kernel, queue, {.blocks = map.parts(), .threads = kThreads, .dependent = true},
         map);
  return true;
}

}  // namespace softfuse::cuda
