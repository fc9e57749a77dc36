// Attention is softmax(a) times v, where each tile of `a` is made from q and k as it is needed.
#pragma once

#include "core/attention/packing.h"
#include "core/matmul/gradient.h"

namespace softfuse {

// A problem of softmax_matmul whose `a` has a shape and no memory.
template <class Problem>
struct Attending : Problem {
  BatchedView q{};
  BatchedView k{};
  Operand sinks{};
  Packing packing{};
  int64_t queries = 0;  // Of one head. A matrix may have those of several.
  int64_t key_heads = 1;
  int64_t group = 1;                      // Heads that share each of those.
  bool has_one_axis_of_sequences = true;  // Or none.
  bool is_invariant = false;  // Nothing that sets a row's bits may follow from other sequences.

  [[nodiscard]] SOFTFUSE_INLINE int64_t depth() const { return q.first.columns; }

  // Whether keys past those that any row sees are likely to be unwritten memory.
  [[nodiscard]] SOFTFUSE_INLINE bool has_padding() const {
    return this->masking.lengths.present() || packing.present();
  }

  // Like any score, it fits a state's max exactly.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real sink(int64_t row) const {
    // Bad offsets could leave out a row that sees keys.
    if (packing.present() && this->visible_keys.of(row).size() == 0 && packing.leaves_out(row)) {
      return -kInfinity<Real>;
    }
    const double given = sinks.read(this->rows, row);
    if (!this->wide_scorer.rounds()) return static_cast<Real>(given);
    return static_cast<float>(std::isinf(given) ? given : clamped(given, -FLT_MAX, FLT_MAX));
  }
};

SOFTFUSE_INLINE MatrixView row_of(const MatrixView& matrix, int64_t key) {
  return matrix.rows_from(key, 1);
}

struct AttentionProblem : Attending<MatmulProblem> {
  [[nodiscard]] SOFTFUSE_INLINE MatrixView k_of(const MatmulWorkTile& work_tile) const {
    return k.at(batch, work_tile.matrix);
  }
  [[nodiscard]] SOFTFUSE_INLINE MatrixView v_of(const MatmulWorkTile& work_tile) const {
    return v.at(batch, work_tile.matrix);
  }

  // Only a cache has scales.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE static Real k_scale_of(const MatmulWorkTile& /*work_tile*/,
                                                       int64_t /*row*/) {
    return 1;
  }
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE static Real v_scale_of(const MatmulWorkTile& /*work_tile*/,
                                                       int64_t /*row*/) {
    return 1;
  }

  // By a bad value among its options.
  [[nodiscard]] SOFTFUSE_INLINE bool is_spoiled(int64_t row) const {
    return visible_keys.is_spoiled(row);
  }

  // A sink comes last, so that the keys' weights are not small beside it while they are rounded.
  [[nodiscard]] SOFTFUSE_INLINE bool ends_with_sink(const MatmulWorkTile& work_tile) const {
    return sinks.present() && work_tile.part == 0;
  }
};

// What a mainloop over the tiles of scores adds up. With g their gradient and p their
// probabilities:
enum class Side : std::uint8_t {
  kScores,   // g, as in a ScoreGradientProblem
  kQueries,  // g times k
  kKeys,     // g transposed times q
  kValues,   // p transposed times upstream
  kKeysAndValues,
  kAll  // Those two and the queries', of which any may be unwanted. The CPU lacks it.
};

struct AttentionGradientProblem : Attending<ScoreGradientProblem> {
  Side side = Side::kScores;
  Fold value_fold{};  // From kKeysAndValues on, beside the keys' `fold`.
  Fold query_fold{};  // For kAll.
  bool lengths_vary_by_query = false;

  // A work tile has some keys, and loops over their rows.
  [[nodiscard]] SOFTFUSE_INLINE bool loops_over_rows() const { return side >= Side::kKeys; }
  [[nodiscard]] SOFTFUSE_INLINE bool wants_values() const { return side >= Side::kValues; }
  [[nodiscard]] SOFTFUSE_INLINE bool wants_scores() const { return side != Side::kValues; }
  [[nodiscard]] SOFTFUSE_INLINE bool wants_queries() const { return query_fold.is_wanted; }
  [[nodiscard]] SOFTFUSE_INLINE bool may_meet_hidden_keys() const {
    return side == Side::kQueries && masking.given;
  }

  // Backends are templates over a problem, so these extend its base's without being virtual.
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
  [[nodiscard]] SOFTFUSE_INLINE int64_t visits() const {
    if (side == Side::kScores) return ScoreGradientProblem::visits();
    return fold.summed.count * (loops_over_rows() ? row_tiles : key_tiles);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t work_tiles() const {
    if (side == Side::kScores) return ScoreGradientProblem::work_tiles();
    return fold.kept.count * own_tiles() * own_panels() * fold.parts;
  }

  // Neighbours share a matrix. Under a causal band, its longest work tiles come first.
  [[nodiscard]] SOFTFUSE_INLINE FoldWorkTile work_tile(int64_t index) const {
    if (side == Side::kScores) return ScoreGradientProblem::work_tile(index);
    const Span columns = tile_span(take_digit(index, own_panels()), tiling.columns);
    const int64_t tile = take_digit(index, own_tiles());
    const int64_t part = take_digit(index, fold.parts);
    const Span own = loops_over_rows() ? tile_span(tile, tiling.keys)
                                       : tile_span(row_tiles - 1 - tile, tiling.rows);
    return {index, own, columns, share_of({0, visits()}, part, fold.parts),
            fold.out.at(fold.kept, index).moved(part).cut(own, columns)};
  }

  [[nodiscard]] SOFTFUSE_INLINE MatrixView value_target(int64_t index) const {
    const Span keys = tile_span(take_digit(index, key_tiles), tiling.keys);
    const int64_t part = take_digit(index, fold.parts);
    return value_fold.out.at(value_fold.kept, index).moved(part).cut(keys, {0, width()});
  }

  [[nodiscard]] SOFTFUSE_INLINE ScoreTile tile(const FoldWorkTile& work_tile, int64_t visit) const {
    if (side == Side::kScores) return ScoreGradientProblem::tile(work_tile, visit);
    const Span other = loops_over_rows() ? tile_span(take_digit(visit, row_tiles), tiling.rows)
                                         : tile_span(take_digit(visit, key_tiles), tiling.keys);
    return {.matrix = fold.matrix(work_tile.kept, visit),
            .rows = loops_over_rows() ? other : work_tile.rows,
            .keys = loops_over_rows() ? work_tile.rows : other};
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  // At least the rows of a matrix that see any of the keys.
  [[nodiscard]] SOFTFUSE_INLINE Span rows_seeing(int64_t matrix, Span keys) const {
    const Span all{0, height()};
    if (packing.present()) {
      const Span own = packing.queries_of({masking.start + keys.first, masking.start + keys.last});
      return overlap(all, own);
    }
    if ((lengths_vary_by_query && masking.lower_right) || height() == 0) return all;
    const int64_t last =
        lengths_vary_by_query ? masking.total : masking.length_of(rows, matrix * height());
    return overlap(all, masking.queries_seeing(keys, last));
  }

  // How many visits to skip at a hidden tile, whose rows see only `keys`. Without this, a narrow
  // window would still take a time that grows with the square of the tokens.
  [[nodiscard]] SOFTFUSE_INLINE int64_t hidden_visits(const ScoreTile& tile, Span keys) const {
    const bool along_keys = side == Side::kQueries || sums_keys;
    if (!along_keys && !loops_over_rows() && !sums_rows) return 1;
    const Span seen = along_keys ? keys : rows_seeing(tile.matrix, tile.keys);
    const int64_t first = along_keys ? tile.keys.first : tile.rows.first;
    const int size = along_keys ? tiling.keys : tiling.rows;
    if (seen.size() == 0 || first >= seen.last) {
      return (along_keys ? key_tiles : row_tiles) - first / size;
    }
    return seen.first - first >= size ? (seen.first - first) / size : 1;
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void differentiate(const SourceRow<Real>& row, const RowTerms<Real> with,
                                     const Fragment& fragment, const Real* scores,
                                     const Real* slopes, Real* gradients) const {
    // The temperature does not divide a sink, so the scores cannot count from their max.
    if constexpr (!Fragment::kOnlyX) {
      if (of == GradientOf::kTemperature && sinks.present()) {
        MatmulGradientSource::differentiate(GradientOf::kMask, row, with, fragment, scores, slopes,
                                            gradients);
        SOFTFUSE_UNROLL
        for (int i = 0; i < fragment.count(); ++i)
          gradients[i] = -weighted(gradients[i], scores[i]);
        return;
      }
    }
    MatmulGradientSource::differentiate(of, row, with, fragment, scores, slopes, gradients);
  }

 private:
  [[nodiscard]] SOFTFUSE_INLINE int64_t own_tiles() const {
    return loops_over_rows() ? key_tiles : row_tiles;
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t own_panels() const {
    if (side >= Side::kKeysAndValues) return 1;
    return ceil_div(side == Side::kValues ? width() : depth(), tiling.columns);
  }
};

// Each row's term of its sink's gradient, or else the sink's term of its residue.
struct SinkMap : Attending<MatmulGradientSource> {
  StateOperand state{};
  double* gradient_terms = nullptr;
  double* residues = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  static int64_t cost() { return 64; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    if (wide) {
      keep<double>(row);
    } else {
      keep<float>(row);
    }
  }

 private:
  template <class Real>
  SOFTFUSE_INLINE void keep(int64_t row) const {
    const RowTerms<Real> with = terms<Real>(row);
    const double sum = state.sum.read(rows, row);
    const double probability = sum == 0 ? 0 : exp_below<double>(sink<Real>(row), with.max) / sum;
    if (residues != nullptr) {
      residues[row] += weighted(probability, double{with.offset} - with.of_state);
    } else if (probability == 1 && !std::isfinite(with.offset)) {
      // A row that sees no key may have any upstream but its state's.
      gradient_terms[row] = sum_upstream.present() ? sum_upstream.read(rows, row) : 0;
    } else {
      gradient_terms[row] = weighted(probability, double{with.offset});
    }
  }
};

}  // namespace softfuse
