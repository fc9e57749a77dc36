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
constexpr int kChunk = LossChunk::kLength;
constexpr int kVectorsInFlight = 4;  // For each thread.
constexpr int kStretchOfBlock = kThreads * kVectorsInFlight * kFragmentSize;

__global__ void target_columns_kernel(int64_t first_block,
                                      const __grid_constant__ LinearLossProblem problem) {
  const int64_t place = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  await_previous_kernel();
  let_next_kernel_start();
  if (place >= problem.rows.count) return;
  const int64_t row = problem.targets.order.row_at(place);
  problem.left.target_columns[place] = static_cast<int>(problem.targets.of(problem, row).index);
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
  if (row >= problem.logits.live.among(problem.rows.count)) return;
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

// What the products can apply in place of a correction, or else 1. They multiply x by it, and the
// weights stay up to e^32 times too large, so neither it nor x may be far from 1. The whole block
// calls it.
template <class T>
__device__ float factor_of(const LinearGradientProblem& problem, const PlainGradient& gradient,
                           int64_t place) {
  const auto is_within = [](float value, float most) {
    return fabsf(value) < most && fabsf(value) > 1 / most;
  };
  const Coefficients<float>& row = problem.kept<float>(place);
  if (!problem.left.has_shared_offset(row.max) || row.silent ||
      !is_within(gradient.from_weight(1) / row.inverse_sum, 0x1p10F)) {
    return 1;
  }
  const MatrixView& x = problem.logits.x;
  const T* features = in_global_memory(reinterpret_cast<const T*>(x.data)) + place * x.row_step;
  float largest = 0;
  for (int at = static_cast<int>(threadIdx.x) * kFragmentSize; at < x.columns;
       at += kThreads * kFragmentSize) {
    float values[kFragmentSize];
    load_aligned<kFragmentSize>(features + at, values);
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      if (at + i < x.columns) largest = max_or_nan(largest, fabsf(values[i]));
    }
  }
  if (!is_within(ColumnScope<float>(1).max(largest), 0x1p40F)) return 1;
  return gradient.from_weight(gradient.weight_of(LossChunks::kSharedOffset));
}

// An empty chunk's weights are zeros under any offset.
__device__ bool has_own_offset(const LossChunks& left, float max) {
  return !left.has_shared_offset(max) && max != -kInfinity<float>;
}

// Of one row's chunks, for the whole block.
__device__ bool all_share_offset(const LossChunks& left, const LossChunk* chunks) {
  int has_others = 0;
  for (int i = static_cast<int>(threadIdx.x); i < left.per_row; i += kThreads) {
    has_others |= static_cast<int>(!left.has_shared_offset(chunks[i].max));
  }
  return __syncthreads_or(has_others) == 0;
}

// Turns weights into the gradient over the row's factor. The target's was left out, or is what is
// left of two terms, so it is made from its score. A row's blocks take turns at its stretches.
template <class T>
__global__ __launch_bounds__(kThreads) void gradient_kernel(
    int64_t first_block, const __grid_constant__ LinearGradientProblem problem, int per_row) {
  static_assert(kVector<T> == kFragmentSize);
  const LossChunks& left = problem.left;
  int64_t place = first_block + blockIdx.x;
  const auto own =
      static_cast<int>(take_digit(place, per_row) * kStretchOfBlock + threadIdx.x * kFragmentSize);
  const auto length = static_cast<int>(problem.length());
  T* weights =
      in_global_memory(reinterpret_cast<T*>(left.weights.data)) + place * left.weights.row_step;
  await_previous_kernel();
  if (place >= problem.logits.live.among(problem.rows.count)) return;

  const PlainGradient gradient(problem, place);
  const float factor = factor_of<T>(problem, gradient, place);
  if (factor != 1 && threadIdx.x == 0) {
    problem.targets.saved.count_or_factor.write(problem.rows, problem.targets.order.row_at(place),
                                                factor);
  }
  const int target = gradient.target();
  const auto correct = [&](int at, const Packed<T, kFragmentSize>& vector, float max) {
    float values[kFragmentSize];
    vector.unpack(values);
    const float of_chunk =
        gradient.weight_of(left.offset(max)) / LossChunks::stretch(dtype_of<T>());
    const bool is_done = factor != 1 && left.has_shared_offset(max);
    const float inverse = reciprocal(factor);
    const float exact =
        target >= at && target < at + kFragmentSize
            ? weighted(left.target_slopes[place], gradient.at_target(left.target_scores[place])) *
                  inverse
            : 0;
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      const bool is_hidden = __float_as_uint(values[i]) == __float_as_uint(-0.0F);
      if (!is_done) values[i] = gradient.from_weight(values[i] * of_chunk) * inverse;
      if (is_hidden || gradient.is_silent() || at + i >= length) values[i] = 0;
      if (at + i == target && !gradient.is_silent()) values[i] = exact;
    }
    store_vector(weights + at, values);
  };

  using Vector = Packed<T, kFragmentSize>;
  const LossChunk* chunks = left.chunks + place * left.per_row;
  if (factor != 1 && all_share_offset(left, chunks)) {
    if (const int at = target & -kFragmentSize; target >= 0 && threadIdx.x == 0) {
      correct(at, *reinterpret_cast<const Vector*>(weights + at), chunks[at / kChunk].max);
    }
    return;
  }

  constexpr int kPitch = kThreads * kFragmentSize;
#pragma unroll 1
  for (int first = own; first < length; first += per_row * kStretchOfBlock) {
    Vector vectors[kVectorsInFlight];
    float maxima[kVectorsInFlight];
    bool are_due[kVectorsInFlight];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      maxima[i] = chunks[min(first + i * kPitch, length - 1) / kChunk].max;
    }
#pragma unroll
    for (int i = 0, at = first; i < kVectorsInFlight; ++i, at += kPitch) {
      are_due[i] = at < length && (factor == 1 || (target & -kFragmentSize) == at ||
                                   has_own_offset(left, maxima[i]));
      if (are_due[i]) vectors[i] = *reinterpret_cast<const Vector*>(weights + at);
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      if (are_due[i]) correct(first + i * kPitch, vectors[i], maxima[i]);
    }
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
  const int per_row = problem.left.shares_offset
                          ? 1
                          : ceil_div(static_cast<int>(problem.length()), kStretchOfBlock);
  const bool is_half = problem.left.weights.dtype == DType::kFloat16;
  launch(is_half ? gradient_kernel<Float16> : gradient_kernel<BFloat16>, queue,
         {.blocks = problem.rows.count * per_row, .threads = kThreads, .dependent = true}, problem,
         per_row);
}

}  // namespace softfuse::cuda
