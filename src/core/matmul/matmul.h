// softmax(a) times v: each row keeps a running state, and an accumulator that is rescaled with it.
#pragma once

#include <algorithm>

#include "core/matmul/block_mask.h"
#include "core/problems.h"
#include "core/product.h"

namespace softfuse {

// The state of a row whose keys come tile by tile. Weights are measured from a reference that
// follows the max only when it falls well behind. The accumulator is then seldom rescaled, and a
// slowly rising row cannot pile up the errors of many rescalings.
template <class Real>
struct RunningState {
  static constexpr Real kSlack = 4;  // Weights stay far inside float16's range.

  Real max = -kInfinity<Real>;
  Real reference = -kInfinity<Real>;
  Real sum = 0;
  Real excess = 0;  // Kahan's. On Hopper, a sum in double would wait for the tensor cores.

  SOFTFUSE_INLINE void add(Real weights) {
    const Real corrected = weights - excess;
    const Real next = sum + corrected;
    excess = (next - sum) - corrected;
    sum = next;
  }

  [[nodiscard]] SOFTFUSE_INLINE bool covers(Real score) const {
    return !(score - reference > kSlack);
  }

  // Takes in a tile's max, and returns the factor for all that was accumulated before.
  SOFTFUSE_INLINE Real update_max(Real tile_max) {
    max = max_or_nan(max, tile_max);
    if (covers(tile_max)) return 1;
    const Real rescale = exp_below(reference, tile_max);
    reference = tile_max;
    sum *= rescale;
    excess *= rescale;
    return rescale;
  }

  // Makes the max the reference, after the last tile. Returns the factor as update_max() does.
  SOFTFUSE_INLINE Real measure_from_max() {
    const Real rescale = reference == max ? 1 : exp_below(reference, max);
    reference = max;
    sum *= rescale;
    return rescale;
  }

  // update_max() for a score that has no value. Of threads that share a row, one `counts` it.
  SOFTFUSE_INLINE Real add_sink(Real score, bool counts = true) {
    const Real rescale = update_max(score);
    // Even adding 0 could move the sum's last bit, by the excess.
    if (counts && score != -kInfinity<Real>) add(exp_below(score, shift()));
    return rescale;
  }

  [[nodiscard]] SOFTFUSE_INLINE Real shift() const { return shift_for(reference); }

  [[nodiscard]] SOFTFUSE_INLINE State<Real> state() const {
    if (reference == max) return State<Real>::from(max, sum);
    return State<Real>::from(max, static_cast<Real>(sum * exp_below<double>(reference, max)));
  }
};

// Zeroes the values of a fragment's dropped entries.
SOFTFUSE_EITHER_SIDE
template <class Real, class Fragment>
SOFTFUSE_INLINE void drop_unscaled(const RowDropout& dropout, const Fragment& fragment,
                                   Real* values) {
  SOFTFUSE_UNROLL
  for (int at = 0; at < fragment.count(); at += Fragment::kAdjacent) {
    dropout.for_each(fragment.entry(at), clamped(fragment.count() - at, 0, Fragment::kAdjacent),
                     [&](int i, bool dropped) { values[at + i] = dropped ? 0 : values[at + i]; });
  }
}

// The keys that each row sees, where that takes a search. Rows `count` apart see the same.
struct VisibleKeys {
  Span* spans = nullptr;
  int64_t count = 0;

  // Of a row with a bad value among its options.
  SOFTFUSE_INLINE static Span spoiled() { return {-1, -1}; }

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return count > 0; }
  [[nodiscard]] SOFTFUSE_INLINE Span of(int64_t row) const {
    const Span span = spans[take_digit(row, count)];
    return span.first < 0 ? Span{} : span;
  }
  [[nodiscard]] SOFTFUSE_INLINE bool is_spoiled(int64_t row) const {
    return present() && spans[take_digit(row, count)].first < 0;
  }
};

// What the forward and backward passes share. Row `batch * height + i` of the source is row i of
// that matrix of `a`.
struct MatmulSource : ScoreSource {
  static constexpr int64_t kPlainLength = 1 << 30;  // Plain kernels count keys in an int.

  Extent batch{};
  BatchedView a{};
  BatchedView v{};
  VisibleKeys visible_keys{};
  BlockMask block_mask{};
  bool tf32 = false;
  Tiling tiling{};
  int64_t row_tiles = 0;
  int64_t key_tiles = 0;
  int64_t panels = 0;  // Of columns.

  [[nodiscard]] SOFTFUSE_INLINE int64_t height() const { return a.first.rows; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t width() const { return v.first.columns; }

  [[nodiscard]] SOFTFUSE_INLINE Span visible(int64_t row) const {
    return visible_keys.present() ? visible_keys.of(row) : masking.visible(rows, row, length());
  }

  template <class Real>
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): callers know the problem's type.
  [[nodiscard]] SOFTFUSE_INLINE SourceRow<Real> row(int64_t index) const {
    SourceRow<Real> own = ScoreSource::row<Real>(index);
    if (visible_keys.present()) own.visible = visible_keys.of(index);
    return own;
  }

  void set_tiling(const Tiling& chosen) {
    tiling = chosen;
    row_tiles = ceil_div(height(), tiling.rows);
    key_tiles = ceil_div(length(), tiling.keys);
    panels = std::max<int64_t>(ceil_div(width(), tiling.columns), 1);
  }

  // No option but those that are the same for every entry, or hide a range.
  [[nodiscard]] bool is_plain() const {
    return !wide && length() < kPlainLength && !masking.mask.present() && !temperature.present() &&
           !dropout.active && !narrow_scorer.caps();
  }

  // Each row's visible keys begin and end no earlier than those of the row above.
  [[nodiscard]] SOFTFUSE_INLINE bool has_moving_band() const {
    return masking.banded && !masking.lengths.present() && !visible_keys.present() &&
           masking.queries == height();
  }

  // The keys that any of these rows of a matrix see, or only every `step`th of them.
  [[nodiscard]] SOFTFUSE_INLINE Span keys_of(int64_t matrix, Span of_rows, int step = 1) const {
    if (!masking.narrows()) return {.first = 0, .last = length()};
    Span keys{};
    for (int64_t i = of_rows.first; i < of_rows.last && i < height(); i += step) {
      keys = hull(keys, visible(matrix * height() + i));
    }
    return keys;
  }
};

// A tile of rows, a panel of columns, and a part of the keys.
struct MatmulWorkTile {
  int64_t matrix;
  Span rows;
  Span columns;
  int64_t part;
  int64_t sequence = 0;  // Where tiles of packed rows end with their sequences.
};

// The slots that hold the partial results of a row.
struct RowParts {
  static constexpr int64_t kUnsplit = -1;  // As a slot, for a row that has only its final result.

  int64_t first;
  int64_t step;
  int count;

  [[nodiscard]] SOFTFUSE_INLINE int64_t slot(int64_t part) const { return first + part * step; }
};

struct MatmulProblem : MatmulSource {
  static constexpr int kPartialAlignment = 8;  // So that a GPU's fragments are whole.

  BatchedView out{};
  StateOperand state{};
  float plain_factor = 1;  // Scale over temperature.
  int64_t parts = 1;
  // A slot for each part of a row that has several, in the arithmetic type.
  void* partial_outs = nullptr;
  void* partial_states = nullptr;

  static bool may_split() { return true; }

  [[nodiscard]] SOFTFUSE_INLINE int64_t work_tiles() const {
    return batch.count * row_tiles * panels * parts;
  }

  // Neighbours share their rows of `a`, and then their `v`. Under a band, later rows see more keys:
  // they come first in each group of matrices, so that short work tiles fill the gaps at the end. A
  // group also shares the rows of a mask.
  [[nodiscard]] SOFTFUSE_INLINE MatmulWorkTile work_tile(int64_t index) const {
    const int64_t panel = take_digit(index, panels);
    const int64_t part = take_digit(index, parts);
    int64_t group = 1;
    if (masking.banded || masking.mask.present()) {
      group = 4 * tiling.slots + row_tiles;
      take_digit(group, row_tiles);
    }
    // The first group is the one that may be short, since the last has the gaps to fill.
    int64_t count = batch.count - 1;
    const int64_t missing = group - 1 - take_digit(count, group);
    const bool is_first = index < (group - missing) * row_tiles;
    if (!is_first) index += missing * row_tiles;
    int64_t within = take_digit(index, group * row_tiles);
    const int64_t first = is_first ? 0 : index * group - missing;
    const int64_t matrix = first + take_digit(within, is_first ? group - missing : group);
    return {.matrix = matrix,
            .rows = tile_span(row_tiles - 1 - within, tiling.rows),
            .columns = tile_span(panel, tiling.columns),
            .part = part};
  }

  // A work tile's share of the keys that its rows see. It starts at the edge of a tile.
  [[nodiscard]] SOFTFUSE_INLINE Span keys_for(const MatmulWorkTile& work_tile, Span seen,
                                              int tile) const {
    return share_in_tiles(seen, tile, work_tile.part, parts);
  }

  [[nodiscard]] SOFTFUSE_INLINE RowParts parts_of(int64_t row) const {
    return {row, rows.count, static_cast<int>(parts)};
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t partial_pitch() const {
    return round_up(width(), kPartialAlignment);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE MatrixView target(const MatmulWorkTile& work_tile) const {
    if (parts == 1) return out.at(batch, work_tile.matrix).cut(work_tile.rows, work_tile.columns);
    Real* first = partial_out<Real>(parts_of(work_tile.matrix * height()).slot(work_tile.part));
    return MatrixView::dense(first, height(), width(), partial_pitch())
        .cut(work_tile.rows, work_tile.columns);
  }

  // Returns the factor that makes a row's accumulator its result. The caller that
  // `leads` also keeps the state.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real finish(const MatmulWorkTile& work_tile, int64_t row,
                                            RunningState<Real> running, bool leads) const {
    const int64_t index = work_tile.matrix * height() + row;
    const int64_t slot = parts > 1 ? parts_of(index).slot(work_tile.part) : RowParts::kUnsplit;
    return finish_row(index, slot, running, leads && work_tile.columns.first == 0);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real finish_row(int64_t index, int64_t slot,
                                                RunningState<Real> running, bool keeps) const {
    if (visible_keys.is_spoiled(index)) running.max = running.sum = kNaN<Real>;
    if (keeps && slot != RowParts::kUnsplit) {
      partial_state<Real>(slot) = running.state();
    } else if (keeps) {
      write_reduction(running.state(), rows, index, state, {});
    }
    return factor_for(running.sum, slot != RowParts::kUnsplit);
  }

  // As in softmax, a row of -inf is NaN unless there is a masking option.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real factor_for(Real sum, bool of_part = false) const {
    if (sum == 0) return of_part || masking.given || length() == 0 ? 0 : kNaN<Real>;
    return (of_part ? 1 : static_cast<Real>(dropout.scale)) / sum;
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t fragments(int fragment_size) const {
    return width() == 0 ? 1 : ceil_div(width(), fragment_size);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t merge_items(int fragment_size) const {
    return rows.count * fragments(fragment_size);
  }

  // Merges a fragment of one row's parts. This is the `lane`th of the `lanes` threads of `scope`.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment, class Scope>
  SOFTFUSE_INLINE void merge_parts(int64_t item, const Scope& scope, int lane, int lanes,
                                   bool leads) const {
    const int64_t first = take_digit(item, fragments(Fragment::kSize)) * Fragment::kSize;
    const int64_t row = item;
    const RowParts own_parts = parts_of(row);
    const int count = ceil_div(own_parts.count - lane, lanes);
    const auto slot_of = [&](int i) { return own_parts.slot(lane + i * lanes); };
    const auto state_of = [&](int i) { return partial_state<Real>(slot_of(i)); };
    const State<Real> whole = merge<Real>(scope, count, state_of);
    if (leads && first == 0) write_reduction(whole, rows, row, state, {});
    if (width() == 0) return;

    const Extent one_axis;
    const Fragment fragment(one_axis, first,
                            static_cast<int>(clamped(width() - first, 0, Fragment::kSize)));
    // The weights are normalised first, or large values would overflow their sum.
    const Real factor = factor_for(total(whole.sum));
    Real sums[Fragment::kSize] = {};
    for (int i = 0; i < count; ++i) {
      const Real weight = total(rescaled(state_of(i), whole.max)) * factor;
      const auto* own = static_cast<const Real*>(
          __builtin_assume_aligned(partial_out<Real>(slot_of(i)) + first, 16));
      SOFTFUSE_UNROLL
      for (int j = 0; j < fragment.count(); ++j) sums[j] += weight * own[j];
    }
    SOFTFUSE_UNROLL
    for (int j = 0; j < fragment.count(); ++j) sums[j] = scope.sum(sums[j]);
    const int64_t within = take_digit(item, height());
    const MatrixView result = out.at(batch, item);
    if (leads) fragment.store(result.as_matrix(), within * result.row_step, sums);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real* partial_out(int64_t slot) const {
    return static_cast<Real*>(partial_outs) + slot * partial_pitch();
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE State<Real>& partial_state(int64_t slot) const {
    return static_cast<State<Real>*>(partial_states)[slot];
  }
};

}  // namespace softfuse
