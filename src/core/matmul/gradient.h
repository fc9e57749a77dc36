// The backward pass of softmax(a) times v, which makes the probabilities again from the state.
//
// With p a probability after dropout and u = upstream times v transposed, v's gradient is p
// transposed times upstream, and a score's is p * u - probability * (upstream . out).
#pragma once

#include "core/matmul/matmul.h"
#include "core/totals.h"

namespace softfuse {

template <class Real>
struct alignas(16) RowTerms {
  Real max;
  Real inverse_sum;
  Real of_state;  // What the state's gradient adds to each score's, over its probability.
  Real offset;    // That, less upstream . out.

  // Its upstream may hold anything, and must not reach the values that it does not see.
  [[nodiscard]] SOFTFUSE_INLINE bool is_silent() const { return !(inverse_sum > 0); }

  // MatmulGradientSource::differentiate in half the instructions, for a row that hides nothing and
  // whose scale cannot overflow. The raw value becomes its probability, and u its gradient.
  SOFTFUSE_INLINE void differentiate_plainly(Real scale, Real& raw, Real& u) const {
    raw = exp_below(raw * scale, max) * inverse_sum;
    const Real factor = std::fma(u, scale, offset * scale);
    u = raw * (raw == 1 ? of_state * scale : factor);
  }
};

// A row's *residue* is what its scores' gradients add up to beside the state's share: 0, but for
// the different rounding of u and of upstream . out. Beside a heavy entry's small gradient, that
// shows.
enum class GradientOf : std::uint8_t { kA, kMask, kTemperature, kResidue };

struct MatmulGradientSource : MatmulSource {
  BatchedView upstream{};
  Operand sum_upstream{};     // Of the state.
  void* row_terms = nullptr;  // In the arithmetic type.

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE RowTerms<Real>& terms(int64_t row) const {
    return static_cast<RowTerms<Real>*>(row_terms)[row];
  }

  // Takes what is found once for all the products of a call.
  void share_scratch(const MatmulGradientSource& other) {
    visible_keys = other.visible_keys;
    block_mask = other.block_mask;
    row_terms = other.row_terms;
  }

  // Turns a fragment's scores into probabilities, without dropout's scale.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void exponentiate(int64_t row, const RowTerms<Real> with,
                                    const Fragment& fragment, Real* values) const {
    if (std::isnan(with.inverse_sum)) {
      // A row of NaN must not reach the values that it does not see.
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i)
        values[i] = values[i] == -kInfinity<Real> ? 0 : kNaN<Real>;
      return;
    }
    fragment.exp(values, with.max, values);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) values[i] *= with.inverse_sum;
    if constexpr (!Fragment::kOnlyX) {
      if (dropout.active) drop_unscaled(dropout_of(row), fragment, values);
    }
  }

  // Takes what score() made of a fragment, and u before dropout in `gradients`.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void differentiate(GradientOf of, const SourceRow<Real>& row,
                                     const RowTerms<Real> with, const Fragment& fragment,
                                     const Real* scores, const Real* slopes,
                                     Real* gradients) const {
    const auto for_each_slot = [&](const auto& visit) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) visit(i);
    };
    Real probabilities[Fragment::kSize];
    fragment.exp(scores, with.max, probabilities);
    if constexpr (!Fragment::kOnlyX) {
      if (dropout.active) {
        drop_unscaled(dropout_of(row.index), fragment, gradients);
        for_each_slot([&](int i) { gradients[i] *= static_cast<Real>(dropout.scale); });
      }
    }
    for_each_slot([&](int i) {
      probabilities[i] *= with.inverse_sum;
      // Where one entry has all of the weight, u and the dot differ only by their rounding.
      const Real factor = probabilities[i] == 1 ? with.of_state : gradients[i] + with.offset;
      gradients[i] = probabilities[i] * factor;
    });

    Real slope = row.scorer.mask_slope();
    if (Fragment::kOnlyX || of == GradientOf::kA) {
      slope = row.scorer.linear_slope();
      if (row.scorer.caps()) for_each_slot([&](int i) { gradients[i] *= slopes[i]; });
    } else if (of == GradientOf::kResidue) {
      slope = 1;
      for_each_slot([&](int i) { gradients[i] -= probabilities[i] * with.of_state; });
    } else if (of == GradientOf::kTemperature) {
      // Scores count from their max, which spares the sum most of its cancellation.
      for_each_slot([&](int i) {
        gradients[i] = -(weighted(gradients[i], scores[i] - with.max) +
                         probabilities[i] * with.of_state * with.max);
      });
    }
    for_each_slot(
        [&](int i) { gradients[i] = scores[i] == -kInfinity<Real> ? 0 : gradients[i] * slope; });
  }
};

struct RowTermsMap : MatmulGradientSource {
  BatchedView out{};
  // The two as a fragment's loads take them. Made on a GPU, they would lie in slow local memory.
  Matrix out_rows{};
  Matrix upstream_rows{};
  StateOperand state{};
  const double* residues = nullptr;  // If set, the map only takes them out of the terms.

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  [[nodiscard]] int64_t cost() const { return 64 + width(); }

  struct Offsets {
    int64_t out;
    int64_t upstream;
  };

  [[nodiscard]] SOFTFUSE_INLINE Offsets offsets_of(int64_t row) const {
    const int64_t within = take_digit(row, height());
    const auto offset_in = [&](const BatchedView& batched) {
      return offset_of(batch, batched.strides, row) + within * batched.first.row_step;
    };
    return {offset_in(out), offset_in(upstream)};
  }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    if (wide) {
      find<double, Fragment>(row);
    } else {
      find<float, Fragment>(row);
    }
  }

  // `dot` is that of the row's result and upstream.
  template <class Real>
  SOFTFUSE_INLINE void keep(int64_t row, double dot) const {
    const State<double> own = state.read<double>(rows, row);
    const double sum = total(own.sum);
    const double of_state = sum_upstream.present() ? sum_upstream.read(rows, row) * sum : 0;
    double inverse_sum = sum == 0 ? 0 : 1 / sum;
    // An upstream that is not finite makes this a row of NaN, which spares what it does not see.
    if (masking.given && sum > 0 && !std::isfinite(dot)) {
      const int64_t first = offsets_of(row).upstream;
      for (int64_t i = 0; i < width(); ++i) {
        inverse_sum += 0 * upstream_rows.number_at(first + i * upstream.first.column_step);
      }
    }
    terms<Real>(row) = {.max = static_cast<Real>(shift_for(own.max)),
                        .inverse_sum = static_cast<Real>(inverse_sum),
                        .of_state = static_cast<Real>(std::isfinite(dot) ? of_state : dot),
                        .offset = static_cast<Real>(of_state - dot)};
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void find(int64_t row) const {
    if (residues != nullptr) {
      terms<Real>(row).offset = static_cast<Real>(terms<Real>(row).offset - residues[row]);
      return;
    }
    const Offsets offsets = offsets_of(row);
    double dot = 0;
    for (int64_t first = 0; first < width(); first += Fragment::kSize) {
      const Fragment fragment(entries, first,
                              static_cast<int>(clamped(width() - first, 0, Fragment::kSize)));
      Real results[Fragment::kSize];
      Real factors[Fragment::kSize];
      fragment.load(out_rows, offsets.out, results);
      fragment.load(upstream_rows, offsets.upstream, factors);
      dot += sum_over<Real>(fragment,
                            [&](int i) { return fragment.holds(i) ? results[i] * factors[i] : 0; });
    }
    keep<Real>(row, dot);
  }
};

// Where a gradient goes. Each matrix of a broadcast argument sums over the positions of the batch
// that it was sent to. Work tiles that share a sum write their parts as terms, for a SumMap.
struct Fold {
  Extent kept{};
  Extent summed{};
  Strides kept_batch{};
  Strides summed_batch{};
  int64_t parts = 1;
  BatchedView out{};  // Over `kept`. A part's terms lie one element after those of the part before.
  bool is_wanted = false;  // If not, a mainloop for several gradients leaves this one out.

  [[nodiscard]] SOFTFUSE_INLINE int64_t matrix(int64_t of_kept, int64_t of_summed) const {
    return offset_of(kept, kept_batch, of_kept) + offset_of(summed, summed_batch, of_summed);
  }
};

// A tile of a gradient, which is the sum of some visits to tiles of the scores.
struct FoldWorkTile {
  int64_t kept;
  Span rows;
  Span columns;
  Span visits;
  MatrixView target;
};

struct ScoreTile {
  int64_t matrix;
  Span rows;
  Span keys;
};

struct ValueGradientProblem : MatmulGradientSource {
  Fold fold{};
  BatchedView a_gradient{};  // On offer: a backend writes it too if its tiling says so.

  // Whether that gradient is on offer, and no option but a scale stands between it and the scores'.
  [[nodiscard]] bool has_plain_a_gradient() const {
    return a_gradient.first.data != nullptr && a_gradient.first.dtype == x.dtype && is_plain() &&
           !masking.given && narrow_scorer.only_scales_down();
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t visits() const { return fold.summed.count * row_tiles; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t work_tiles() const {
    return fold.kept.count * key_tiles * panels * fold.parts;
  }

  [[nodiscard]] SOFTFUSE_INLINE FoldWorkTile work_tile(int64_t index) const {
    const Span columns = tile_span(take_digit(index, panels), tiling.columns);
    // Under a band, earlier keys have more rows, and come first so that short work tiles fill the
    // gaps.
    int64_t tile = masking.banded ? 0 : take_digit(index, key_tiles);
    const int64_t part = take_digit(index, fold.parts);
    const int64_t kept = take_digit(index, fold.kept.count);
    if (masking.banded) tile = index;
    const Span keys = tile_span(tile, tiling.keys);
    return {kept, keys, columns, share_of({0, visits()}, part, fold.parts),
            fold.out.at(fold.kept, kept).moved(part).cut(keys, columns)};
  }

  [[nodiscard]] SOFTFUSE_INLINE ScoreTile tile(const FoldWorkTile& work_tile, int64_t visit) const {
    const Span of_rows = tile_span(take_digit(visit, row_tiles), tiling.rows);
    return {.matrix = fold.matrix(work_tile.kept, visit), .rows = of_rows, .keys = work_tile.rows};
  }
};

// The gradient of one of the arguments that the scores are made from.
struct ScoreGradientProblem : MatmulGradientSource {
  GradientOf of = GradientOf::kA;
  Fold fold{};
  // Along what the argument was broadcast. Tiles of rows are then laid over one another, and the
  // SumMap adds up what is left. A work tile adds its keys into the first.
  bool sums_matrices = false;
  bool sums_rows = false;
  bool sums_keys = false;

  [[nodiscard]] SOFTFUSE_INLINE bool sums() const {
    return sums_matrices || sums_rows || sums_keys;
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t visits() const {
    return fold.summed.count * (sums_rows ? row_tiles : 1) * (sums_keys ? key_tiles : 1);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t work_tiles() const {
    return fold.kept.count * (sums_rows ? 1 : row_tiles) * (sums_keys ? 1 : key_tiles) * fold.parts;
  }

  [[nodiscard]] SOFTFUSE_INLINE FoldWorkTile work_tile(int64_t index) const {
    const Span keys = tile_span(sums_keys ? 0 : take_digit(index, key_tiles), tiling.keys);
    const Span of_rows = tile_span(sums_rows ? 0 : take_digit(index, row_tiles), tiling.rows);
    const int64_t part = take_digit(index, fold.parts);
    return {index, of_rows, keys, share_of({0, visits()}, part, fold.parts),
            fold.out.at(fold.kept, index).moved(part).cut(of_rows, keys)};
  }

  [[nodiscard]] SOFTFUSE_INLINE ScoreTile tile(const FoldWorkTile& work_tile, int64_t visit) const {
    ScoreTile result{.matrix = 0, .rows = work_tile.rows, .keys = work_tile.columns};
    if (sums_keys) result.keys = tile_span(take_digit(visit, key_tiles), tiling.keys);
    if (sums_rows) result.rows = tile_span(take_digit(visit, row_tiles), tiling.rows);
    result.matrix = fold.matrix(work_tile.kept, visit);
    return result;
  }
};

}  // namespace softfuse
