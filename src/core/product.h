// The operands of fused products, and how a product is cut into work.
#pragma once

#include <cstddef>

#include "core/layout.h"

namespace softfuse {

// A matrix of any type and strides.
struct MatrixView {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_step = 0;
  int64_t column_step = 1;

  template <class T>
  SOFTFUSE_INLINE static MatrixView dense(T* data, int64_t rows, int64_t columns, int64_t pitch) {
    return {reinterpret_cast<std::byte*>(data), dtype_of<T>(), rows, columns, pitch, 1};
  }

  [[nodiscard]] SOFTFUSE_INLINE MatrixView moved(int64_t elements) const {
    MatrixView result = *this;
    result.data += elements * size_of(dtype);
    return result;
  }

  // What the matrix has of these rows and columns.
  [[nodiscard]] SOFTFUSE_INLINE MatrixView cut(Span of_rows, Span of_columns) const {
    MatrixView result = moved(of_rows.first * row_step + of_columns.first * column_step);
    result.rows = clamped(rows - of_rows.first, 0, of_rows.size());
    result.columns = clamped(columns - of_columns.first, 0, of_columns.size());
    return result;
  }

  // The same, for some that it is known to have.
  [[nodiscard]] SOFTFUSE_INLINE MatrixView rows_from(int64_t first, int count) const {
    return {moved(first * row_step).data, dtype, count, columns, row_step, column_step};
  }
  [[nodiscard]] SOFTFUSE_INLINE MatrixView columns_from(int64_t first, int count) const {
    return transposed().rows_from(first, count).transposed();
  }

  [[nodiscard]] SOFTFUSE_INLINE MatrixView transposed() const {
    return {data, dtype, columns, rows, column_step, row_step};
  }

  // Its columns are contiguous, and its rows are not.
  [[nodiscard]] SOFTFUSE_INLINE bool is_transposed() const {
    return row_step == 1 && column_step != 1;
  }

  // For a fragment's loads and stores, whose row offset is then row * row_step.
  [[nodiscard]] SOFTFUSE_INLINE Matrix as_matrix() const {
    return {{.data = data, .dtype = dtype}, {{column_step}}};
  }
};

// A matrix for each position of a batch.
struct BatchedView {
  MatrixView first{};
  Strides strides{};

  [[nodiscard]] SOFTFUSE_INLINE MatrixView at(const Extent& batch, int64_t position) const {
    return first.moved(offset_of(batch, strides, position));
  }
};

// The tile that a backend's kernel takes at once.
struct Tiling {
  int rows = 1;
  int keys = 1;
  int columns = 1;
  int64_t slots = 1;  // Work tiles that run side by side. It does not depend on the thread count.
  bool takes_both = false;      // One mainloop makes the gradients of both operands.
  bool needs_terms = true;      // A gradient reads its rows' terms.
  bool finds_residues = false;  // It takes them out of those terms itself.

  // Into how many parts to split each of `work_tiles`, which take `steps` tiles, so that they fill
  // their waves of slots. Each part needs `part_bytes` of scratch memory.
  [[nodiscard]] int64_t parts_for(int64_t work_tiles, int64_t steps, int64_t part_bytes) const {
    constexpr int64_t kMostBytes = 32 << 20;
    return parts_up_to(kMostBytes / (part_bytes + 1), work_tiles, steps);
  }

  static constexpr int kMostWaves = 4;

  [[nodiscard]] SOFTFUSE_INLINE int64_t parts_up_to(int64_t most, int64_t work_tiles,
                                                    int64_t steps) const {
    constexpr int64_t kStepsToStart = 8;  // What a part costs beside its own.
    const auto time = [&](int64_t parts) {
      return ceil_div(work_tiles * parts, slots) * (ceil_div(steps, parts) + kStepsToStart) +
             (parts > 1 ? kStepsToStart : 0);
    };
    most = clamped(most, 1, steps / kStepsToStart + 1);
    int64_t best = 1;
    for (int64_t waves = 1; waves <= kMostWaves && work_tiles > 0; ++waves) {
      const int64_t parts = clamped(waves * slots / work_tiles, 1, most);
      if (time(parts) < time(best)) best = parts;
    }
    return best;
  }
};

// The `index`th stretch of `size`.
SOFTFUSE_INLINE Span tile_span(int64_t index, int64_t size) {
  return {.first = index * size, .last = (index + 1) * size};
}

// One of `parts` nearly equal shares.
SOFTFUSE_INLINE Span share_of(Span whole, int64_t part, int64_t parts) {
  if (parts == 1) return whole;
  const int64_t size = ceil_div(whole.size(), parts);
  return overlap(whole, {whole.first + part * size, whole.first + (part + 1) * size});
}

// A share of whole tiles, which lie end to end from `origin`. It starts at the edge of one.
SOFTFUSE_INLINE Span share_in_tiles(Span whole, int tile, int64_t part, int64_t parts,
                                    int64_t origin = 0) {
  if (whole.size() == 0) return {};
  const Span tiles{(whole.first - origin) / tile, ceil_div(whole.last - origin, tile)};
  const Span own = share_of(tiles, part, parts);
  const int64_t first = origin + own.first * tile;
  return {.first = first, .last = clamped(whole.last, first, origin + own.last * tile)};
}

// The least span that has both.
SOFTFUSE_INLINE Span hull(Span a, Span b) {
  if (a.size() == 0 || b.size() == 0) return a.size() == 0 ? b : a;
  return {.first = a.first < b.first ? a.first : b.first,
          .last = a.last > b.last ? a.last : b.last};
}

// Removes a number's lowest digit, in the given base, and returns it. A GPU divides 32-bit numbers
// several times as fast as wider ones.
SOFTFUSE_INLINE int64_t take_digit(int64_t& number, int64_t base) {
  if (base == 1) return 0;
  const int64_t whole = number;
  number = (whole | base) >> 32 == 0
               ? static_cast<std::uint32_t>(whole) / static_cast<std::uint32_t>(base)
               : whole / base;
  return whole - number * base;
}

}  // namespace softfuse
