// The two products of softmax_matmul's backward pass.
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/matmul/work_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/backward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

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
void solve_in(const ValueGradientProblem& problem, int64_t index, std::byte* scratch) {
  const FoldWorkTile work_tile = problem.work_tile(index);
  const TileSizes sizes(problem);
  const Tile<Real> weights(scratch, sizes.rows, sizes.keys);
  const EngineScope scope(sizes.engine);
  LeftTile<Real> left(scratch, sizes.engine, sizes.keys, sizes.rows);
  RightTile<Real> upstream(scratch, sizes.engine, sizes.rows, sizes.columns);
  const Tile<Real> acc(scratch, sizes.keys, sizes.columns);
  acc.clear(work_tile.target.rows);
  for_each_tile(problem, work_tile, [&](const ScoreTile& tile) HWY_ATTR {
    for (int64_t i = 0; i < tile.rows.size(); ++i) {
      const auto row = problem.row<Real>(tile.matrix * problem.height() + tile.rows.first + i);
      const Fragment fragment = fragment_of(problem, row, tile.keys);
      problem.read(row, fragment, weights[i]);
      problem.exponentiate(row.index, problem.terms<Real>(row.index), fragment, weights[i]);
    }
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

int64_t thread_bytes(const ValueGradientProblem& problem) {
  const TileSizes sizes(problem);
  return sizes.bytes(sizes.rows, sizes.keys) + sizes.left_bytes(sizes.keys, sizes.rows) +
         sizes.right_bytes(sizes.rows, sizes.columns) + sizes.bytes(sizes.keys, sizes.columns);
}

int64_t thread_bytes(const ScoreGradientProblem& problem) {
  const TileSizes sizes(problem);
  return sizes.bytes(2 * sizes.rows + 1, sizes.keys) + sizes.left_bytes(sizes.rows, sizes.columns) +
         sizes.right_bytes(sizes.columns, sizes.keys);
}

}  // namespace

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
