// One entry's gradient in a call without options, for kernels that take entries one at a time.
#pragma once

#include <type_traits>

#include "core/softmax/gradient.h"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {

// Softmax or log_softmax, from its result. The terms of a row add up to minus its weight.
template <bool kLogs>
struct FromOutput {
  static constexpr bool kSums = true;
  static constexpr int kSum = kLogs ? GradientSums::kUpstream : GradientSums::kDot;

  float weight;
  float slope;

  __device__ static float add_term(float sum, float result, float upstream) {
    return kLogs ? sum + upstream : fmaf(result, upstream, sum);
  }
  [[nodiscard]] __device__ float unscaled(float result, float upstream) const {
    return kLogs ? fmaf(exp_below(result, 0.0F), weight, upstream) : result * (upstream + weight);
  }
  [[nodiscard]] __device__ float at(int64_t /*entry*/, float result, float upstream) const {
    return unscaled(result, upstream) * slope;
  }
};

// A loss or a reduction, from x and its row's coefficients.
struct FromState {
  static constexpr bool kSums = false;

  Coefficients<float> with;

  [[nodiscard]] __device__ float at(int64_t entry, float score, float /*upstream*/) const {
    const float weight = exp_below(score, with.max);
    const float usual =
        with.gap == 0
            ? weight * (with.inverse_sum * with.weight)
            : weighted(weight, with.inverse_sum * (with.weight + with.gap * (with.max - score)));
    return with.silent
               ? 0
               : (entry == with.target ? with.at_target(score, usual) : usual) + with.uniform;
  }
};

// Leaves a gap after every kGroup places, so that threads that far apart meet different banks.
template <int kGroup>
__device__ int spaced(int place) {
  if constexpr (kGroup > 1) place += static_cast<unsigned>(place) / kGroup;
  return place;
}

// The block fills `room` with the coefficients of its rows, a thread taking each.
template <int kGroup = 1>
__device__ __forceinline__ const Coefficients<float>* find_coefficients(
    const GradientProblem& problem, int64_t first_row, int rows, std::byte* room) {
  auto* found = reinterpret_cast<Coefficients<float>*>(room);
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x); row < rows; row += blockDim.x) {
    found[spaced<kGroup>(row)] = problem.from_saved<float>(first_row + row);
  }
  __syncthreads();
  return found;
}

constexpr int coefficient_bytes(const GradientProblem& problem, int rows) {
  return problem.from_output ? 0 : rows * int{sizeof(Coefficients<float>)};
}

// `kernel_for(T{}, Formula{})` gives the kernel that is returned.
template <class KernelFor>
auto plain_kernel(const GradientProblem& problem, const KernelFor& kernel_for) {
  return visit_narrow_dtype(problem.x.dtype, [&](auto element) {
    if (!problem.from_output) return kernel_for(element, FromState{});
    return problem.logs() ? kernel_for(element, FromOutput<true>{})
                          : kernel_for(element, FromOutput<false>{});
  });
}

}  // namespace softfuse::cuda
