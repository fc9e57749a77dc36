// softmax_matmul: a tile of weights is made row by row, and multiplied while it is in cache.
#include "cpu/attention/repair.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/matmul/work_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/forward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/matmul/online_softmax-inl.h"
#include "cpu/simd/few_rows-inl.h"
#include "cpu/simd/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kFewRows = 4;  // A copy of v would take them longer than their product.

// Makes one row's weights for a tile of keys, and returns the rescale factor of its accumulator.
template <class Real, class Weight>
HWY_NOINLINE Real read_and_exponentiate(const MatmulProblem& problem, const SourceRow<Real>& row,
                                        Span keys, RunningState<Real>& running, Weight* weights) {
  const Fragment fragment(problem.entries, keys.first, static_cast<int>(keys.size()));
  const std::uintptr_t below = address_below(problem, row.x_offset + keys.first);
  const Prefetcher ahead(below, below);
  alignas(kCacheLine) Real scores[kProductKeys];
  problem.read(row, fragment, scores);
  return exponentiate<Real>(problem, row, fragment, scores, max_of<Real>(scores, fragment.count()),
                            running, weights, ahead);
}

// Likewise for a band of rows whose scores are read where they lie. Their maxima come first, or
// each would wait for its own. It calls `rescale(i, factor)`.
template <class Weight, class T, class Real, class Rescale>
HWY_NOINLINE void exponentiate_in_place(const MatmulProblem& problem, const SourceRow<Real>* rows,
                                        int64_t count, Span keys, RunningState<Real>* running,
                                        const Tile<Real>& weights, const Rescale& rescale) {
  const Fragment fragment(problem.entries, keys.first, static_cast<int>(keys.size()));
  const T* first = reinterpret_cast<const T*>(problem.x.data) + keys.first;
  Real maxima[kLargestBand];
  for (int64_t i = 0; i < count; ++i)
    maxima[i] = max_of<Real>(first + rows[i].x_offset, fragment.count());
  for (int64_t i = 0; i < count; ++i) {
    const std::uintptr_t below =
        address_of(problem.x, rows[i].x_offset + keys.first + count * problem.a.first.row_step);
    rescale(i, exponentiate<Real>(problem, rows[i], fragment, first + rows[i].x_offset, maxima[i],
                                  running[i], reinterpret_cast<Weight*>(weights[i]),
                                  Prefetcher(below, below)));
  }
}

template <class Real, class Rescale>
HWY_INLINE void make_weights(const MatmulProblem& problem, Engine engine,
                             const SourceRow<Real>* rows, int64_t count, Span keys,
                             RunningState<Real>* running, const Tile<Real>& weights,
                             const Rescale& rescale) {
  with_weight_for<Real>(engine, [&]<class Weight>(Weight /*weight*/) HWY_ATTR {
    if constexpr (std::is_same_v<Real, float>) {
      if (!problem.has_score_options() && problem.is_contiguous(problem.x)) {
        with_element<Real>(problem.x.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
          exponentiate_in_place<Weight, T>(problem, rows, count, keys, running, weights, rescale);
        });
        return;
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      rescale(i, read_and_exponentiate(problem, rows[i], keys, running[i],
                                       reinterpret_cast<Weight*>(weights[i])));
    }
  });
}

template <class Real>
void solve_in(const MatmulProblem& problem, int64_t index, std::byte* scratch) {
  const MatmulWorkTile work_tile = problem.work_tile(index);
  const MatrixView target = problem.target<Real>(work_tile);
  const MatrixView v = problem.v.at(problem.batch, work_tile.matrix);
  const TileSizes sizes(problem);
  const EngineScope scope(sizes.engine);
  const bool reads_in_place = target.rows <= kFewRows && v.column_step == 1;
  const Tile<Real> weights(scratch, sizes.weight_rows(), sizes.keys);
  const LeftTile<Real> left(weights, reads_in_place ? Engine::kFma : sizes.engine);
  RightTile<Real> values(scratch, sizes.engine, sizes.keys, sizes.columns);
  const Tile<Real> acc(scratch, sizes.rows, sizes.columns);
  auto* rows = reinterpret_cast<SourceRow<Real>*>(scratch);
  auto* running = reinterpret_cast<RunningState<Real>*>(rows + sizes.rows);
  for (int64_t i = 0; i < target.rows; ++i) {
    std::construct_at(rows + i, problem.row<Real>(work_tile.matrix * problem.height() +
                                                  work_tile.rows.first + i));
    std::construct_at(running + i);
  }
  acc.clear(target.rows);

  const Span own =
      problem.keys_for(work_tile, problem.keys_of(work_tile.matrix, work_tile.rows), kProductKeys);
  for (int64_t first = own.first; first < own.last; first += kProductKeys) {
    const Span keys = overlap(own, {first, first + kProductKeys});
    const MatrixView tile = v.cut(keys, work_tile.columns);
    if (!reads_in_place) values.load(tile);
    for (int64_t top = 0; top < target.rows; top += sizes.band_rows()) {
      const int64_t count = std::min(sizes.band_rows(), target.rows - top);
      make_weights(problem, left.engine(), rows + top, count, keys, running + top, weights,
                   [&](int64_t i, Real factor) HWY_ATTR {
                     if (factor != 1) acc.scale_row(top + i, target.columns, factor);
                   });
      if (reads_in_place) {
        multiply_few_rows(acc, weights, count, tile.transposed());
        continue;
      }
      multiply(acc.from(top, 0), left, values, count, target.columns, keys.size());
    }
  }

  for (int64_t i = 0; i < target.rows; ++i) {
    const Real factor = problem.finish(work_tile, work_tile.rows.first + i, running[i], true);
    acc.scale_row(i, target.columns, factor);
    if (!std::isnan(factor) && !are_finite(acc[i], target.columns)) {
      repair_result(problem, work_tile, i, own, acc[i]);
    }
  }
  acc.store(target);
}

void merge_items(const MatmulProblem& problem, int64_t first, int64_t last) {
  for (int64_t item = first; item < last; ++item) {
    if (problem.wide) {
      problem.merge_parts<double, Fragment>(item, ThreadScope{}, 0, 1, true);
    } else {
      problem.merge_parts<float, Fragment>(item, ThreadScope{}, 0, 1, true);
    }
  }
}

void solve(const MatmulProblem& problem, int64_t index, std::byte* scratch) {
  (problem.wide ? solve_in<double> : solve_in<float>)(problem, index, scratch);
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

int64_t thread_bytes(const MatmulProblem& problem) {
  const TileSizes sizes(problem);
  return sizes.bytes(sizes.weight_rows(), sizes.keys) +
         sizes.right_bytes(sizes.keys, sizes.columns) + sizes.bytes(sizes.rows, sizes.columns) +
         sizes.row_state_bytes();
}

}  // namespace

Tiling tiling(int /*threads*/, const MatmulSource& /*problem*/) {
  return {.rows = kProductRows, .keys = kProductKeys, .columns = kProductColumns, .slots = 32};
}

std::size_t workspace_size(int threads, const MatmulProblem& problem) {
  return team_bytes(threads, problem, thread_bytes(problem));
}

void run(int threads, const MatmulProblem& problem, std::byte* workspace) {
  solve_work_tiles(threads, problem, workspace, thread_bytes(problem), SOFTFUSE_DISPATCH(solve));
  merge_parts(threads, problem);
}

void merge_parts(int threads, const MatmulProblem& problem) {
  if (problem.parts == 1) return;
  auto* merge = SOFTFUSE_DISPATCH(merge_items);
  parallel_for(problem.merge_items(kFragmentSize),
               useful_threads(threads, problem.rows.count * problem.width()),
               [&](int64_t first, int64_t last, int /*thread*/) { merge(problem, first, last); });
}

}  // namespace softfuse::cpu
#endif
