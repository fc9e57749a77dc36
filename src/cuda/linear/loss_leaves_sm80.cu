// The steps around a fused loss: finding its targets, merging its leaves, and turning the weights
// that it left into a gradient.
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/run.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/plain_gradient.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLeaf = sm90::kWidestLinear;
constexpr int kVectorsInFlight = 4;  // For each thread.
constexpr int kStretchOfBlock = kThreads * kVectorsInFlight * kRunSize;

__global__ void target_columns_kernel(int64_t first_block,
                                      const __grid_constant__ LinearLossProblem problem) {
  const int64_t row = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  await_previous_kernel();
  let_next_kernel_start();
  if (row >= problem.rows.count) return;
  problem.left.target_columns[row] = static_cast<int>(problem.targets.of(problem, row).index);
}

__device__ Totals<float, LossSums> totals_of(const LinearLossProblem& problem, const LossLeaf& leaf,
                                             int64_t index) {
  Totals<float, LossSums> totals{.max = leaf.max};
  totals.sums[LossSums::kWeight] = leaf.sum;
  if (problem.entropy.present()) totals.sums[LossSums::kWeightGap] = leaf.gaps;
  if (problem.targets.smoothing > 0) {
    const auto width = static_cast<float>(min(problem.length() - index * kLeaf, int64_t{kLeaf}));
    totals.sums[LossSums::kSpread] = totals.sums[LossSums::kVisible] = width;
    totals.sums[LossSums::kSpreadGap] = leaf.gaps;
  }
  return totals;
}

// A warp for each row.
__global__ __launch_bounds__(kThreads) void merge_kernel(
    int64_t first_block, const __grid_constant__ LinearLossProblem problem) {
  const int64_t row = (first_block + blockIdx.x) * (kThreads / kWarpSize) + warp_index();
  await_previous_kernel();
  let_next_kernel_start();
  if (row >= problem.rows.count) return;
  const int64_t count = problem.left.per_row;
  const LossLeaf* leaves = problem.left.leaves + row * count;

  float max = -kInfinity<float>;
  for (int64_t i = lane_index(); i < count; i += kWarpSize) max = max_or_nan(max, leaves[i].max);
  LossTotals whole{.max = LaneScope().max(max)};
  for (int64_t i = lane_index(); i < count; i += kWarpSize) {
    auto own = totals_of(problem, leaves[i], i);
    own.raise_to(static_cast<float>(whole.max));
#pragma unroll
    for (int which = 0; which < LossSums::kCount; ++which) whole.sums[which] += own.sums[which];
  }
#pragma unroll
  for (double& sum : whole.sums) sum = LaneScope().sum(sum);
  if (lane_index() == 0) problem.leaves.at(row, 0) = whole;
}

// The target's weight is made again from its score: its gradient is what is left of two terms.
template <class T>
__global__ __launch_bounds__(kThreads) void gradient_kernel(
    int64_t first_block, const __grid_constant__ LinearGradientProblem problem, int64_t per_row) {
  static_assert(kVector<T> == kRunSize);
  const LossLeaves& left = problem.left;
  int64_t row = first_block + blockIdx.x;
  const auto first =
      static_cast<int>(take_digit(row, per_row) * kStretchOfBlock + threadIdx.x * kRunSize);
  const auto length = static_cast<int>(problem.length());
  T* weights =
      in_global_memory(reinterpret_cast<T*>(left.weights.data)) + row * left.weights.row_step;
  await_previous_kernel();

  Packed<T, kRunSize> vectors[kVectorsInFlight];
  float maxima[kVectorsInFlight];
#pragma unroll
  for (int i = 0, at = first; i < kVectorsInFlight && at < length; ++i, at += kThreads * kRunSize) {
    vectors[i] = *reinterpret_cast<const Packed<T, kRunSize>*>(weights + at);
    maxima[i] = left.leaves[row * left.per_row + at / kLeaf].max;
  }
  const PlainGradient gradient(problem, row);
#pragma unroll
  for (int i = 0, at = first; i < kVectorsInFlight && at < length; ++i, at += kThreads * kRunSize) {
    float values[kRunSize];
    vectors[i].unpack(values);
    const float of_leaf = gradient.weight_of(maxima[i]) / LossLeaves::stretch(dtype_of<T>());
#pragma unroll
    for (float& value : values) value = gradient.from_weight(value * of_leaf);
    if (const int slot = gradient.target() - at; slot >= 0 && slot < kRunSize) {
      const float exact =
          gradient.from_weight(gradient.weight_of(left.target_scores[row])) + gradient.hit();
#pragma unroll
      for (int each = 0; each < kRunSize; ++each)
        values[each] = each == slot ? exact : values[each];
    }
#pragma unroll
    for (int each = 0; each < kRunSize; ++each) {
      if (gradient.is_silent() || at + each >= length) values[each] = 0;
    }
    store_vector(weights + at, values);
  }
}

}  // namespace

void launch_target_columns(const Queue& queue, const LinearLossProblem& problem) {
  launch(target_columns_kernel, queue,
         {.blocks = ceil_div(problem.rows.count, kThreads), .threads = kThreads, .dependent = true},
         problem);
}

void launch_leaf_merge(const Queue& queue, const LinearLossProblem& problem) {
  const int64_t blocks = ceil_div(problem.rows.count, kThreads / kWarpSize);
  launch(merge_kernel, queue, {.blocks = blocks, .threads = kThreads, .dependent = true}, problem);
}

void launch_gradient_of_weights(const Queue& queue, const LinearGradientProblem& problem) {
  const int64_t per_row = ceil_div(problem.length(), kStretchOfBlock);
  const bool is_half = problem.left.weights.dtype == DType::kFloat16;
  launch(is_half ? gradient_kernel<Float16> : gradient_kernel<BFloat16>, queue,
         {.blocks = problem.rows.count * per_row, .threads = kThreads, .dependent = true}, problem,
         per_row);
}

}  // namespace softfuse::cuda
