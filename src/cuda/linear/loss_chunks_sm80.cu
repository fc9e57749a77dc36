// The steps around a fused loss: finding its targets, merging its chunks, and turning the weights
// that it left into a gradient.
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/plain_gradient.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = sm90::kWidestLinear;
constexpr int kVectorsInFlight = 4;  // For each thread.
constexpr int kStretchOfBlock = kThreads * kVectorsInFlight * kFragmentSize;

__global__ void target_columns_kernel(int64_t first_block,
                                      const __grid_constant__ LinearLossProblem problem) {
  const int64_t row = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  await_previous_kernel();
  let_next_kernel_start();
  if (row >= problem.rows.count) return;
  problem.left.target_columns[row] = static_cast<int>(problem.targets.of(problem, row).index);
}

__device__ Totals<float, LossSums> totals_of(const LinearLossProblem& problem,
                                             const LossChunk& chunk, int64_t index) {
  Totals<float, LossSums> totals{.max = chunk.max};
  totals.sums[LossSums::kWeight] = chunk.sum;
  if (problem.entropy.present()) totals.sums[LossSums::kWeightGap] = chunk.gaps;
  if (problem.targets.smoothing > 0) {
    const auto width = static_cast<float>(min(problem.length() - index * kChunk, int64_t{kChunk}));
    totals.sums[LossSums::kSpread] = totals.sums[LossSums::kVisible] = width;
    totals.sums[LossSums::kSpreadGap] = chunk.gaps;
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
  const LossChunk* chunks = problem.left.chunks + row * count;

  float max = -kInfinity<float>;
  for (int64_t i = lane_index(); i < count; i += kWarpSize) max = max_or_nan(max, chunks[i].max);
  LossTotals whole{.max = LaneScope().max(max)};
  for (int64_t i = lane_index(); i < count; i += kWarpSize) {
    auto own = totals_of(problem, chunks[i], i);
    own.raise_to(static_cast<float>(whole.max));
#pragma unroll
    for (int which = 0; which < LossSums::kCount; ++which) whole.sums[which] += own.sums[which];
  }
#pragma unroll
  for (double& sum : whole.sums) sum = LaneScope().sum(sum);
  if (lane_index() == 0) problem.chunks.at(row, 0) = whole;
}

// The target's weight is made again from its score: its gradient is what is left of two terms.
template <class T>
__global__ __launch_bounds__(kThreads) void gradient_kernel(
    int64_t first_block, const __grid_constant__ LinearGradientProblem problem, int64_t per_row) {
  static_assert(kVector<T> == kFragmentSize);
  const LossChunks& left = problem.left;
  int64_t row = first_block + blockIdx.x;
  const auto first =
      static_cast<int>(take_digit(row, per_row) * kStretchOfBlock + threadIdx.x * kFragmentSize);
  const auto length = static_cast<int>(problem.length());
  T* weights =
      in_global_memory(reinterpret_cast<T*>(left.weights.data)) + row * left.weights.row_step;
  await_previous_kernel();

  Packed<T, kFragmentSize> vectors[kVectorsInFlight];
  float maxima[kVectorsInFlight];
#pragma unroll
  for (int i = 0, at = first; i < kVectorsInFlight && at < length;
       ++i, at += kThreads * kFragmentSize) {
    vectors[i] = *reinterpret_cast<const Packed<T, kFragmentSize>*>(weights + at);
    maxima[i] = left.chunks[row * left.per_row + at / kChunk].max;
  }
  const PlainGradient gradient(problem, row);
#pragma unroll
  for (int i = 0, at = first; i < kVectorsInFlight && at < length;
       ++i, at += kThreads * kFragmentSize) {
    float values[kFragmentSize];
    vectors[i].unpack(values);
    const float of_chunk = gradient.weight_of(maxima[i]) / LossChunks::stretch(dtype_of<T>());
#pragma unroll
    for (float& value : values) value = gradient.from_weight(value * of_chunk);
    if (const int slot = gradient.target() - at; slot >= 0 && slot < kFragmentSize) {
      const float exact =
          gradient.from_weight(gradient.weight_of(left.target_scores[row])) + gradient.hit();
#pragma unroll
      for (int each = 0; each < kFragmentSize; ++each)
        values[each] = each == slot ? exact : values[each];
    }
#pragma unroll
    for (int each = 0; each < kFragmentSize; ++each) {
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

void launch_chunk_merge(const Queue& queue, const LinearLossProblem& problem) {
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
