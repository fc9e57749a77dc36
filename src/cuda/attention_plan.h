// Which kernel attention gets, and in what shape. Plain host code.
#pragma once

#include "core/attention.h"
#include "cuda/matmul_plan.h"

namespace softfuse::cuda {
namespace sm90 {

// In a tile that streams past a warpgroup's rows. A wide result leaves fewer registers for scores.
SOFTFUSE_INLINE constexpr int attention_keys(int size) { return size > 2 * kBox ? kBox : 2 * kBox; }

inline constexpr int kGradientStages = 4;  // One for each warp of the filling warpgroup.
inline constexpr int kRowNoteBytes = 2 * kKiB + kVectorBytes;  // Beside a stage's tiles of rows.

using ClaimCount = unsigned long long;  // As atomicAdd takes it.

}  // namespace sm90

// On Hopper, `tiling.columns` is the head size that the kernel is compiled for.
MatmulPlan plan_attention(const AttentionProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_attention(const AttentionGradientProblem& problem, const DeviceLimits& limits);

// Whether items differ in length, so that a block should claim its next one only when it is ready.
bool claims_items(const AttentionProblem& problem, const MatmulPlan& plan);

}  // namespace softfuse::cuda
