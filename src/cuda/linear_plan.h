// Which kernel a linear operation gets, and in what shape. Plain host code.
#pragma once

#include "core/linear.h"
#include "cuda/matmul_plan.h"

namespace softfuse::cuda {

// What becomes of a tile of logits.
enum class Epilogue : std::uint8_t {
  kPlain,    // A softmax with at most a bias, a scale and one temperature, in registers.
  kGeneral,  // Any other softmax. This and those below pass through shared memory.
  kChoice,
  kProduct,
};

namespace sm90 {

inline constexpr int kLinearRows = 2 * kBox;  // Of a block.
inline constexpr int kLinearWarps = kLinearRows / kWarpRows;

// Where a warp collects one block's states of its rows, for two tiles in turn.
inline constexpr int kInboxBytes = 2 * kWarpRows * sizeof(State<float>);

}  // namespace sm90

struct LinearPlan {
  Tiling tiling;  // Its rows and columns are those of a whole cluster.
  DType operands;
  Epilogue epilogue;
  int columns = 0;  // Of a block's tile.
  int x_rows = 0;   // That a stage has room for.
  int x_bytes = 0;  // Of a stage; the weight follows.
  int stage_bytes = 0;
  int stages = 0;
  int spare_bytes = 0;  // For the epilogue.
  int shared_bytes = 0;

  // Hopper's kernel, and what only that has.
  bool hopper = false;
  int cluster = 1;
  // A cluster has whole rows, and shares its x. Otherwise it shares its weight.
  bool splits_classes = false;
};

LinearPlan plan_linear(const LinearProblem& problem, const DeviceLimits& limits);
LinearPlan plan_linear(const LinearTopKProblem& problem, const DeviceLimits& limits);
LinearPlan plan_linear(const ProductProblem& problem, const DeviceLimits& limits);

// Whether it, or its transpose, has rows that the copy engine and cuBLAS can take.
bool is_aligned_either_way(const Patch& factor);

// Whether nothing is fused with it, and it is large enough for cuBLAS to be the better choice.
bool is_library_product(const ProductProblem& problem);

// A matrix of results whose rows are evenly spaced.
SOFTFUSE_INLINE Patch as_patch(const Matrix& out, const Logits& logits) {
  return {out.data,         out.dtype,           logits.height(),
          logits.classes(), out.strides.step[0], out.entries.step[0]};
}

}  // namespace softfuse::cuda
