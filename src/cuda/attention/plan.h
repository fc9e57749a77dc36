// Which kernel attention gets, and in what shape. Plain host code.
#pragma once

#include "core/attention/pages.h"
#include "cuda/attention/decode_plan.h"
#include "cuda/matmul/plan.h"

namespace softfuse::cuda {
namespace sm90 {

// In a tile that streams past a warpgroup's rows. A wide result leaves fewer registers for scores.
SOFTFUSE_INLINE constexpr int attention_keys(int size) { return size > 2 * kBox ? kBox : 2 * kBox; }

// A bias or dropout takes the forward kernel that has code and memory for every option.
inline bool needs_all_options(const MatmulSource& problem) {
  return problem.masking.adds() || problem.dropout.active;
}

// For each warp's results, and for its rows of a tile of a bias.
SOFTFUSE_INLINE constexpr int spare_bytes(int size, bool all_options) {
  return all_options ? kWarpRows * (2 * attention_keys(size) + kVectorBytes) : kSpareBytes;
}

// That kernel has one more warpgroup, which hands dropout's bits to the consumers in stages.
inline constexpr int kKeptStages = 2;
inline constexpr int kKeptBytes = 2 * kBox * kVectorBytes;

// Whether each of the mask's rows starts at an aligned address.
bool has_aligned_mask(const ScoreSource& problem);

// Small heads have room for the next work tile's queries.
SOFTFUSE_INLINE constexpr int query_stages(int size) { return size == kBox ? 2 : 1; }

// Work tiles that shared memory describes at once: one that is being found, one that waits for a
// stage of q, those in the stages, and one whose results are being written.
SOFTFUSE_INLINE constexpr int assignments(int size) { return query_stages(size) + 3; }
inline constexpr int kAssignmentBytes = 2560;

// That a block of the backward kernel keeps, with their gradients.
SOFTFUSE_INLINE constexpr int backward_keys(int size) { return size > 2 * kBox ? kBox : 2 * kBox; }

// In a tile that streams past those: as many as registers and shared memory hold.
SOFTFUSE_INLINE constexpr int backward_rows(int size) {
  if (size == kBox) return 2 * kBox;
  return size == 2 * kBox ? kBox : 48;
}

using ClaimCount = unsigned long long;  // As atomicAdd takes it.

}  // namespace sm90

// Whole panels of floats leave a multiprocessor too few warps, so heads that fit get half of one.
SOFTFUSE_INLINE constexpr int small_head_panel(TileShape shape) {
  return shape.element_bytes == 4 ? shape.panel() / 2 : shape.panel();
}

// On Hopper, `tiling.columns` is the head size that the kernel is compiled for.
MatmulPlan plan_attention(const AttentionProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_attention(const PagedProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_attention(const AttentionGradientProblem& problem, const DeviceLimits& limits);

// Whether the plan is for a portable mainloop whose products are Hopper's.
inline bool has_pieces(const MatmulPlan& plan) {
  return plan.hopper && plan.operands == DType::kFloat32;
}

// Whether a dense problem has so few rows to a key head that it is planned as a cache of one page.
bool may_decode(const AttentionProblem& problem, const DeviceLimits& limits);

// A cache's sequences go to the decoding kernel, to a kernel of tiles, or if packed some to each.
struct CachePlan {
  // Places the arrays in `workspace`. With null, only `bytes` is of use.
  CachePlan(const PagedProblem& problem, const DeviceLimits& limits, std::byte* workspace);

  [[nodiscard]] bool decodes_all() const { return decoding.tiles > 0 && row_tiles == 0; }

  MatmulPlan tiles;
  DecodePlan decoding;
  int64_t row_tiles = 0;  // Of packed queries, at most.
  RowTile* listed_tiles = nullptr;
  std::byte* claimed = nullptr;
  float* partial_outs = nullptr;
  State<float>* partial_states = nullptr;
  std::size_t bytes = 0;
};

// Whether work tiles differ in length, so that a block should claim its next one only when it is
// ready.
bool claims_work_tiles(const AttentionProblem& problem, const MatmulPlan& plan);

}  // namespace softfuse::cuda
