// Which kernel attention gets, and in what shape. Plain host code.
#pragma once

#include "core/attention/attention.h"
#include "cuda/matmul/plan.h"

namespace softfuse::cuda {
namespace sm90 {

// In a tile that streams past a warpgroup's rows. A wide result leaves fewer registers for scores.
SOFTFUSE_INLINE constexpr int attention_keys(int size) { return size > 2 * kBox ? kBox : 2 * kBox; }

// Of kBox rows or keys, in the pipeline of a backward kernel.
SOFTFUSE_INLINE constexpr int streamed_tiles(int size) { return size > 2 * kBox ? 2 : 8; }

// Beside a stage's tiles of rows.
SOFTFUSE_INLINE constexpr int row_note_bytes(bool plain) {
  return (plain ? 2 : 3) * kKiB + kVectorBytes;
}

// In a tile that streams past the rows of q's gradient. Options need the other registers.
SOFTFUSE_INLINE constexpr int gradient_keys(bool plain) { return plain ? 2 * kBox : kBox; }

using ClaimCount = unsigned long long;  // As atomicAdd takes it.

}  // namespace sm90

// Whole panels of floats leave a multiprocessor too few warps, so heads that fit get half of one.
SOFTFUSE_INLINE constexpr int small_head_panel(TileShape shape) {
  return shape.element_bytes == 4 ? shape.panel() / 2 : shape.panel();
}

// On Hopper, `tiling.columns` is the head size that the kernel is compiled for.
MatmulPlan plan_attention(const AttentionProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_attention(const AttentionGradientProblem& problem, const DeviceLimits& limits);

// Whether work tiles differ in length, so that a block should claim its next one only when it is
// ready.
bool claims_work_tiles(const AttentionProblem& problem, const MatmulPlan& plan);

}  // namespace softfuse::cuda
