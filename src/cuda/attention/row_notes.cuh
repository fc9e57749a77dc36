// What the 16-bit backward kernels know of a tile of rows before they visit it. A kernel ahead of
// theirs takes these *notes*, once for all the blocks of keys.
#pragma once

#include "cuda/attention/backward_visits.cuh"
#include "cuda/attention/mask_rows.cuh"
#include "cuda/attention/tile_scorer.cuh"

namespace softfuse::cuda {

inline constexpr int kNoteWarps = 4;  // In a block. Each has a tile.

// Where a row is usual, a probability is two_to_the(score * kLog2E + exponent).
template <int kRows>
struct alignas(kVectorBytes) RowNotes {
  float exponents[kRows];
  float offsets[kRows];
  int2 visible[kRows];

  __device__ static const RowNotes& of(const NotedBackwardPlan& plan, int matrix, int tile) {
    static_assert(sizeof(RowNotes) == kRows * kRowNoteBytes);
    return reinterpret_cast<const RowNotes*>(plan.notes)[plan.tile_index(matrix, tile)];
  }
};

struct NotedRow {
  float exponent = -kInfinity<float>;
  float offset = 0;
  int2 visible{};
  bool is_unusual = false;
  bool is_unsafe = false;
  bool is_lone = false;

  __device__ NotedRow(const AttentionGradientProblem& problem, int matrix, int row) {
    if (row >= problem.height()) return;
    const int64_t index = matrix * problem.height() + row;
    const RowTerms<float> terms = problem.terms<float>(index);
    const Span keys = problem.visible(index);
    const bool is_nan = isnan(terms.inverse_sum);
    is_lone = terms.inverse_sum == 1;
    // Under a mask, only its state shows that a row sees nothing.
    const bool may_be_blind =
        terms.inverse_sum == 0 || keys.size() == 0 ||
        (is_lone && problem.sinks.present() && terms.max == problem.sink<float>(index));
    is_unsafe =
        is_nan || (may_be_blind && !(is_finite(problem.q, problem.batch, matrix, row) &&
                                     is_finite(problem.upstream, problem.batch, matrix, row)));
    if (terms.inverse_sum == 0 || keys.size() == 0 || (is_unsafe && !is_nan)) {
      is_lone = false;
      return;
    }
    exponent = fmaf(terms.max, -kLog2E, log2f(terms.inverse_sum));
    offset = terms.offset;
    visible = {static_cast<int>(keys.first), static_cast<int>(keys.last)};
    is_unusual = is_nan || !(fabsf(terms.max) < kModerateScore);
  }

 private:
  // Both 16-bit types have all of an exponent's bits set in what is not finite.
  __device__ static bool is_finite(const BatchedView& batched, const Extent& batch, int matrix,
                                   int row) {
    const MatrixView own = batched.at(batch, matrix).rows_from(row, 1);
    const unsigned exponent = own.dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
    bool all = true;
#pragma unroll 8
    for (int i = 0; i < own.columns; ++i) {
      all &= (reinterpret_cast<const std::uint16_t*>(own.data)[i] & exponent) != exponent;
    }
    return all;
  }
};

// For a whole warp.
__device__ __forceinline__ void take_notes(const AttentionGradientProblem& problem,
                                           const NotedBackwardPlan& plan, const RowTileEntry& entry,
                                           int index) {
  const int rows = problem.tiling.rows;
  auto* notes = reinterpret_cast<float*>(
      plan.notes + int64_t{plan.tile_index(entry.matrix, entry.tile)} * rows * kRowNoteBytes);
  int2 hull{INT_MAX, 0};
  TileNotes own{.last_common = INT_MAX};
#pragma unroll 1
  for (int i = lane_index(); i < rows; i += kWarpSize) {
    const NotedRow row(problem, entry.matrix, entry.tile * rows + i);
    notes[i] = row.exponent;
    notes[rows + i] = row.offset;
    reinterpret_cast<int2*>(notes)[rows + i] = row.visible;
    if (row.visible.y > 0) hull = {min(hull.x, row.visible.x), max(hull.y, row.visible.y)};
    own.first_common = max(own.first_common, row.visible.x);
    own.last_common = min(own.last_common, row.visible.y);
    own.is_unusual |= row.is_unusual;
    own.is_unsafe |= row.is_unsafe;
    own.has_lone |= row.is_lone;
  }
  entry.record({__reduce_min_sync(~0U, hull.x), __reduce_max_sync(~0U, hull.y)});

  const TileNotes all{.first_common = __reduce_max_sync(~0U, own.first_common),
                      .last_common = __reduce_min_sync(~0U, own.last_common),
                      .is_unusual = !all_in_warp(!own.is_unusual),
                      .is_unsafe = !all_in_warp(!own.is_unsafe),
                      .has_lone = !all_in_warp(!own.has_lone)};
  if (lane_index() == 0) plan.tile_notes[index] = all;
}

// A tile of rows that a block of keys meets.
struct Visit {
  static constexpr unsigned kHides = 1;    // Not every row sees every key.
  static constexpr unsigned kMasks = 2;    // The mask has to be read.
  static constexpr unsigned kCareful = 4;  // The rows have their terms in place of their notes.
  static constexpr unsigned kUnsafe = 8;   // Some rows have to be zeroed.

  unsigned flags;
  int block;
  int matrix;
  int tile;
  int turn;               // At which q's accumulator takes this block's term.
  const std::byte* mask;  // At the tile's first row and key.

  // For the tile with this index in the plan's tables, whose scores a mask changes or not.
  __device__ __forceinline__ static unsigned flags_of(const AttentionGradientProblem& problem,
                                                      const NotedBackwardPlan& plan, int index,
                                                      int2 keys, bool masks) {
    const TileNotes tile = plan.tile_notes[index];
    const bool hides = keys.x < tile.first_common || keys.y > tile.last_common ||
                       (masks && has_boolean_mask(problem));
    const bool is_careful = tile.is_unusual || (tile.has_lone && (hides || masks));
    return (hides || is_careful ? kHides : 0) | (masks ? kMasks : 0) | (is_careful ? kCareful : 0) |
           (tile.is_unsafe ? kUnsafe : 0);
  }

  // A row that is NaN or sees nothing may hold anything, and must not reach the hidden keys.
  template <int kRows>
  [[nodiscard]] __device__ __forceinline__ bool is_unsafe(const AttentionGradientProblem& problem,
                                                          const NotedBackwardPlan& plan,
                                                          int row) const {
    const int2 visible = RowNotes<kRows>::of(plan, matrix, tile).visible[row];
    return visible.x == visible.y ||
           problem.terms<float>(matrix * problem.height() + tile * kRows + row).is_silent();
  }
};

// What a visit has of its rows in shared memory.
template <int kRows>
union VisitedRows {
  RowNotes<kRows> notes;
  RowTerms<float> terms[kRows];

  struct Source {
    const void* first;
    int count;  // Of kRowNoteBytes.
  };
  __device__ __forceinline__ static Source source(const AttentionGradientProblem& problem,
                                                  const NotedBackwardPlan& plan, unsigned flags,
                                                  int matrix, int tile) {
    if ((flags & Visit::kCareful) == 0) return {&RowNotes<kRows>::of(plan, matrix, tile), kRows};
    return {&problem.terms<float>(matrix * problem.height() + tile * kRows),
            min(kRows, static_cast<int>(problem.height()) - tile * kRows)};
  }
};

// At a tile's first row.
__device__ inline const std::byte* mask_of_tile(const AttentionGradientProblem& problem, int matrix,
                                                int tile) {
  const Matrix& mask = problem.masking.mask;
  const int64_t first = matrix * problem.height() + tile * problem.tiling.rows;
  return mask.data + mask.offset(problem.rows, first) * size_of(mask.dtype);
}

}  // namespace softfuse::cuda
