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

template <class Real>
class GradientTile {
 public:
  // Takes operand_bytes() from the front of `scratch`.
  GradientTile(const AttentionGradientProblem& problem, const TileSizes& sizes, std::byte*& scratch)
      : problem_(problem),
        queries_(scratch, sizes.rows, problem.depth()),
        upstream_(scratch, sizes.rows, problem.width()),
        keys_(scratch, sizes.keys, problem.depth()),
        key_dots_(scratch, problem, problem.depth(), sizes.keys),
        value_dots_(scratch, problem, problem.width(), sizes.keys) {}

  void load_rows(const ScoreTile& tile) {
    is_full_ = is_full(problem_.block_mask.at(tile.matrix), tile.rows, tile.keys);
    queries_.load(part_of(problem_.q, tile.matrix, tile.rows));
    upstream_.load(part_of(problem_.upstream, tile.matrix, tile.rows));
  }

  HWY_NOINLINE void make_dots(const ScoreTile& tile, const TileDots<Real>& dots) {
    // A loop over rows keeps its keys and values.
    const Span all{tile.keys.first, tile.keys.first + problem_.tiling.keys};
    const MatrixView k = part_of(problem_.k, tile.matrix, all);
    const MatrixView v = part_of(problem_.v, tile.matrix, all);
    if (const std::tuple place(k.data, v.data, all.first); std::exchange(loaded_, place) != place) {
      key_dots_.load(k);
      if (problem_.wants_scores()) value_dots_.load(v);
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
    alignas(kCacheLine) Real scores[kProductKeys];
    alignas(kCacheLine) Real slopes[kProductKeys];
    alignas(kCacheLine) Real gradients[kProductKeys];
    for (int64_t i = 0; i < tile.rows.size(); ++i) {
      std::copy_n(dots.scores[i], fragment.count(), scores);
      std::copy_n(dots.gradients[i], fragment.count(), gradients);
      const SourceRow<Real> row = score(tile, i, scores, slopes);
      problem.differentiate(row, problem.terms<Real>(row.index), fragment, scores, slopes,
                            gradients);
      for (int j = 0; j < fragment.count(); ++j) sums[i][j] += gradients[j];
    }
  }

  // Overwrites the dots, and some of the loaded rows.
  HWY_NOINLINE void add_products(const ScoreTile& tile, const TileDots<Real>& dots,
                                 const Accumulators<Real>& to) {
    const int64_t queries = tile.rows.size();
    const int64_t keys = tile.keys.size();
    const int64_t size = problem_.depth();
    for (int64_t i = 0; i < queries; ++i) differentiate(tile, i, dots.scores[i], dots.gradients[i]);
    if (to.of_queries) {
      keys_.load(part_of(problem_.k, tile.matrix, tile.keys));
      multiply_add(*to.of_queries, Left<Real>::of(dots.gradients), keys_, queries, size, keys);
    }
    if (to.of_keys) {
      multiply_add(*to.of_keys, Left<Real>::transposed(dots.gradients), queries_, keys, size,
                   queries);
    }
    if (to.of_values) {
      multiply_add(*to.of_values, Left<Real>::transposed(dots.scores), upstream_, keys,
                   problem_.width(), queries);
    }
  }

 private:
  [[nodiscard]] MatrixView part_of(const BatchedView& batched, int64_t matrix, Span span) const {
    return batched.at(problem_.batch, matrix).cut(span, {0, batched.first.columns});
  }

  [[nodiscard]] Fragment fragment_of(const ScoreTile& tile) const {
    return {problem_.entries, tile.keys.first, static_cast<int>(tile.keys.size())};
  }

  HWY_INLINE SourceRow<Real> score(const ScoreTile& tile, int64_t i, Real* scores,
                                   Real* slopes) const {
    const auto row = problem_.row<Real>(tile.matrix * problem_.height() + tile.rows.first + i);
    score_row(problem_, row, fragment_of(tile), is_full_, scores,
              row.scorer.caps() ? slopes : nullptr);
    return row;
  }

  HWY_INLINE void differentiate(const ScoreTile& tile, int64_t i, Real* scores, Real* gradients) {
    const Fragment fragment = fragment_of(tile);
    alignas(kCacheLine) Real slopes[kProductKeys];
    const SourceRow<Real> row = score(tile, i, scores, slopes);
    const RowTerms<Real> terms = problem_.terms<Real>(row.index);
    if (problem_.loops_over_rows() &&
        (terms.is_silent() || fragment.max(scores) == -kInfinity<Real>)) {
      std::fill_n(queries_[i], problem_.depth(), Real{0});
      std::fill_n(upstream_[i], problem_.width(), Real{0});
    }
    if (problem_.wants_scores()) {
      problem_.differentiate(row, terms, fragment, scores, slopes, gradients);
    }
    if (problem_.wants_values()) problem_.exponentiate(row.index, terms, fragment, scores);
  }

  const AttentionGradientProblem& problem_;
  Tile<Real> queries_;
  Tile<Real> upstream_;
  Tile<Real> keys_;
  Dots<Real> key_dots_;
  Dots<Real> value_dots_;
  std::tuple<std::byte*, std::byte*, int64_t> loaded_{nullptr, nullptr, -1};
  bool is_full_ = false;  // The tile whose rows are loaded.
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
