// Finds the flags of a mask's blocks: see core/matmul/block_mask.h.
#pragma once

#include "core/matmul/block_mask.h"
#include "core/source.h"

namespace softfuse {

struct BlockMaskMap {
  static constexpr int kSide = BlockMask::kSide;
  static constexpr unsigned kBoth = BlockMask::kShows | BlockMask::kChanges;

  Extent matrices{};  // The distinct ones.
  BatchedView mask{};
  std::uint8_t* flags = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE int64_t rows() const { return ceil_div(mask.first.rows, kSide); }
  [[nodiscard]] SOFTFUSE_INLINE int64_t columns() const {
    return ceil_div(mask.first.columns, kSide);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const {
    return matrices.count * rows() * columns();
  }
  static int64_t cost() { return kSide * kSide / 4; }

  [[nodiscard]] SOFTFUSE_INLINE MatrixView block(int64_t index) const {
    const Span keys = tile_span(take_digit(index, columns()), kSide);
    const Span queries = tile_span(take_digit(index, rows()), kSide);
    return mask.at(matrices, index).cut(queries, keys);
  }

  // Of one entry, as a fragment loads it.
  SOFTFUSE_INLINE static unsigned flags_of(double added) {
    return (added != -kInfinity<double> ? BlockMask::kShows : 0) |
           (added != 0 ? BlockMask::kChanges : 0);
  }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t index) const {
    const MatrixView own = block(index);
    const Matrix array = own.as_matrix();
    unsigned all = 0;
    for (int64_t row = 0; row < own.rows && all != kBoth; ++row) {
      for (int64_t key = 0; key < own.columns; ++key) {
        double added = 0;
        OneEntry{key}.load(array, row * own.row_step, &added);
        all |= flags_of(added);
      }
    }
    flags[index] = static_cast<std::uint8_t>(all);
  }
};

}  // namespace softfuse
