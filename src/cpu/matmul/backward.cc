// The two products of softmax_matmul's backward pass: apart, or without options in one mainloop.
#include <optional>
#include <utility>

#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/matmul/work_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/backward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/matmul/score_gradient-inl.h"
#include "cpu/simd/fragment-inl.h"
#include "cpu/simd/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// A row's fragment of a tile. Its exp() fetches a row further down.
template <class Real>
HWY_INLINE Fragment fragment_of(const MatmulSource& problem, const SourceRow<Real>& row,
                                Span keys) {
  Fragment fragment(problem.entries, keys.first, static_cast<int>(keys.size()));
  const std::uintptr_t ahead = address_below(problem, row.x_offset + keys.first);
  fragment.prefetch({ahead, ahead}, size_of(problem.x.dtype));
  return fragment;
}

template <class Real>
void make_weights(const ValueGradientProblem& problem, const ScoreTile& tile,
                  const Tile<Real>& weights) {
  for (int64_t i = 0; i < tile.rows.size(); ++i) {
    const auto row = problem.row<Real>(tile.matrix * problem.height() + tile.rows.first + i);
    const Fragment fragment = fragment_of(problem, row, tile.keys);
    problem.read(row, fragment, weights[i]);
    problem.exponentiate(row.index, problem.terms<Real>(row.index), fragment, weights[i]);
  }
}

// Makes a tile's weights, and writes the gradient of `a` on the way.
class WeightsAndGradients {
 public:
  // Takes its memory from the front of `scratch`.
  WeightsAndGradients(const ValueGradientProblem& problem, const TileSizes& sizes,
                      std::byte*& scratch)
      : problem_(problem),
        dots_(scratch, sizes.rows, sizes.keys),
        upstream_(scratch, sizes.engine, sizes.rows, sizes.columns),
        values_(scratch, sizes.engine, sizes.columns, sizes.keys) {}

  HWY_NOINLINE void make(const ScoreTile& tile, const Tile<float>& weights) {
    const Span columns{0, problem_.width()};
    const MatrixView v = problem_.v.at(problem_.batch, tile.matrix).cut(tile.keys, columns);
    if (std::exchange(held_values_, v.data) != v.data) values_.load(v.transposed());
    upstream_.load_in_order(
        problem_.upstream.at(problem_.batch, tile.matrix).cut(tile.rows, columns));
    multiply(dots_, upstream_, values_, tile.rows.size(), v.rows, v.columns, {.adds = false});

    const MatrixView a = problem_.a.at(problem_.batch, tile.matrix).cut(tile.rows, tile.keys);
    const MatrixView out =
        problem_.a_gradient.at(problem_.batch, tile.matrix).cut(tile.rows, tile.keys);
    const auto count = static_cast<int>(a.columns);
    const int64_t first_row = tile.matrix * problem_.height() + tile.rows.first;
    with_element<float>(a.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
      const auto* scores = reinterpret_cast<const T*>(a.data);
      auto* gradients = reinterpret_cast<T*>(out.data);
      // A few rows go through each step together, or a short one would wait for its own residue.
      constexpr int kBatch = 8;
      for (int64_t top = 0; top < a.rows; top += kBatch) {
        const int64_t end = std::min(top + kBatch, a.rows);
        RowTerms<float> terms[kBatch];
        for (int64_t i = top; i < end; ++i) {
          terms[i - top] = weigh(scores + i * a.row_step, count,
                                 problem_.terms<float>(first_row + i), dots_[i], weights[i]);
        }
        for (int64_t i = top; i < end; ++i) {
          write(scores + i * a.row_step, count, terms[i - top], dots_[i], weights[i],
                gradients + i * out.row_step);
        }
      }
    });
  }

 private:
  // Returns the terms, less the residue if the tile has whole rows.
  template <class T>
  HWY_INLINE RowTerms<float> weigh(const T* scores, int count, RowTerms<float> terms,
                                   const float* dots, float* weights) const {
    const hn::ScalableTag<float> d;
    const auto scale = splat(problem_.narrow_scorer.scale);
    const auto ahead = kRowsFetchedAhead * problem_.a.first.row_step * sizeof(T);
    const bool finds_residue = problem_.tiling.finds_residues;
    auto residue = hn::Zero(d);
    across<float>(count, [&](int at, auto... lanes) HWY_ATTR {
      prefetch(reinterpret_cast<std::uintptr_t>(scores + at) + ahead);
      const auto score = hn::Mul(load<float>(scores + at, lanes...), scale);
      const auto is_hidden = hn::Eq(score, splat(-kInfinity<float>));
      const auto probability = hn::IfThenZeroElse(is_hidden, probability_of(score, terms));
      store<float>(probability, weights + at);
      if (!finds_residue) return;
      const auto gradient = score_gradient(probability, load<float>(dots + at), terms);
      residue = hn::Add(
          residue, hn::IfThenZeroElse(is_hidden,
                                      hn::NegMulAdd(probability, splat(terms.of_state), gradient)));
    });
    if (finds_residue) terms.offset -= hn::ReduceSum(d, residue);
    return terms;
  }

  template <class T>
  HWY_INLINE void write(const T* scores, int count, const RowTerms<float> terms, const float* dots,
                        const float* weights, T* gradients) const {
    const auto scale = splat(problem_.narrow_scorer.scale);
    const auto ahead = kRowsFetchedAhead * problem_.a_gradient.first.row_step * sizeof(T);
    across<float>(count, [&](int at, auto... lanes) HWY_ATTR {
      prefetch(reinterpret_cast<std::uintptr_t>(gradients + at) + ahead);
      const auto is_hidden = hn::Eq(load<float>(scores + at, lanes...), splat(-kInfinity<float>));
      const auto gradient =
          score_gradient(load<float>(weights + at), load<float>(dots + at), terms);
      store<float>(hn::IfThenZeroElse(is_hidden, hn::Mul(gradient, scale)), gradients + at,
                   lanes...);
    });
  }

  const ValueGradientProblem& problem_;
  Tile<float> dots_;  // Of the upstream and the values.
  LeftTile<float> upstream_;
  RightTile<float> values_;
  const std::byte* held_values_ = nullptr;
};

template <class Real>
void solve_in(const ValueGradientProblem& problem, int64_t index, std::byte* scratch) {
  const FoldWorkTile work_tile = problem.work_tile(index);
  const TileSizes sizes(problem);
  const Tile<Real> weights(scratch, sizes.rows, sizes.keys);
  const EngineScope scope(sizes.engine);
  LeftTile<Real> left(scratch, sizes.engine, sizes.keys, sizes.rows);
  RightTile<Real> upstream(scratch, sizes.engine, sizes.rows, sizes.columns);
  const Tile<Real> acc(scratch, sizes.keys, sizes.columns);
  std::optional<WeightsAndGradients> both;
  if (problem.tiling.takes_both) both.emplace(problem, sizes, scratch);
  acc.clear(work_tile.target.rows);
  for_each_tile(problem, work_tile, [&](const ScoreTile& tile) HWY_ATTR {
    if constexpr (std::is_same_v<Real, float>) {
      if (both) both->make(tile, weights);
    }
    if (!both) make_weights(problem, tile, weights);
    upstream.load(
        problem.upstream.at(problem.batch, tile.matrix).cut(tile.rows, work_tile.columns));
    for (int64_t i = 0; i < tile.rows.size(); ++i) {
      const int64_t row = tile.matrix * problem.height() + tile.rows.first + i;
      if (problem.terms<Real>(row).is_silent()) upstream.clear_row(i, work_tile.target.columns);
    }
    left.borrow(weights.view(tile.rows.size(), tile.keys.size()).transposed());
    multiply(acc, left, upstream, tile.keys.size(), work_tile.target.columns, tile.rows.size());
  });
  for (int64_t i = 0; problem.dropout.active && i < work_tile.target.rows; ++i) {
    acc.scale_row(i, work_tile.target.columns, static_cast<Real>(problem.dropout.scale));
  }
  acc.store(work_tile.target);
}

template <class Real>
void solve_in(const ScoreGradientProblem& problem, int64_t index, std::byte* scratch) {
  const FoldWorkTile work_tile = problem.work_tile(index);
  const TileSizes sizes(problem);
  // A sum along an empty axis still has a row or column of zeros.
  const Tile<Real> acc(scratch, sizes.rows + 1, sizes.keys);
  const Tile<Real> gradients(scratch, sizes.rows, sizes.keys);
  const EngineScope scope(sizes.engine);
  LeftTile<Real> upstream(scratch, sizes.engine, sizes.rows, sizes.columns);
  RightTile<Real> values(scratch, sizes.engine, sizes.columns, sizes.keys);
  acc.clear(work_tile.target.rows);
  for_each_tile(problem, work_tile, [&](const ScoreTile& tile) HWY_ATTR {
    for (int64_t panel = 0; panel < problem.panels; ++panel) {
      const Span depth = tile_span(panel, problem.tiling.columns);
      const MatrixView from = problem.upstream.at(problem.batch, tile.matrix).cut(tile.rows, depth);
      upstream.load(from);
      values.load(problem.v.at(problem.batch, tile.matrix).cut(tile.keys, depth).transposed());
      multiply(gradients, upstream, values, from.rows, tile.keys.size(), from.columns,
               {.adds = panel > 0});
    }
    for (int64_t i = 0; i < tile.rows.size(); ++i) {
      alignas(kCacheLine) Real scores[kProductKeys];
      alignas(kCacheLine) Real slopes[kProductKeys];
      const auto row = problem.row<Real>(tile.matrix * problem.height() + tile.rows.first + i);
      const Fragment fragment = fragment_of(problem, row, tile.keys);
      problem.read(row, fragment, scores, slopes);
      problem.differentiate(problem.of, row, problem.terms<Real>(row.index), fragment, scores,
                            slopes, gradients[i]);
      for (int j = 0; j < fragment.count(); ++j) acc[i][j] += gradients[i][j];
    }
  });
  for (int64_t i = 0; problem.sums_keys && i < work_tile.target.rows; ++i) {
    acc[i][0] = Fragment(problem.entries, 0, static_cast<int>(sizes.keys)).sum(acc[i]);
  }
  acc.store(work_tile.target);
}

template <class Problem>
void solve(const Problem& problem, int64_t index, std::byte* scratch) {
  if (problem.wide) {
    solve_in<double>(problem, index, scratch);
  } else {
    solve_in<float>(problem, index, scratch);
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

// For the product of the upstream and the values.
int64_t bytes_for_dots(const TileSizes& sizes) {
  return sizes.bytes(sizes.rows, sizes.keys) + sizes.left_bytes(sizes.rows, sizes.columns) +
         sizes.right_bytes(sizes.columns, sizes.keys);
}

int64_t thread_bytes(const ValueGradientProblem& problem) {
  const TileSizes sizes(problem);
  return sizes.bytes(sizes.rows, sizes.keys) + sizes.left_bytes(sizes.keys, sizes.rows) +
         sizes.right_bytes(sizes.rows, sizes.columns) + sizes.bytes(sizes.keys, sizes.columns) +
         (problem.tiling.takes_both ? bytes_for_dots(sizes) : 0);
}

int64_t thread_bytes(const ScoreGradientProblem& problem) {
  const TileSizes sizes(problem);
  return sizes.bytes(sizes.rows + 1, sizes.keys) + bytes_for_dots(sizes);
}

}  // namespace

Tiling tiling(int threads, const ValueGradientProblem& problem) {
  Tiling result = tiling(threads, static_cast<const MatmulSource&>(problem));
  result.takes_both = problem.has_plain_a_gradient() && problem.a.first.column_step == 1 &&
                      problem.a_gradient.first.column_step == 1 &&
                      problem.width() <= result.columns;
  result.finds_residues = result.takes_both && problem.length() <= result.keys;
  return result;
}

std::size_t workspace_size(int threads, const ValueGradientProblem& problem) {
  return team_bytes(threads, problem, thread_bytes(problem));
}

std::size_t workspace_size(int threads, const ScoreGradientProblem& problem) {
  return team_bytes(threads, problem, thread_bytes(problem));
}

void run(int threads, const ValueGradientProblem& problem, std::byte* workspace) {
  solve_work_tiles(threads, problem, workspace, thread_bytes(problem),
                   SOFTFUSE_DISPATCH(solve<ValueGradientProblem>));
}

void run(int threads, const ScoreGradientProblem& problem, std::byte* workspace) {
  solve_work_tiles(threads, problem, workspace, thread_bytes(problem),
                   SOFTFUSE_DISPATCH(solve<ScoreGradientProblem>));
}

}  // namespace softfuse::cpu
#endif
