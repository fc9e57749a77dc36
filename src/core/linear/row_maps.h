// Puts a linear loss's counted rows first, and moves rows to and from that order.
#pragma once

#include "core/blend.h"
#include "core/loss/targets.h"
#include "core/product.h"

namespace softfuse {

// The counted rows keep their order, and the others come from the end backward.
struct OrderMap {
  Extent rows{};
  Targets targets{};
  int* order = nullptr;
  int* counted = nullptr;

  static int64_t count() { return 1; }
  [[nodiscard]] int64_t cost() const { return rows.count; }

  SOFTFUSE_INLINE void place(int64_t row, bool counts, int counted_before) const {
    order[counts ? counted_before : rows.count - 1 - (row - counted_before)] =
        static_cast<int>(row);
  }

  template <class Fragment>
  void solve(int64_t /*item*/) const {
    *counted = 0;
    for (int64_t row = 0; row < rows.count; ++row) {
      const bool counts = !targets.ignores(rows, row);
      place(row, counts, *counted);
      *counted += counts ? 1 : 0;
    }
  }
};

// Between an array of the caller's and a tile of its rows, in their order. Ignored rows become
// zeros. An item is a fragment of a row.
struct MoveRowsMap {
  Extent rows{};
  Matrix whole{};
  MatrixView tile{};
  RowOrder order{};
  bool gathers = true;       // Into the tile.
  bool only_finite = false;  // Any other number becomes 0.
  Operand row_factors{};
  int width = 1;  // Of a fragment.

  struct Row {
    int64_t source;  // Offsets.
    int64_t target;
    float factor;
    bool counts;
  };

  [[nodiscard]] SOFTFUSE_INLINE Matrix source() const { return gathers ? whole : tile.as_matrix(); }
  [[nodiscard]] SOFTFUSE_INLINE Matrix target() const { return gathers ? tile.as_matrix() : whole; }
  [[nodiscard]] SOFTFUSE_INLINE bool writes(int64_t place) const {
    return place < (gathers ? order.live.among(tile.rows) : tile.rows);
  }

  [[nodiscard]] SOFTFUSE_INLINE Row row_at(int64_t place) const {
    const int64_t row = order.row_at(place);
    const int64_t in_whole = whole.offset(rows, row);
    const int64_t in_tile = place * tile.row_step;
    return {.source = gathers ? in_whole : in_tile,
            .target = gathers ? in_tile : in_whole,
            .factor = row_factors.present() ? static_cast<float>(row_factors.read(rows, row)) : 1,
            .counts = order.live.counts(place)};
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real moved(Real value, const Row& row) const {
    return only_finite && !(std::fabs(value) < kInfinity<Real>) ? 0 : value * row.factor;
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t per_row() const { return ceil_div(tile.columns, width); }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return tile.rows * per_row(); }
  [[nodiscard]] int64_t cost() const { return clamped(tile.columns, 0, width) + 16; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t first = take_digit(item, per_row()) * width;
    if (!writes(item)) return;
    const Extent one_axis;
    const Fragment fragment(one_axis, first,
                            static_cast<int>(clamped(tile.columns - first, 0, width)));
    if (whole.dtype == DType::kFloat64 || tile.dtype == DType::kFloat64) {
      move<double>(row_at(item), fragment);
    } else {
      move<float>(row_at(item), fragment);
    }
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void move(const Row& row, const Fragment& fragment) const {
    Real values[Fragment::kSize] = {};
    // nvcc 13.0 fails to compile loads from source().
    if (row.counts && gathers) fragment.load(whole, row.source, values);
    if (row.counts && !gathers) fragment.load(tile.as_matrix(), row.source, values);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) values[i] = moved(values[i], row);
    if (gathers) fragment.store(tile.as_matrix(), row.target, values);
    if (!gathers) fragment.store(whole, row.target, values);
  }
};

}  // namespace softfuse
