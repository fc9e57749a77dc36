// The mainloops of attention's backward pass. Each makes its tiles of scores again, and their
// gradient.
#include "core/attention/attention.h"
#include "cpu/attention/repair.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/matmul/work_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/backward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/attention/dots-inl.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
class Mainloop {
 public:
  Mainloop(const AttentionGradientProblem& problem, const TileSizes& sizes, std::byte* scratch)
      : problem_(problem),
        sizes_(sizes),
        queries_(scratch, sizes.rows, problem.depth()),
        upstream_(scratch, sizes.rows, problem.width()),
        keys_(scratch, sizes.keys, problem.depth()),
        dots_(scratch, problem.queries, problem.tiling.columns, sizes.keys),
        weights_(scratch, sizes.rows, sizes.keys),
        gradients_(scratch, sizes.rows, sizes.keys),
        // A sum along an empty axis still has a row or column of zeros.
        acc_(scratch, std::max(sizes.rows, sizes.keys) + 1, std::max(problem.depth(), sizes.keys)),
        value_acc_(scratch, sizes.keys, problem.width()) {}

  void solve(int64_t index) {
    const FoldWorkTile work_tile = problem_.work_tile(index);
    const MatrixView& target = work_tile.target;
    if (problem_.wants_scores()) acc_.clear(target.rows);
    if (problem_.wants_values()) value_acc_.clear(target.rows);
    for_each_tile(problem_, work_tile, [&](const ScoreTile& tile) HWY_ATTR { add(tile); });

    for (int64_t i = 0; problem_.sums_keys && i < target.rows; ++i) {
      acc_[i][0] = Fragment(problem_.entries, 0, static_cast<int>(sizes_.keys)).sum(acc_[i]);
    }
    for (int64_t i = 0; problem_.may_meet_hidden_keys() && i < target.rows; ++i) {
      if (!are_finite(acc_[i], target.columns))
        repair_query_gradient(problem_, work_tile, i, acc_[i]);
    }
    if (problem_.wants_scores()) acc_.store(target);
    if (!problem_.wants_values()) return;
    for (int64_t i = 0; problem_.dropout.active && i < target.rows; ++i) {
      value_acc_.scale_row(i, problem_.width(), static_cast<Real>(problem_.dropout.scale));
    }
    value_acc_.store(problem_.wants_scores() ? problem_.value_target(index) : target);
  }

 private:
  HWY_NOINLINE void add(const ScoreTile& tile) {
    const int64_t queries = tile.rows.size();
    const int64_t keys = tile.keys.size();
    const int64_t size = problem_.depth();
    const int64_t width = problem_.width();
    const auto part_of = [&](const BatchedView& batched, Span span) {
      return batched.at(problem_.batch, tile.matrix).cut(span, {0, batched.first.columns});
    };
    queries_.load(part_of(problem_.q, tile.rows));
    upstream_.load(part_of(problem_.upstream, tile.rows));
    dots_.load(part_of(problem_.k, tile.keys));
    dots_.take(weights_, queries_, queries, {0, keys});
    if (problem_.wants_scores()) {
      dots_.load(part_of(problem_.v, tile.keys));
      dots_.take(gradients_, upstream_, queries, {0, keys});
    }
    for (int64_t i = 0; i < queries; ++i) differentiate(tile, i);

    if (problem_.side == Side::kQueries) {
      keys_.load(part_of(problem_.k, tile.keys));
      multiply_add(acc_, Left<Real>::of(gradients_), keys_, queries, size, keys);
    } else if (problem_.loops_over_rows() && problem_.wants_scores()) {
      multiply_add(acc_, Left<Real>::transposed(gradients_), queries_, keys, size, queries);
    }
    if (problem_.wants_values()) {
      multiply_add(value_acc_, Left<Real>::transposed(weights_), upstream_, keys, width, queries);
    }
  }

  HWY_INLINE void differentiate(const ScoreTile& tile, int64_t i) {
    const auto row = problem_.row<Real>(tile.matrix * problem_.height() + tile.rows.first + i);
    const RowTerms<Real> terms = problem_.terms<Real>(row.index);
    const Fragment fragment(problem_.entries, tile.keys.first, static_cast<int>(tile.keys.size()));
    alignas(kCacheLine) Real slopes[kProductKeys];
    Real* scores = weights_[i];
    problem_.score(row, problem_.visible_part(row, fragment), scores, slopes);
    if (problem_.loops_over_rows() &&
        (terms.is_silent() || fragment.max(scores) == -kInfinity<Real>)) {
      std::fill_n(queries_[i], problem_.depth(), Real{0});
      std::fill_n(upstream_[i], problem_.width(), Real{0});
    }
    if (problem_.wants_scores()) {
      problem_.differentiate(row, terms, fragment, scores, slopes, gradients_[i]);
    }
    if (problem_.wants_values()) problem_.exponentiate(row.index, terms, fragment, scores);
    if (problem_.side == Side::kScores) {
      for (int j = 0; j < fragment.count(); ++j) acc_[i][j] += gradients_[i][j];
    }
  }

  const AttentionGradientProblem& problem_;
  TileSizes sizes_;
  Tile<Real> queries_;
  Tile<Real> upstream_;
  Tile<Real> keys_;
  Dots<Real> dots_;     // With k, and then with v.
  Tile<Real> weights_;  // Scores, and then probabilities.
  Tile<Real> gradients_;
  Tile<Real> acc_;
  Tile<Real> value_acc_;
};

void solve(const AttentionGradientProblem& problem, int64_t index, std::byte* scratch) {
  const TileSizes sizes(problem);
  if (problem.wide) {
    Mainloop<double>(problem, sizes, scratch).solve(index);
  } else {
    Mainloop<float>(problem, sizes, scratch).solve(index);
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

int64_t thread_bytes(const AttentionGradientProblem& problem) {
  const TileSizes sizes(problem);
  const int64_t lines = sizes.rows + sizes.keys;
  return sizes.bytes(lines, problem.depth()) + sizes.bytes(lines, problem.width()) +
         sizes.strip_bytes(problem.tiling.columns, sizes.keys) +
         sizes.bytes(2 * sizes.rows, sizes.keys) +
         sizes.bytes(std::max(sizes.rows, sizes.keys) + 1, std::max(problem.depth(), sizes.keys));
}

}  // namespace

// A tile has all columns.
Tiling tiling(int /*threads*/, const AttentionGradientProblem& problem) {
  return {.rows = kProductRows / 2,
          .keys = kProductKeys / 2,
          .columns = static_cast<int>(std::max<int64_t>({problem.depth(), problem.width(), 1})),
          .slots = 32,
          .takes_both = true};
}

std::size_t workspace_size(int threads, const AttentionGradientProblem& problem) {
  return team_bytes(threads, problem, thread_bytes(problem));
}

void run(int threads, const AttentionGradientProblem& problem, std::byte* workspace) {
  solve_work_tiles(threads, problem, workspace, thread_bytes(problem), SOFTFUSE_DISPATCH(solve));
}

}  // namespace softfuse::cpu
#endif
