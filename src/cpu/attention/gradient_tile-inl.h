// What attention's backward pass does with one tile of scores, in whichever order the tiles come.
#if defined(SOFTFUSE_CPU_ATTENTION_GRADIENT_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_ATTENTION_GRADIENT_TILE_INL_H_
#undef SOFTFUSE_CPU_ATTENTION_GRADIENT_TILE_INL_H_
#else
#define SOFTFUSE_CPU_ATTENTION_GRADIENT_TILE_INL_H_
#endif

#include <optional>
#include <tuple>
#include <utility>

#include "core/attention/attention.h"
#include "cpu/attention/dots-inl.h"
#include "cpu/attention/masks-inl.h"
#include "cpu/attention/plain_gradient-inl.h"
#include "cpu/attention/repair.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
struct TileDots {
  Tile<Real> scores;     // q times k, and later the probabilities.
  Tile<Real> gradients;  // upstream times v, and later the scores' gradients.
};

// Those that are wanted, each from the tile's first row or key.
template <class Real>
struct Accumulators {
  std::optional<Tile<Real>> of_queries{};
  std::optional<Tile<Real>> of_keys{};
  std::optional<Tile<Real>> of_values{};
};

// Which rows or keys some operands hold. A loop over one of those keeps the other.
class Loaded {
 public:
  // Whether they are new.
  bool becomes(int64_t matrix, Span span) {
    const std::tuple place(matrix, span.first, span.last);
    return std::exchange(place_, place) != place;
  }

 private:
  std::tuple<int64_t, int64_t, int64_t> place_{-1, 0, 0};
};

template <class Real>
class GradientTile {
 public:
  // Takes operand_bytes() from the front of `scratch`.
  GradientTile(const AttentionGradientProblem& problem, const TileSizes& sizes, std::byte*& scratch)
      : problem_(problem),
        scope_(sizes.engine),
        left_(scratch, sizes.engine, std::max(sizes.rows, sizes.keys),
              std::max(sizes.rows, sizes.keys)),
        queries_(scratch, sizes.engine, sizes.rows, problem.depth()),
        upstream_(scratch, sizes.engine, sizes.rows, problem.width()),
        right_queries_(scratch, sizes.engine, sizes.rows, problem.depth()),
        right_upstream_(scratch, sizes.engine, sizes.rows, problem.width()),
        keys_(scratch, sizes.engine, sizes.keys, problem.depth()),
        key_dots_(scratch, problem, problem.depth(), sizes.keys),
        value_dots_(scratch, problem, problem.width(), sizes.keys) {}

  HWY_NOINLINE void make_dots(const ScoreTile& tile, const TileDots<Real>& dots) {
    if (left_rows_.becomes(tile.matrix, tile.rows)) {
      queries_.load(part_of(problem_.q, tile.matrix, tile.rows));
      if (problem_.wants_scores())
        upstream_.load(part_of(problem_.upstream, tile.matrix, tile.rows));
    }
    const Span all{tile.keys.first, tile.keys.first + problem_.tiling.keys};
    if (dotted_keys_.becomes(tile.matrix, all)) {
      key_dots_.load(part_of(problem_.k, tile.matrix, all));
      if (problem_.wants_scores()) value_dots_.load(part_of(problem_.v, tile.matrix, all));
    }
    const Span keys{0, tile.keys.size()};
    key_dots_.take(dots.scores, queries_, tile.rows.size(), keys);
    if (problem_.wants_scores())
      value_dots_.take(dots.gradients, upstream_, tile.rows.size(), keys);
  }

  // Adds the gradients of a tile's scores to `sums`.
  HWY_NOINLINE void add_scores(const AttentionGradientProblem& problem, const ScoreTile& tile,
                               const TileDots<Real>& dots, const Tile<Real>& sums) const {
    const Fragment fragment = fragment_of(tile);
    const bool full = is_full(tile);
    alignas(kCacheLine) Real scores[kProductKeys];
    alignas(kCacheLine) Real slopes[kProductKeys];
    alignas(kCacheLine) Real gradients[kProductKeys];
    for (int64_t i = 0; i < tile.rows.size(); ++i) {
      const SourceRow<Real> row = row_of(tile, i);
      const RowTerms<Real> terms = problem.terms<Real>(row.index);
      if constexpr (std::is_same_v<Real, float>) {
        if (full && problem.of == GradientOf::kResidue && has_plain_gradient(problem, row, terms)) {
          differentiate_plainly(
              problem, row, terms, fragment, dots.scores[i], dots.gradients[i],
              [&, sum = sums[i]](int at, auto probability, auto gradient) HWY_ATTR {
                const auto residue = hn::Sub(gradient, hn::Mul(probability, splat(terms.of_state)));
                store<Real>(hn::Add(load<Real>(sum + at), residue), sum + at);
              });
          continue;
        }
      }
      std::copy_n(dots.scores[i], fragment.count(), scores);
      std::copy_n(dots.gradients[i], fragment.count(), gradients);
      score_row(problem_, row, fragment, full, scores, row.scorer.caps() ? slopes : nullptr);
      problem.differentiate(row, terms, fragment, scores, slopes, gradients);
      for (int j = 0; j < fragment.count(); ++j) sums[i][j] += gradients[j];
    }
  }

  // Overwrites the dots.
  HWY_NOINLINE void add_products(const ScoreTile& tile, const TileDots<Real>& dots,
                                 const Accumulators<Real>& to) {
    const int64_t queries = tile.rows.size();
    const int64_t keys = tile.keys.size();
    const int64_t size = problem_.depth();
    if (problem_.loops_over_rows() && right_rows_.becomes(tile.matrix, tile.rows)) {
      right_queries_.load(part_of(problem_.q, tile.matrix, tile.rows));
      right_upstream_.load(part_of(problem_.upstream, tile.matrix, tile.rows));
    }
    const bool full = is_full(tile);
    for (int64_t i = 0; i < queries; ++i) {
      const bool counts = differentiate(tile, i, full, dots.scores[i], dots.gradients[i]);
      if (counts || !problem_.loops_over_rows()) continue;
      right_queries_.clear_row(i, size);
      right_upstream_.clear_row(i, problem_.width());
      right_rows_ = {};
    }
    const MatrixView gradients = dots.gradients.view(queries, keys);
    if (to.of_queries) {
      keys_.load(part_of(problem_.k, tile.matrix, tile.keys));
      left_.borrow(gradients);
      multiply(*to.of_queries, left_, keys_, queries, size, keys);
    }
    if (to.of_keys) {
      left_.borrow(gradients.transposed());
      multiply(*to.of_keys, left_, right_queries_, keys, size, queries);
    }
    if (to.of_values) {
      left_.borrow(dots.scores.view(queries, keys).transposed());
      multiply(*to.of_values, left_, right_upstream_, keys, problem_.width(), queries);
    }
  }

 private:
  [[nodiscard]] MatrixView part_of(const BatchedView& batched, int64_t matrix, Span span) const {
    return batched.at(problem_.batch, matrix).cut(span, {0, batched.first.columns});
  }

  [[nodiscard]] Fragment fragment_of(const ScoreTile& tile) const {
    return {problem_.entries, tile.keys.first, static_cast<int>(tile.keys.size())};
  }

  [[nodiscard]] bool is_full(const ScoreTile& tile) const {
    return HWY_NAMESPACE::is_full(problem_, problem_.block_mask.at(tile.matrix), tile.rows,
                                  tile.keys);
  }

  [[nodiscard]] HWY_INLINE SourceRow<Real> row_of(const ScoreTile& tile, int64_t i) const {
    return problem_.row<Real>(tile.matrix * problem_.height() + tile.rows.first + i);
  }

  // Returns whether the row counts in this tile. If not, its query and upstream may hold anything.
  HWY_INLINE bool differentiate(const ScoreTile& tile, int64_t i, bool full, Real* scores,
                                Real* gradients) const {
    const Fragment fragment = fragment_of(tile);
    const SourceRow<Real> row = row_of(tile, i);
    const RowTerms<Real> terms = problem_.terms<Real>(row.index);
    if constexpr (std::is_same_v<Real, float>) {
      if (full && problem_.wants_scores() && has_plain_gradient(problem_, row, terms)) {
        return differentiate_plainly(
            problem_, row, terms, fragment, scores, gradients,
            [=, slope = row.scorer.scale](int at, auto probability, auto gradient) HWY_ATTR {
              store<Real>(probability, scores + at);
              store<Real>(hn::Mul(gradient, splat(slope)), gradients + at);
            });
      }
    }
    alignas(kCacheLine) Real slopes[kProductKeys];
    score_row(problem_, row, fragment, full, scores, row.scorer.caps() ? slopes : nullptr);
    const bool counts = !terms.is_silent() && fragment.max(scores) != -kInfinity<Real>;
    if (problem_.wants_scores()) {
      problem_.differentiate(row, terms, fragment, scores, slopes, gradients);
    }
    if (problem_.wants_values()) problem_.exponentiate(row.index, terms, fragment, scores);
    return counts;
  }

  const AttentionGradientProblem& problem_;
  EngineScope scope_;
  LeftTile<Real> left_;  // The probabilities or their gradients.
  LeftTile<Real> queries_;
  LeftTile<Real> upstream_;
  RightTile<Real> right_queries_;
  RightTile<Real> right_upstream_;
  RightTile<Real> keys_;
  Dots<Real> key_dots_;
  Dots<Real> value_dots_;
  Loaded left_rows_;
  Loaded right_rows_;
  Loaded dotted_keys_;
};

// Like for_each_tile, without the rows that see none of a tile's keys.
template <class Visit>
HWY_INLINE void for_each_seen_tile(const AttentionGradientProblem& problem,
                                   const FoldWorkTile& work_tile, const Visit& visit) {
  for_each_tile(problem, work_tile, [&](ScoreTile tile) HWY_ATTR {
    tile.rows = overlap(tile.rows, problem.rows_seeing(tile.matrix, tile.keys));
    if (tile.rows.size() == 0) return;
    const BlockMask::OfMatrix blocks = problem.block_mask.at(tile.matrix);
    tile.rows = shown_rows(blocks, tile.rows, tile.keys);
    if (tile.rows.size() == 0) return;
    tile.keys.last = shown_keys(blocks, tile.rows, tile.keys).last;
    visit(tile);
  });
}

template <class Real>
void store_queries(const AttentionGradientProblem& problem, const FoldWorkTile& work_tile,
                   const Tile<Real>& acc) {
  const MatrixView& target = work_tile.target;
  for (int64_t i = 0; problem.may_meet_hidden_keys() && i < target.rows; ++i) {
    if (!are_finite(acc[i], target.columns)) repair_query_gradient(problem, work_tile, i, acc[i]);
  }
  acc.store(target);
}

template <class Real>
void store_values(const AttentionGradientProblem& problem, const MatrixView& target,
                  const Tile<Real>& acc) {
  for (int64_t i = 0; problem.dropout.active && i < target.rows; ++i) {
    acc.scale_row(i, problem.width(), static_cast<Real>(problem.dropout.scale));
  }
  acc.store(target);
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
