// Which kernel a fused product gets, and in what shape. Plain host code.
#pragma once

#include <optional>

#include "core/arena.h"
#include "core/attention/block_mask_map.h"
#include "core/matmul/gradient.h"
#include "cuda/common/tile_shape.h"
#include "cuda/sm90/sizes.h"
#include "cuda/softmax/plan.h"

namespace softfuse::cuda {

// Of the portable forward kernel for plain calls on aligned 16-bit rows.
struct PipelinedShape {
  static constexpr int kWarps = 4;
  static constexpr int kRows = kWarps * 2 * kWarpRows;
  static constexpr int kBlocks = 2;  // To a multiprocessor.
  static constexpr int kMostStages = 4;

  SOFTFUSE_INLINE static constexpr int stage_bytes(int columns) {
    return 2 * TileShape{2, false}.depth() * (kRows + columns);
  }
};

// Of the kernel for small matrices: a block's warps, each with a work tile, and a tile's keys.
inline constexpr int kSmallWarps = 4;
inline constexpr int kSmallKeys = 32;
inline constexpr int kSmallBlocks = 4;  // To a multiprocessor.

// The shared memory of the kernel for their gradients: a matrix's upstream, some of its values,
// and two tiles of floats in the shape of the scores. Sizes are rounded to what a thread takes.
struct SmallGradientTiles {
  static constexpr int kSide = 4;  // Of a thread's share of a product.

  int rows;
  int keys;
  int operand_bytes;  // From row to row: an odd number of vectors, which staggers the banks.

  SOFTFUSE_INLINE SmallGradientTiles(int height, int length, int row_bytes)
      : rows(round_up(height, kSide)),
        keys(round_up(length, kSide)),
        operand_bytes(row_bytes | kVectorBytes) {}

  [[nodiscard]] SOFTFUSE_INLINE int pitch() const { return keys | kSide; }  // Of the floats.
  [[nodiscard]] SOFTFUSE_INLINE int bytes() const {
    return (rows + keys) * operand_bytes + 2 * rows * pitch() * int{sizeof(float)};
  }
};

inline constexpr int kSmallGradientThreads = 256;  // At most.

namespace sm90 {

inline constexpr int kMaskBitsBytes = 2 * kBox * kBox / 8;  // Of a stage.
inline constexpr int kTileListBytes = 264;                  // Of a MaskedTiles.

// Of the joint backward kernel: a block's keys, and the warps that take them.
inline constexpr int kJointKeys = 2 * kBox;
inline constexpr int kJointWarps = kJointKeys / kWarpRows;

enum class Form : std::uint8_t {
  kAligned,
  kShifted,  // 16-bit rows of `a` that start at any address.
  kTf32,     // float32, rounded.
};

// What the forward kernel takes beyond the plain options. A consumer's loop is bound by its
// latency, and feels each branch, so the usual mask has a form with none.
enum class Options : std::uint8_t { kNone, kBooleanMask, kAny };

Options options_of(const MatmulSource& problem, Form form);

// A copy of v's distinct matrices, with aligned rows. Floats are transposed, and each matrix has
// their TF32 parts above their rests.
struct PackedValues {
  Extent distinct;
  BatchedView source;
  BatchedView packed;

  PackedValues(const MatmulSource& problem, std::byte* memory);

  [[nodiscard]] int64_t bytes() const;
};

// The flags of the blocks of a mask's distinct matrices. A boolean one also becomes bits, a word
// for each block and consumer thread, so the heads that share it read an eighth of its bytes.
struct PackedMask {
  BlockMaskMap map;
  BlockMask blocks;
  std::uint32_t* bits = nullptr;

  // The rows of each matrix of the mask are evenly spaced.
  PackedMask(const MatmulSource& problem, Arena& arena);
};

}  // namespace sm90

// Chosen by measuring, on an H100.
struct ProductTuning {
  int strip_tiles = 16;                  // At most, in a block of the scores' gradient.
  int fewest_hopper_scores = 128 * 128;  // Smaller matrices need many blocks to a multiprocessor.
  int fewest_packed_rows = 256;          // That share a matrix of v, for a copy of it to pay.
  int shared_value_bytes = 32 * kKiB;  // From this much in a stage, pairs of blocks share their v.
  int most_packed_bytes = 256 << 20;
  int longest_small_row = 128;  // Beyond it, the kernels for small matrices take only a few rows.
  // Their backward kernel takes these many, with so much shared memory for a block's keys...
  int most_thin_rows = 8;
  int most_thin_float_rows = 32;
  int thin_tile_bytes = 32 * kKiB;
  int most_small_products = 100'000;  // ...and a whole 16-bit matrix of this many multiply-adds.
  int fewest_masked_rows = 32;        // Fewer would leave a mask's blocks mostly empty.
  // Beyond these widths, probabilities in scratch memory beat exponentiating each tile many times.
  int widest_hopper = 1024;
  int widest_portable = 256;
  int widest_gradient = 192;
  int fewest_panel_rows = 256;
  int panel_bytes = 56 << 20;  // Which leaves the product's own scratch within 64 MiB.
};

struct MatmulPlan {
  Tiling tiling;
  DType operands;  // As the tensor cores take them.
  bool plain;
  int threads = 0;
  int stages = 2;  // Tiles in shared memory at once.
  int stage_bytes = 0;
  int shared_bytes = 0;

  bool in_strips = false;  // A portable 16-bit kernel whose warps may have several: see strips.cuh.

  // Hopper's kernel, and what only that has.
  bool hopper = false;
  sm90::Form form = sm90::Form::kAligned;
  int box_rows = 0;         // Of a, which are no more than a matrix has.
  int score_bytes = 0;      // Of a stage.
  int cluster = 1;          // Blocks that share their tiles of v, or attention's heads.
  bool persistent = false;  // A block takes work tile after work tile, and loads ahead across them.
  bool evicts_scores = false;  // First from L2, which measures faster for 16-bit types.
  bool packs_values = false;

  bool small = false;  // The kernels for small matrices.
};

namespace sm90 {

// What a forward plan prepares in scratch memory.
struct PackedOperands {
  std::optional<PackedValues> values;
  std::optional<PackedMask> mask;

  PackedOperands(const MatmulSource& problem, const MatmulPlan& plan, Arena& arena);
};

}  // namespace sm90

// Without a shape yet.
MatmulPlan portable_plan(const MatmulSource& problem, bool plain);
// With registers for so many blocks on a multiprocessor, or for those of a shape.
int64_t resident_blocks(const MatmulPlan& plan, int by_registers, const DeviceLimits& limits);
int64_t resident_blocks(const MatmulPlan& plan, TileShape shape, const DeviceLimits& limits);

// Rows of unit stride that start at aligned addresses.
bool has_aligned_rows(const BatchedView& batched, const Extent& batch);

// Whether an int can count the bytes from row to row.
inline bool has_near_rows(const BatchedView& batched) {
  return batched.first.row_step < MatmulSource::kPlainLength;
}

// Probabilities, or their gradient, of some whole matrices at a time, or of some rows of one.
struct PanelPlan {
  int64_t matrices;
  int64_t rows;
  int64_t pitch;
  int64_t bytes;
};

// Nothing where a fused kernel is faster, or a plain product cannot take the arrays.
std::optional<PanelPlan> plan_panels(const MatmulProblem& problem, const DeviceLimits& limits);
std::optional<PanelPlan> plan_panels(const ValueGradientProblem& problem,
                                     const DeviceLimits& limits);

MatmulPlan plan_matmul(const MatmulProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_matmul(const ScoreGradientProblem& problem, const DeviceLimits& limits);
MatmulPlan plan_matmul(const ValueGradientProblem& problem, const DeviceLimits& limits);

}  // namespace softfuse::cuda
