// How many rows a step has to work on, where only the device knows.
#pragma once

#include "core/numbers.h"

namespace softfuse {

// Of a tile of rows in an order that has the counted ones first.
struct LiveRows {
  // Products take whole steps of so many. The ignored rows that fill the last one hold zeros.
  static constexpr int kUnit = 64;

  const int* counted = nullptr;  // Among all rows. Without it, every row is live.
  int64_t first = 0;             // The tile's place in the order.

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return counted != nullptr; }
  [[nodiscard]] SOFTFUSE_INLINE bool counts(int64_t place) const {
    return first + place < *counted;
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t among(int64_t rows) const {
    if (!present()) return rows;
    return clamped(round_up(clamped(*counted - first, 0, rows), kUnit), 0, rows);
  }
};

// A linear loss takes its counted rows first, and stops there. Scratch memory is then indexed by a
// row's *place* in that order, and the caller's arrays by the row itself.
struct RowOrder {
  const int* rows = nullptr;  // At each place. Without them, places are rows.
  LiveRows live{};

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return rows != nullptr; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t row_at(int64_t place) const {
    return present() ? rows[live.first + place] : place;
  }
  [[nodiscard]] RowOrder from(int64_t first) const { return {rows, {live.counted, first}}; }
};

}  // namespace softfuse
