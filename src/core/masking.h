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

  // What lengths, causal and window leave of a row's `length` entries.
  [[nodiscard]] SOFTFUSE_INLINE Span visible(const Extent& rows, int64_t row,
                                             int64_t length) const {
    if (!narrows()) return {.first = 0, .last = length};
    int64_t first = 0;
    int64_t last = total;
    if (lengths.present()) last = clamped(lengths.integer_at(lengths.offset(rows, row)), 0, total);
    if (banded) {
      const int64_t diagonal = offset_of(rows, query, row) + (lower_right ? last - queries : 0);
      first = diagonal - left;
      last = clamped(diagonal + right + 1, 0, last);
    }
    first = clamped(first - start, 0, length);
    return {.first = first, .last = clamped(last - start, first, length)};
  }

  // At least the queries that see any of these entries, if all have the `lengths` of `row`.
  [[nodiscard]] SOFTFUSE_INLINE Span queries_seeing(const Extent& rows, int64_t row,
                                                    Span entries) const {
    int64_t last = total;
    if (lengths.present()) last = clamped(lengths.integer_at(lengths.offset(rows, row)), 0, total);
    if (start + entries.first >= last) return {};
    if (!banded) return {.first = 0, .last = kOpen};
    const int64_t to_diagonal = start - (lower_right ? last - queries : 0);
    return {.first = entries.first + to_diagonal - right,
            .last = entries.last + to_diagonal + left};
  }
};

}  // namespace softfuse
