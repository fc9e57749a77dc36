// What all of Hopper's attention kernels share.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <numbers>

#include "cuda/attention/kernels.h"
#include "cuda/matmul/score_tile.cuh"
#include "cuda/sm90/box_tile.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kMostWarpgroups = 3;  // Of consumers.
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
// Up to here, a weight may take a single multiply-add before its exp: the rounding of that one's
// operands moves it by under 2^-14.
inline constexpr float kModerateScore = 256;

__device__ inline float two_to_the(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// Calls `visit(T{}, size)` with the plan's type and head size as constants.
template <class Visit>
void visit_type_and_size(const MatmulPlan& plan, const Visit& visit) {
  const auto of_type = [&](auto element) {
    const int size = plan.tiling.columns;
    if (size == kBox) return visit(element, std::integral_constant<int, kBox>());
    if (size == 2 * kBox) return visit(element, std::integral_constant<int, 2 * kBox>());
    return visit(element, std::integral_constant<int, 4 * kBox>());
  };
  plan.operands == DType::kFloat16 ? of_type(Float16{}) : of_type(BFloat16{});
}

}  // namespace softfuse::cuda::sm90
