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

// For each tile of dots that the two blocks of a float32 head add up: see half_heads_sm90.cuh.
inline constexpr int kHalfHeadBytes = 2 * kBox * kFloatBox * sizeof(float);

using ClaimCount = unsigned long long;  // As atomicAdd takes it.

}  // namespace sm90

// Of the portable forward kernel for 16 bits, whose warps have one or two strips of rows. Only the
// form with one has registers for options and pages.
struct ForwardShape {
  static constexpr int kWarps = 4;
  static constexpr int kKeys = 64;
  static constexpr int kWidestForTwo = 128;
  static constexpr int kEndingBytes = 768;

  int size;
  int strips;

  [[nodiscard]] SOFTFUSE_INLINE constexpr int rows() const { return kWarps * strips * kWarpRows; }
  // In registers. If they then fit the tile of v, they pass through that one.
  [[nodiscard]] SOFTFUSE_INLINE constexpr bool holds_queries() const {
    return size * strips <= 128;
  }
  [[nodiscard]] SOFTFUSE_INLINE constexpr bool lends_values() const {
    return holds_queries() && rows() <= kKeys;
  }
  // On a multiprocessor, by their registers.
  [[nodiscard]] SOFTFUSE_INLINE constexpr int blocks() const { return size * strips <= 64 ? 3 : 2; }
  [[nodiscard]] SOFTFUSE_INLINE constexpr int tile_bytes() const {
    return 2 * size * (2 * kKeys + (lends_values() ? 0 : rows()));
  }
};

// Of its backward kernel. One shape serves every GPU, since it fits the smallest shared memory.
struct BackwardShape {
  static constexpr int kKeys = 128;
  static constexpr int kWidest = 128;
  static constexpr int kSharedBytes = 99 * kKiB;

  int size;

  [[nodiscard]] SOFTFUSE_INLINE constexpr int rows() const { return size == kWidest ? 32 : 64; }
};

// Whether each of the mask's rows starts at an aligned address.
bool has_aligned_mask(const ScoreSource& problem);

// Whole panels of floats leave a multiprocessor too few warps, so heads that fit get half of one.
SOFTFUSE_INLINE constexpr int small_head_panel(TileShape shape) {
  return shape.element_bytes == 4 ? shape.panel() / 2 : shape.panel();
}

// In a pipelined kernel, `tiling.columns` is the head size that the kernel is compiled for.
MatmulPlan plan_attention(const AttentionProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_attention(const PagedProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_attention(const AttentionGradientProblem& problem, const DeviceLimits& limits);

// Whether the plan is for a portable mainloop whose products are Hopper's.
inline bool has_pieces(const MatmulPlan& plan) {
  return plan.hopper && plan.operands == DType::kFloat32;
}

// Whether it is for a kernel of aligned 16-bit operands, Hopper's or the portable one.
inline bool is_pipelined(const MatmulPlan& plan) {
  return plan.in_strips || (plan.hopper && !has_pieces(plan));
}

// Calls `visit(T{}, size)` with such a plan's type and head size as constants.
template <class Visit>
void visit_type_and_size(const MatmulPlan& plan, const Visit& visit) {
  const auto of_type = [&](auto element) {
    if (plan.tiling.columns == 64) return visit(element, std::integral_constant<int, 64>());
    if (plan.tiling.columns == 128) return visit(element, std::integral_constant<int, 128>());
    return visit(element, std::integral_constant<int, 256>());
  };
  plan.operands == DType::kFloat16 ? of_type(Float16{}) : of_type(BFloat16{});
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
