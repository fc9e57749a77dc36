// Which entries of a row are hidden.
#pragma once

#include "core/layout.h"

namespace softfuse {

struct Masking {
  // Wider than any row, and still safe to add to a position.
  static constexpr int64_t kOpen = int64_t{1} << 61;

  bool given = false;   // Any masking option.
  bool banded = false;  // causal or window.
  bool lower_right = false;
  Matrix mask{};
  Operand lengths{};
  Strides query{};  // Gives a row's index along the queries' axis.
  int64_t queries = 0;
  int64_t left = kOpen;
  int64_t right = kOpen;
  int64_t start = 0;  // Of the entries in their whole row...
  int64_t total = 0;  // ...which is this long.

  // Whether visible() can be less than a row.
  [[nodiscard]] SOFTFUSE_INLINE bool narrows() const { return banded || lengths.present(); }

  [[nodiscard]] SOFTFUSE_INLINE bool adds() const { return mask.present() && is_float(mask.dtype); }

  // What `lengths` leaves of a whole row.
  [[nodiscard]] SOFTFUSE_INLINE int64_t length_of(const Extent& rows, int64_t row) const {
    if (!lengths.present()) return total;
    return clamped(lengths.integer_at(lengths.offset(rows, row)), 0, total);
  }

  // What lengths, causal and window leave of a row's `length` entries.
  [[nodiscard]] SOFTFUSE_INLINE Span visible(const Extent& rows, int64_t row,
                                             int64_t length) const {
    if (!narrows()) return {.first = 0, .last = length};
    return visible_to(banded ? offset_of(rows, query, row) : 0, length_of(rows, row), length);
  }

  // The same from a row's index along the queries' axis, and its length_of().
  [[nodiscard]] SOFTFUSE_INLINE Span visible_to(int64_t own, int64_t last, int64_t length) const {
    int64_t first = 0;
    if (banded) {
      const int64_t diagonal = own + (lower_right ? last - queries : 0);
      first = diagonal - left;
      last = clamped(diagonal + right + 1, 0, last);
    }
    first = clamped(first - start, 0, length);
    return {.first = first, .last = clamped(last - start, first, length)};
  }

  // At least the queries that see any of these entries, if `lengths` ends all rows at `last`.
  [[nodiscard]] SOFTFUSE_INLINE Span queries_seeing(Span entries, int64_t last) const {
    if (start + entries.first >= last) return {};
    if (!banded) return {.first = 0, .last = kOpen};
    const int64_t to_diagonal = start - (lower_right ? last - queries : 0);
    return {.first = entries.first + to_diagonal - right,
            .last = entries.last + to_diagonal + left};
  }
};

}  // namespace softfuse
