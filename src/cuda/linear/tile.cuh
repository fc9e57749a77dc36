// A block's tile of logits, as its *epilogue* gets it: 16 rows in the registers of each warp.
//
// Both paths' kernels make an epilogue for each tile. They construct it while the last product may
// still run, and then call take(acc, link) with all of the tile's warps; a plain epilogue needs
// only those that have rows. The *link* outlasts the tile:
//   exchange() turns the states of the tile's rows into those of their chunk, across a cluster;
//   store() writes results, now or later;
//   scratch() is the warp's shared memory, for an epilogue that does not call store().
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/linear/kernels.h"

namespace softfuse::cuda {

struct Tile : LinearWorkTile {
  std::byte* spare;  // The block's, in shared memory.
  int warp;
  int warps;
  const float* bias = nullptr;  // Staged, for a plain epilogue.
  // The first so many should get back to their products; the rest have none.
  int hurried_warps = 0;

  [[nodiscard]] __device__ int height() const { return static_cast<int>(rows.size()); }
  [[nodiscard]] __device__ int width() const { return static_cast<int>(classes.size()); }
  [[nodiscard]] __device__ int warps_first() const { return warp * kWarpRows; }
  [[nodiscard]] __device__ int warps_height() const {
    return min(height() - warps_first(), kWarpRows);
  }
  // What this warp has of a matrix in the shape of all logits.
  [[nodiscard]] __device__ MatrixView warps_part(const MatrixView& whole) const {
    return whole.rows_from(rows.first + warps_first(), warps_height())
        .columns_from(classes.first, width());
  }
};

// One of those on plain_scores.cuh.
template <class Epilogue>
concept Plain = Epilogue::kIsPlain;

// Neighbouring classes. Vectors are whole words.
template <int kSlots>
using ClassFragment = GlobalFragment<kSlots, kSlots % 4 == 0 ? kSlots : 1, RowKind::kOneAxis>;

// Adds a bias or a residual, which may be wider than the arithmetic.
template <class AnyFragment, class Real>
__device__ __forceinline__ void add_terms(const AnyFragment& fragment, const Matrix& array,
                                          int64_t row_offset, Real* values) {
  Real terms[AnyFragment::kSize];
  if (std::is_same_v<Real, float> && array.dtype == DType::kFloat64) {
    const auto* row = reinterpret_cast<const double*>(array.data) + row_offset;
#pragma unroll
    for (int i = 0; i < AnyFragment::kSize; ++i)
      terms[i] =
          fragment.holds(i) ? static_cast<Real>(row[fragment.entry(i) * array.entries.step[0]]) : 0;
  } else {
    fragment.load(array, row_offset, terms);
  }
#pragma unroll
  for (int i = 0; i < AnyFragment::kSize; ++i) values[i] += terms[i];
}

// The tile in shared memory, from where lanes take fragments of kSlots neighbouring classes.
template <class Real, int kColumns, int kSlots>
class SharedLogits {
 public:
  using LaneFragment = ClassFragment<kSlots>;

  // They start `offset` bytes into the spare memory.
  __device__ explicit SharedLogits(const Tile& tile, int offset = 0)
      : tile_(tile), values_(SharedTile<Real, kColumns>::in(tile.spare + offset)) {}

  // For a warp that has rows.
  __device__ __forceinline__ void fill(Accumulator<Real, kColumns>& acc) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const int row = tile_.warps_first() + row_in_warp(i / 2 % 2);
      write<2>(row, column_of(i / 4 * 2), acc.values + i);
    }
    __syncwarp();
  }

  // It holds nothing in a row that the tile lacks.
  [[nodiscard]] __device__ LaneFragment fragment(const Extent& entries, int row, int column) const {
    return LaneFragment(entries, tile_.classes.first + column,
                        row < tile_.height() ? tile_.width() - column : 0);
  }

  template <int kCount = kSlots>
  __device__ __forceinline__ void write(int row, int column, const Real* values) const {
    Group<kCount> group;
    memcpy(group.values, values, sizeof group);
    *reinterpret_cast<Group<kCount>*>(values_.at(row, column)) = group;
  }

  __device__ __forceinline__ void read(int row, int column, Real* values) const {
    const auto group = *reinterpret_cast<const Group<kSlots>*>(values_.at(row, column));
    memcpy(values, group.values, sizeof group);
  }

  // The same with the bias and the residual, for the entries that `fragment` holds.
  template <class Problem>
  __device__ __forceinline__ void read_whole(const Problem& problem, int row, int column,
                                             const LaneFragment& fragment, Real* values) const {
    read(row, column, values);
    if (tile_.part > 0) return;
    const Logits& logits = problem.logits;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const Matrix& terms = i == 0 ? logits.bias : logits.residual;
      if (!terms.present()) continue;
      add_terms(fragment, terms, i == 0 ? 0 : terms.offset(problem.rows, index_of(row)), values);
    }
  }

  // Among all rows. One that the tile lacks is its last.
  [[nodiscard]] __device__ int64_t index_of(int row) const {
    return tile_.rows.first + min(row, tile_.height() - 1);
  }

  // The fewest lanes, a power of two, that hold a row.
  [[nodiscard]] __device__ int lanes_per_row() const {
    return 2 << (32 - __clz(max(tile_.width() - 1, 0) / (2 * kSlots)));
  }

  // Calls `visit(pass, row, column)` until the lanes have met all of the warp's rows.
  template <class Visit>
  __device__ __forceinline__ void for_each_pass(const Visit& visit) const {
    const int lanes = lanes_per_row();
#pragma unroll 1
    for (int pass = 0; row_of(pass, 0) < tile_.warps_height(); ++pass) {
      visit(pass, tile_.warps_first() + row_of(pass, lane_index()),
            (lane_index() & (lanes - 1)) * kSlots);
    }
  }

  // Among the warp's.
  [[nodiscard]] __device__ int row_of(int pass, int lane) const {
    return (pass * kWarpSize + lane) >> (__ffs(lanes_per_row()) - 1);
  }

 private:
  template <int kCount>
  struct alignas(kCount * sizeof(Real) < kVectorBytes ? kCount * sizeof(Real) : kVectorBytes)
      Group {
    Real values[kCount];
  };

  const Tile& tile_;
  SharedTile<Real, kColumns> values_;
};

// The epilogue that writes the logits as they are.
template <class T, int kColumns>
class ProductEpilogue {
 public:
  using Problem = ProductProblem;
  using Real = Arithmetic<T>;

  __device__ ProductEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<Real, kColumns>& acc, Link& /*link*/) const {
    if (tile_.warps_height() <= 0) return;
    const SharedLogits<Real, kColumns, kFragmentSize> logits(tile_);
    logits.fill(acc);
    logits.for_each_pass([&](int /*pass*/, int row, int column) {
      const auto fragment = logits.fragment(problem_.entries, row, column);
      Real values[kFragmentSize];
      logits.read_whole(problem_, row, column, fragment, values);
      problem_.write(logits.index_of(row), tile_.part, fragment, values);
    });
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
};

}  // namespace softfuse::cuda
