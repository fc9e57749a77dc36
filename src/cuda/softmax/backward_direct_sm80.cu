// The gradient of softmax or log_softmax from its result, for rows of a few whole fragments in a
// call without options. Up to a block's threads hold a row, with little to do before they load it.
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/softmax/by_element.cuh"
#include "cuda/softmax/plain_gradient.cuh"

namespace softfuse::cuda {
namespace {

// Each level adds the upper half of a row's fragments to the lower: first in a thread, then across
// warps, and then across lanes. So a sum has the same bits however many `threads` share it.
template <int kSteps>
__device__ __forceinline__ float sum_by_halves(float (&terms)[kSteps], int threads) {
  float sum = pairwise_sum<kSteps>(terms);
  if (threads > kWarpSize) {
    constexpr int kWarps = kMostRowThreads / kWarpSize;
    __shared__ float sums[kMostRowThreads];
    sums[threadIdx.x] = sum;
    __syncthreads();
    const float* of_lane = sums + (threadIdx.x & -threads) + lane_index();
    float of_warps[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      of_warps[warp] = warp * kWarpSize < threads ? of_lane[warp * kWarpSize] : 0;
    sum = pairwise_sum<kWarps>(of_warps);
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < threads) sum += from_partner(sum, distance);
  }
  return sum;
}

template <class T, class Formula, int kWidth>
__global__ __maxnreg__(56) void direct_gradient_kernel(
    int64_t first_block, const __grid_constant__ GradientProblem problem,
    const __grid_constant__ DirectPlan plan) {
  using Fragment = Packed<T, kWidth>;
  constexpr int kSteps = kLaneVectors * kVector<T> / kWidth;
  const int64_t own =
      (first_block + blockIdx.x) * plan.rows + (threadIdx.x >> (__ffs(plan.lanes) - 1));
  const int64_t row = min(own, problem.rows.count - 1);
  const int first = static_cast<int>(threadIdx.x & (plan.lanes - 1)) * kWidth;
  // Threads past the last row only join in.
  const int ahead = own == row ? static_cast<int>(problem.length()) - first : 0;
  const auto start_of = [&](const Matrix& array) {
    return in_global_memory(array.at<T>(problem.rows, row)) + first;
  };
  const auto for_each_fragment = [&](const auto& visit) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step > 0 && step == plan.steps) break;
      if (const int at = step * plan.lanes * kWidth; at < ahead) visit(step, at);
    }
  };
  const T* results = start_of(problem.x);
  const T* upstream = start_of(problem.upstream);
  T* gradient = start_of(problem.x_gradient);
  await_previous_kernel();
  let_next_kernel_start();

  Fragment held[kSteps][2];
  const auto fetch = [&](const auto& load) {
    for_each_fragment([&](int step, int at) {
      held[step][0] = load(results + at);
      held[step][1] = load(upstream + at);
    });
  };
  if (plan.is_aligned) {
    fetch([](const T* from) { return *reinterpret_cast<const Fragment*>(from); });
  } else {
    fetch([](const T* from) { return fetch_by_element<T, kWidth>(from, ~0U); });
  }
  const auto for_each_entry = [&](int step, const auto& visit) {
    float values[2][kWidth];
    held[step][0].unpack(values[0]);
    held[step][1].unpack(values[1]);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) visit(i, values[0][i], values[1][i]);
  };

  float terms[kSteps] = {};
  for_each_fragment([&](int step, int /*at*/) {
    for_each_entry(step, [&](int /*i*/, float result, float from_above) {
      terms[step] = Formula::add_term(terms[step], result, from_above);
    });
  });
  // Not a negation, which would let the number of empty slots choose the sign of a zero.
  const Formula formula{0 - sum_by_halves(terms, plan.lanes), problem.narrow_scorer.linear_slope()};
  for_each_fragment([&](int step, int at) {
    float values[kWidth];
    for_each_entry(step, [&](int i, float result, float from_above) {
      values[i] = formula.at(first + at + i, result, from_above);
    });
    if (plan.is_aligned) {
      store_packed(gradient + at, Fragment::pack(values));
    } else {
      store_by_element(gradient + at, Fragment::pack(values), ~0U);
    }
  });
}

template <class T, class Formula>
auto kernel_for(const DirectPlan& plan) {
  return plan.width == kVector<T> ? direct_gradient_kernel<T, Formula, kVector<T>>
                                  : direct_gradient_kernel<T, Formula, kVector<T> / 2>;
}

}  // namespace

void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                          const DirectPlan& plan, Pass /*whole*/) {
  const auto kernel = visit_narrow_dtype(problem.x.dtype, [&]<class T>(T /*element*/) {
    return problem.logs() ? kernel_for<T, FromOutput<true>>(plan)
                          : kernel_for<T, FromOutput<false>>(plan);
  });
  const Grid grid{.blocks = ceil_div(problem.rows.count, plan.rows),
                  .threads = plan.rows * plan.lanes,
                  .dependent = true};
  launch(kernel, queue, grid, problem, plan);
}

}  // namespace softfuse::cuda
