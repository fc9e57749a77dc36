// Which kernel a linear operation gets, and in what shape. Plain host code.
#pragma once

#include "core/linear/linear.h"
#include "core/maps.h"
#include "cuda/matmul/plan.h"

namespace softfuse::cuda {

// What becomes of a tile of logits.
enum class EpilogueKind : std::uint8_t {
  kPlain,    // A softmax with at most a bias, a scale and one temperature, in registers.
  kLoss,     // A loss or its gradient, also in registers, that stores a number for each score.
  kTotals,   // One that stores only a few for each row.
  kRouting,  // Top-k of such scores, for a small k and rows that fit a tile.
  kGeneral,  // Any other softmax. This and those below pass through shared memory.
  kChoice,
  kProduct,
  kLiveProduct,
  kBatchedProduct,  // Stored as it is, from registers.
};

inline constexpr int kFewClasses = 32;  // The narrowest tile.
// Of a float32 product that does without the tensor cores.
inline constexpr int kFewRows = 8;
inline constexpr int kFewFeatures = 8;
inline constexpr int kMostRouted = 16;     // The largest k of kRouting.
inline constexpr int kChoiceBytes = 1536;  // In which a warp ranks its candidates.

namespace sm90 {

inline constexpr int kLinearRows = 2 * kBox;  // Of a block.
inline constexpr int kLinearWarps = kLinearRows / kWarpRows;
inline constexpr int kWidestLinear = 4 * kBox;
inline constexpr int kWidestFloats = 2 * kBox;   // They need a second accumulator.
inline constexpr int kLargestLinearCluster = 8;  // That every device with clusters has.
inline constexpr int kSchedulerSlots = 2;
inline constexpr int kPieceBytes = kWidestLinear * kWidestLinear * sizeof(float);
// Boxes of floats that a warp of a live product has in flight. More would cost a stage.
inline constexpr int kLiveBuffers = 2;

// Where a warp collects one block's states of its rows, for two tiles in turn.
inline constexpr int kInboxBytes = 2 * kWarpRows * sizeof(State<float>);

// What a warp sends to the owner of its rows.
SOFTFUSE_INLINE constexpr int partial_sum_bytes(int columns) {
  return kWarpRows * columns * int{sizeof(float)};
}

// Of the weight, in a stage.
SOFTFUSE_INLINE constexpr int staged_classes(int columns) {
  return columns < kBox ? kBox : columns;
}

// To a multiprocessor. Narrow tiles need few registers, and have little work to hide latencies.
SOFTFUSE_INLINE constexpr int linear_blocks(int columns, int element_bytes) {
  return columns <= kBox && element_bytes == 2 ? 2 : 1;
}

}  // namespace sm90

struct LinearPlan {
  Tiling tiling;  // Its rows and columns are those of a whole cluster.
  DType operands;
  EpilogueKind epilogue;
  int columns = 0;  // Of a block's tile.
  int x_rows = 0;   // Of it, in whole warps.
  int x_bytes = 0;  // Of a stage; the weight follows.
  int stage_bytes = 0;
  int stages = 0;
  int spare_bytes = 0;            // For the epilogue.
  int epilogue_buffer_bytes = 0;  // Of each warp, through which it stores.
  int shared_bytes = 0;

  // Hopper's kernel, and what only that has.
  bool hopper = false;
  int cluster = 1;
  int sharers = 1;  // Blocks, of a multiprocessor's memory.
  // A cluster has whole rows, and shares its x; or one tile, and shares nothing. Otherwise it
  // shares its weight.
  bool splits_classes = false;
  bool splits_features = false;
  int box_rows = 0;            // Of x, that a block fetches.
  int kept_bytes = 0;          // Of a weight that is loaded once, and so is no part of the stages.
  bool defers_stores = false;  // Into the next tile's products.
  bool evens_turns = false;    // As few blocks run as need no more turns, so all end together.
  bool evicts_x = false;       // First from L2.
  bool evicts_weight = false;
  int x_lead = 0;                // The features by which a prefetch runs ahead of the stages.
  int hurried_warps = 0;         // See Tile.
  bool has_any_options = false;  // A loss, for which the usual ones do not do.
  int64_t most_pieces = 0;       // Of a SplitSchedule.

  [[nodiscard]] bool has_floats() const { return operands == DType::kFloat32; }
  [[nodiscard]] int blocks() const { return sm90::linear_blocks(columns, size_of(operands)); }
  [[nodiscard]] bool is_plain() const { return epilogue <= EpilogueKind::kRouting; }
  [[nodiscard]] bool stores_plainly() const { return epilogue <= EpilogueKind::kLoss; }
  [[nodiscard]] SOFTFUSE_INLINE int x_sharers() const { return splits_classes ? cluster : 1; }
  [[nodiscard]] SOFTFUSE_INLINE int weight_sharers() const {
    return splits_classes || splits_features ? 1 : cluster;
  }
};

LinearPlan plan_linear(const LinearProblem& problem, const DeviceLimits& limits);
LinearPlan plan_linear(const LinearTopKProblem& problem, const DeviceLimits& limits);
LinearPlan plan_linear(const ProductProblem& problem, const DeviceLimits& limits);
LinearPlan plan_linear(const LinearLossProblem& problem, const DeviceLimits& limits);
LinearPlan plan_linear(const LinearGradientProblem& problem, const DeviceLimits& limits);
LinearPlan plan_live_product(const ProductProblem& problem, const DeviceLimits& limits);
LinearPlan plan_batched_product(const Logits& logits, int64_t matrices, const DeviceLimits& limits);
LinearPlan plan_draw(const Logits& logits, const DeviceLimits& limits);

// Those four have only Hopper's kernel. Elsewhere cuBLAS makes the logits faster.
bool fuses_loss(const ScoreSource& source, const Targets& targets, const Logits& logits,
                const DeviceLimits& limits);

// Whether Hopper's kernel takes this problem, whose x is transposed, as it is.
bool reads_transposed_x(const LinearProblem& problem, const DeviceLimits& limits);

// Whether logits in scratch memory, and a row operation on them, beat the fused kernel.
bool prefers_logits(const LinearProblem& problem, const DeviceLimits& limits);
bool prefers_logits(const LinearTopKProblem& problem, const DeviceLimits& limits);

// Whether TMA and cuBLAS can take it; or it or its transpose.
bool has_separate_aligned_rows(const MatrixView& matrix);
bool is_aligned_either_way(const MatrixView& factor);
bool suits_hopper(const Logits& logits, const DeviceLimits& limits);

// Whether nothing is fused with it, and it is large enough for cuBLAS to be the better choice.
bool is_library_product(const ProductProblem& problem);

// A matrix of results whose rows are evenly spaced.
SOFTFUSE_INLINE MatrixView as_matrix_view(const Matrix& out, const Logits& logits) {
  return {out.data,         out.dtype,           logits.height(),
          logits.classes(), out.strides.step[0], out.entries.step[0]};
}

}  // namespace softfuse::cuda
