// Keys and values that lie in pages. To the kernels each sequence has as many keys as its row of
// the table has room for, and its length hides the rest.
#pragma once

#include "core/attention/attention.h"

namespace softfuse {

// The pages of k or of v.
struct PagePool {
  static constexpr int64_t kMostKeys = 1 << 30;  // Of a sequence. A GPU divides 32 bits faster.

  int64_t count = 0;
  std::uint32_t size = 1;  // Slots in a page.
  int64_t page_step = 0;
  int64_t slot_step = 0;

  [[nodiscard]] SOFTFUSE_INLINE bool has(int64_t page) const { return page >= 0 && page < count; }
};

// One head of one sequence.
struct PagedMatrix {
  MatrixView first_slot;
  PagePool pool;
  MatrixView table;  // One row.

  [[nodiscard]] SOFTFUSE_INLINE int64_t page_at(int64_t entry) const {
    return table.as_matrix().integer_at(entry * table.column_step);
  }

  // A bad page number is never followed: its keys have no rows and no columns.
  [[nodiscard]] SOFTFUSE_INLINE MatrixView row(int64_t key) const {
    const std::uint32_t entry = static_cast<std::uint32_t>(key) / pool.size;
    const std::uint32_t slot = static_cast<std::uint32_t>(key) - entry * pool.size;
    const int64_t page = page_at(entry);
    const bool is_good = pool.has(page);
    MatrixView own =
        first_slot.moved((is_good ? page : 0) * pool.page_step + slot * pool.slot_step);
    own.rows = is_good ? 1 : 0;
    own.columns = is_good ? own.columns : 0;
    return own;
  }

  [[nodiscard]] SOFTFUSE_INLINE PagedMatrix with_columns(Span columns) const {
    return {first_slot.cut({0, 1}, columns), pool, table};
  }
};

SOFTFUSE_INLINE MatrixView row_of(const PagedMatrix& matrix, int64_t key) {
  return matrix.row(key);
}

// Its `k` and `v` are the first slot of the first page.
struct PagedProblem : AttentionProblem {
  BatchedView table{};
  PagePool key_pool{};
  PagePool value_pool{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t key_length(int64_t row) const {
    return masking.lengths.integer_at(masking.lengths.offset(rows, row));
  }
  [[nodiscard]] SOFTFUSE_INLINE bool has_room_for(int64_t keys) const {
    return keys >= 0 && keys <= masking.total;
  }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): callers know the problem's type.
  [[nodiscard]] SOFTFUSE_INLINE PagedMatrix k_of(int64_t matrix) const {
    return {k.at(batch, matrix), key_pool, table.at(batch, matrix)};
  }
  [[nodiscard]] SOFTFUSE_INLINE PagedMatrix v_of(int64_t matrix) const {
    return {v.at(batch, matrix), value_pool, table.at(batch, matrix)};
  }

  // A bad length reaches its rows as a sink of NaN, since they may see no key.
  [[nodiscard]] SOFTFUSE_INLINE static bool ends_with_sink(const MatmulWorkTile& work_tile) {
    return work_tile.part == 0;
  }
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real sink(int64_t row) const {
    if (!has_room_for(key_length(row))) return kNaN<Real>;
    return sinks.present() ? AttentionProblem::sink<Real>(row) : -kInfinity<Real>;
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

}  // namespace softfuse
