// Keys and values that lie in pages. To the kernels each sequence has as many keys as its row of
// the table has room for, and its length hides the rest. Without a table, a matrix is one page.
#pragma once

#include "core/attention/attention.h"
#include "core/attention/cache.h"

namespace softfuse {

// The pages of k or of v.
struct PagePool {
  static constexpr int64_t kMostKeys = 1 << 30;  // Of a sequence. A GPU divides 32 bits faster.

  int64_t count = 0;
  std::uint32_t size = 1;  // Slots in a page.
  int64_t page_step = 0;
  int64_t slot_step = 0;

  static PagePool of_dense(const MatrixView& keys) { return {1, kMostKeys, 0, keys.row_step}; }

  [[nodiscard]] SOFTFUSE_INLINE bool has(int64_t page) const { return page >= 0 && page < count; }
};

// Where a key lies.
struct Slot {
  int64_t page;
  std::uint32_t place;
};

// One head of one sequence.
struct PagedMatrix {
  MatrixView first_slot;
  PagePool pool;
  MatrixView table;  // One row.

  [[nodiscard]] SOFTFUSE_INLINE int64_t page_at(int64_t entry) const {
    return table.data == nullptr ? 0 : table.as_matrix().integer_at(entry * table.column_step);
  }

  [[nodiscard]] SOFTFUSE_INLINE Slot slot_of(int64_t key) const {
    const std::uint32_t entry = static_cast<std::uint32_t>(key) / pool.size;
    return {page_at(entry), static_cast<std::uint32_t>(key) - entry * pool.size};
  }

  // A bad page number is never followed: its keys have no rows and no columns.
  [[nodiscard]] SOFTFUSE_INLINE MatrixView row(int64_t key) const {
    const Slot slot = slot_of(key);
    const bool is_good = pool.has(slot.page);
    MatrixView own =
        first_slot.moved((is_good ? slot.page : 0) * pool.page_step + slot.place * pool.slot_step);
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

// Some packed queries of one sequence. An empty one ends a list.
struct RowTile {
  int64_t sequence;
  Span tokens;
};

// The forward pass over a cache. Its `k` and `v` begin at the first slot of the first page. Packed
// queries are cut into tiles where their sequences end, by a list that the backend makes. The
// padding before the first sequence and after the last counts as two more.
struct PagedProblem : AttentionProblem {
  BatchedView table{};
  int64_t table_step = 0;  // From one packed sequence to the next.
  PagePool key_pool{};
  PagePool value_pool{};
  CacheScale k_scale{};
  CacheScale v_scale{};
  RowTile* listed_tiles = nullptr;  // `row_tiles` of them.

  void view_as_one_page() {
    key_pool = PagePool::of_dense(k.first);
    value_pool = PagePool::of_dense(v.first);
  }

  [[nodiscard]] SOFTFUSE_INLINE bool has_table() const { return table.first.data != nullptr; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t heads() const { return key_heads * group; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t sequences() const {
    return packing.present() ? packing.sequences() : rows.count / (heads() * queries);
  }

  // For packed sequences of at least so many queries.
  [[nodiscard]] int64_t most_row_tiles(int64_t fewest) const {
    return queries / tiling.rows + std::min(sequences() + 2, queries / fewest);
  }

  // Later rows see more keys under a causal band, so they come first.
  SOFTFUSE_INLINE void list_tiles(int64_t sequence, Span tokens, RowTile* list) const {
    for (int64_t i = ceil_div(tokens.size(), tiling.rows); i-- > 0; ++list) {
      const int64_t first = tokens.first + i * tiling.rows;
      *list = {sequence, overlap(tokens, {first, first + tiling.rows})};
    }
  }

  // Tiles of keys begin with their sequence, wherever in a packed array that lies.
  [[nodiscard]] SOFTFUSE_INLINE int64_t origin_of(int64_t sequence, Span seen) const {
    if (!packing.present() || seen.size() == 0) return 0;
    return clamped(packing.keys_of(sequence).first - masking.start, 0, seen.first);
  }

  // Dense keys take any length.
  [[nodiscard]] SOFTFUSE_INLINE bool is_bad_length(int64_t keys) const {
    return has_table() && (keys < 0 || keys > masking.total);
  }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): callers know the problem's type.
  [[nodiscard]] bool may_split() const { return !is_invariant && !packing.present(); }

  void set_tiling(const Tiling& chosen) {
    AttentionProblem::set_tiling(chosen);
    if (packing.present()) row_tiles = most_row_tiles(1);
  }

  [[nodiscard]] SOFTFUSE_INLINE MatmulWorkTile work_tile(int64_t index) const {
    if (!packing.present()) return AttentionProblem::work_tile(index);
    const Span columns = tile_span(take_digit(index, panels), tiling.columns);
    const int64_t matrix = take_digit(index, batch.count);
    return {matrix, listed_tiles[index].tokens, columns, 0, listed_tiles[index].sequence};
  }

  [[nodiscard]] SOFTFUSE_INLINE Span keys_for(const MatmulWorkTile& work_tile, Span seen,
                                              int tile) const {
    return share_in_tiles(seen, tile, work_tile.part, parts, origin_of(work_tile.sequence, seen));
  }

  [[nodiscard]] SOFTFUSE_INLINE PagedMatrix k_of(const MatmulWorkTile& work_tile) const {
    return {k.at(batch, work_tile.matrix), key_pool, table_of(work_tile)};
  }
  [[nodiscard]] SOFTFUSE_INLINE PagedMatrix v_of(const MatmulWorkTile& work_tile) const {
    return {v.at(batch, work_tile.matrix), value_pool, table_of(work_tile)};
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real k_scale_of(const MatmulWorkTile& work_tile,
                                                int64_t row) const {
    return scale_of<Real>(k_scale, work_tile.sequence, row);
  }
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real v_scale_of(const MatmulWorkTile& work_tile,
                                                int64_t row) const {
    return scale_of<Real>(v_scale, work_tile.sequence, row);
  }

  [[nodiscard]] SOFTFUSE_INLINE bool is_spoiled(int64_t row) const {
    const Operand& lengths = masking.lengths;
    return AttentionProblem::is_spoiled(row) ||
           (lengths.present() && is_bad_length(lengths.integer_at(lengths.offset(rows, row))));
  }

  // A bad length reaches its rows as a sink of NaN, since they may see no key.
  [[nodiscard]] SOFTFUSE_INLINE static bool ends_with_sink(const MatmulWorkTile& work_tile) {
    return work_tile.part == 0;
  }
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real sink(int64_t row) const {
    if (is_spoiled(row)) return kNaN<Real>;
    return sinks.present() ? AttentionProblem::sink<Real>(row) : -kInfinity<Real>;
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real finish(const MatmulWorkTile& work_tile, int64_t row,
                                            RunningState<Real> running, bool leads) const {
    return weighted(
        AttentionProblem::finish(work_tile, row, running, leads),
        v_scale_of<Real>(work_tile, work_tile.matrix * height() + smaller(row, height() - 1)));
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  // Of the row with this index, in a work tile of that sequence.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real scale_of(const CacheScale& scale, int64_t packed_sequence,
                                              int64_t row) const {
    if (!scale.changes()) return 1;
    take_digit(row, queries * group);
    const int64_t key_head = take_digit(row, key_heads);
    return static_cast<Real>(scale.at(packing.present() ? packed_sequence : row, key_head));
  }

  [[nodiscard]] SOFTFUSE_INLINE MatrixView table_of(const MatmulWorkTile& work_tile) const {
    return table.at(batch, work_tile.matrix).moved(work_tile.sequence * table_step);
  }
};

template <class Problem>
inline constexpr bool kIsPaged = std::is_same_v<Problem, PagedProblem>;

}  // namespace softfuse
