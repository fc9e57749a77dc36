// Scores from a product: tiles of x times the transpose of a weight, and what becomes of them.
#pragma once

#include <algorithm>

#include "core/blend.h"
#include "core/live_rows.h"
#include "core/problems.h"
#include "core/product.h"
#include "core/topk/topk.h"

namespace softfuse {

// A tile of rows, a *chunk* of their classes, and a part of the features.
struct LinearWorkTile {
  Span rows;
  Span classes;
  Span features;
  int64_t chunk;
  int64_t part;
};

inline constexpr int kLongestChunk = 1 << 30;

struct Logits {
  MatrixView x{};
  MatrixView weight{};
  Matrix bias{};  // It and the residual count in the first part.
  Matrix residual{};
  bool tf32 = false;
  bool is_invariant = false;    // The order of a logit's sum may not follow from the rows.
  LiveRows live{};              // Of x, or with...
  bool sums_live_rows = false;  // ...this, of the features.

  Tiling tiling{};  // Its keys are features, and its columns the classes of a chunk.
  int64_t row_tiles = 0;
  int64_t chunks = 0;
  int64_t parts = 1;
  int64_t group = 1;  // Tiles of rows that stay in cache while the whole weight passes by.

  [[nodiscard]] SOFTFUSE_INLINE int64_t height() const { return x.rows; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t features() const { return x.columns; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t classes() const { return weight.rows; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t work_tiles() const { return row_tiles * chunks * parts; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t steps() const { return ceil_div(features(), tiling.keys); }

  SOFTFUSE_INLINE void set_tiling(const Tiling& chosen) {
    constexpr int64_t kCachedBytes = 16 << 20;
    tiling = chosen;
    row_tiles = ceil_div(height(), tiling.rows);
    chunks = ceil_div(classes(), tiling.columns);
    const int64_t tile_bytes = int64_t{tiling.rows} * size_of(x.dtype) * features();
    const int64_t groups =
        ceil_div(row_tiles, std::max<int64_t>(kCachedBytes / std::max<int64_t>(tile_bytes, 1), 1));
    group = ceil_div(row_tiles, std::max<int64_t>(groups, 1));
  }

  // For a kernel, since it reads the device's memory.
  [[nodiscard]] SOFTFUSE_INLINE Logits live_part() const {
    Logits part = *this;
    if (!live.present()) return part;
    if (sums_live_rows) {
      part.x.columns = part.weight.columns = live.among(features());
    } else {
      part.x.rows = live.among(height());
    }
    part.set_tiling(tiling);
    return part;
  }

  [[nodiscard]] SOFTFUSE_INLINE Span features_of(int64_t part, int64_t count) const {
    const Span own = share_of({0, steps()}, part, count);
    return overlap({0, features()}, {own.first * tiling.keys, own.last * tiling.keys});
  }

  // Neighbours share their chunk of the weight.
  [[nodiscard]] SOFTFUSE_INLINE LinearWorkTile work_tile(int64_t index) const {
    LinearWorkTile work_tile{
        .rows = {}, .classes = {0, classes()}, .features = {0, features()}, .chunk = 0, .part = 0};
    if (parts > 1) {
      work_tile.part = take_digit(index, parts);
      work_tile.features = features_of(work_tile.part, parts);
    }
    if (chunks > 1) {
      work_tile.chunk = take_digit(index, group * chunks);
      index *= group;
      index += take_digit(work_tile.chunk, clamped(row_tiles - index, 1, group));
      work_tile.classes = overlap(work_tile.classes, tile_span(work_tile.chunk, tiling.columns));
    }
    work_tile.rows = overlap({0, height()}, tile_span(index, tiling.rows));
    return work_tile;
  }
};

// Softmax or its logarithm. The source's own x is absent.
//
// A row of several chunks is written twice. Each chunk is first normalised by its own max alone,
// and leaves its state; a second pass then corrects it in place. The correction never cancels what
// was written, so a 16-bit result only rounds once more.
struct LinearProblem : RowProblem {
  Logits logits{};
  void* chunk_states = nullptr;  // Chunk after chunk within row after row, in the arithmetic type.

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE State<Real>* states_of(int64_t row) const {
    return static_cast<State<Real>*>(chunk_states) + row * logits.chunks;
  }

  // What a chunk's results are multiplied by or, as logarithms, increased by.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real correction(Real chunk_max, Normaliser<Real> whole) const {
    return logs() ? whole.log_probability(chunk_max)
                  : whole.probability(chunk_max) * static_cast<Real>(dropout.scale);
  }

  // As one multiply-add, so that the choice is made once for many results.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real corrected(Real result, Real correction) const {
    return std::fma(result, logs() ? 1 : correction, logs() ? correction : 0);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Normaliser<Real> normaliser(const State<Real>& whole) const {
    return Normaliser<Real>::of(settled(whole, masking.given), logs());
  }
};

// Of a layer's float32 logits in scratch memory, at a time.
inline constexpr int64_t kMostStoredLogits = 8 << 20;

struct LinearTopKProblem : TopKProblem {
  Logits logits{};

  // Whether some of its rows can be a problem of their own.
  [[nodiscard]] bool has_stripes() const { return rows.rank == 1 && !masking.banded; }
};

// The logits themselves, for the products of a backward pass.
struct ProductProblem {
  Logits logits{};
  bool wide = false;
  Extent rows{};
  Extent entries{};
  Matrix out{};
  Blend blend{};
  bool in_order = false;    // No sum is split, so a logit's bits do not depend on the others.
  double* terms = nullptr;  // With several parts, a dense result for each, for a SumMap.
  bool keeps_ties = false;  // Every class is summed in the same order.

  [[nodiscard]] bool may_split_sums() const { return !in_order && !logits.is_invariant; }
  // Among work tiles, whose terms are then added up.
  [[nodiscard]] bool may_have_parts() const { return rows.rank == 1 && may_split_sums(); }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void write(int64_t row, int64_t part, const Fragment& fragment,
                             Real* values) const {
    const int64_t offset = out.offset(rows, row);
    blend.apply(fragment, out, offset, part, values);
    if (logits.parts == 1) {
      fragment.store(out, offset, values);
      return;
    }
    double* own = terms + (part * rows.count + row) * entries.count;
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      if (fragment.holds(i)) own[fragment.entry(i)] = values[i];
    }
  }
};

}  // namespace softfuse
