// linear_softmax, linear_log_softmax and the plain product: the sinks of a tile of logits.
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/linear/logits.h"
#include "cpu/merge_tree.h"
#include "cpu/softmax/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/forward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/run-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// Whole rows go to the row kernels, as the rows that they would be in an array of all logits.
template <class Real>
void normalise_rows(const LinearProblem& problem, Span rows, Real* tile, int64_t pitch) {
  RowProblem rest = problem;
  rest.x = {{.dtype = dtype_of<Real>(), .strides = dense_strides(problem.rows)}, {{1}}};
  for (int64_t& step : rest.x.strides.step) step *= pitch;
  rest.x.data = reinterpret_cast<std::byte*>(  // NOLINT(performance-no-int-to-ptr)
      reinterpret_cast<std::uintptr_t>(tile) - rows.first * pitch * sizeof(Real));
  row_kernels(rest).solve(rest, rows.first, rows.last, nullptr);
}

template <class Real>
HWY_NOINLINE void write_leaf(const LinearProblem& problem, int64_t index, const LinearItem& item,
                             Real* scores) {
  const SourceRow<Real> row = problem.row<Real>(index);
  for_each_run(problem.entries, item.classes, [&](const Run& run) HWY_ATTR {
    problem.score(row, problem.visible_part(row, run),
                  scores + (run.entry(0) - item.classes.first));
  });
  const auto count = static_cast<int>(item.classes.size());
  const int64_t offset = problem.out.offset(problem.rows, index);
  const std::uintptr_t target = address_of(problem.out, offset + item.classes.first);
  Prefetcher prefetcher(target, target);
  alignas(kCacheLine) Real results[kTileClasses];
  const State<Real> state =
      reduce_leaf<Real>(scores, count, max_of<Real>(scores, count), results, prefetcher);
  problem.states_of<Real>(index)[item.leaf] = state;
  if (problem.logs()) {
    const Real shift = shift_for(state.max);
    for (int i = 0; i < count; ++i) results[i] = scores[i] - shift;
  }
  const Run leaf(problem.entries, item.classes.first, count);
  if (problem.dropout.active) drop_unscaled(problem.dropout_of(index), leaf, results);
  leaf.store(problem.out, offset, results);
}

template <class Real>
void normalise(const LinearProblem& problem, const LinearItem& item, std::byte* memory,
               int64_t pitch) {
  auto* tile = reinterpret_cast<Real*>(memory);
  if (problem.logits.leaves == 1) {
    normalise_rows(problem, item.rows, tile, pitch);
    return;
  }
  for (int64_t row = item.rows.first; row < item.rows.last; ++row, tile += pitch) {
    write_leaf(problem, row, item, tile);
  }
}

// For the leaves [first, last), counted across rows.
template <class Real>
void correct(const LinearProblem& problem, int64_t first, int64_t last) {
  const int64_t leaves = problem.logits.leaves;
  for (int64_t row = first / leaves; row * leaves < last; ++row) {
    const State<Real>* states = problem.states_of<Real>(row);
    const Normaliser<double> whole = problem.normaliser(
        merge_in_order(0, leaves, [&](int64_t leaf) { return in_double(states[leaf]); }));
    const int64_t offset = problem.out.offset(problem.rows, row);
    const Span own = overlap({0, leaves}, {first - row * leaves, last - row * leaves});
    for (int64_t leaf = own.first; leaf < own.last; ++leaf) {
      const Span classes =
          overlap({0, problem.length()}, tile_span(leaf, problem.logits.tiling.columns));
      const auto by = static_cast<Real>(problem.correction<double>(states[leaf].max, whole));
      const Run run(problem.entries, classes.first, static_cast<int>(classes.size()));
      alignas(kCacheLine) Real results[kTileClasses];
      run.load(problem.out, offset, results);
      if (problem.logs()) {
        for (int i = 0; i < run.count(); ++i) results[i] += by;
      } else {
        for (int i = 0; i < run.count(); ++i) results[i] *= by;
      }
      run.store(problem.out, offset, results);
    }
  }
}

template <class Real>
void write_product(const ProductProblem& problem, const LinearItem& item, std::byte* memory,
                   int64_t pitch) {
  auto* values = reinterpret_cast<Real*>(memory);
  for (int64_t row = item.rows.first; row < item.rows.last; ++row, values += pitch) {
    for_each_run(problem.entries, item.classes, [&](const Run& run) HWY_ATTR {
      problem.write(row, item.part, run, values + (run.entry(0) - item.classes.first));
    });
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

template <class Problem>
void pour_into(void (*sink)(const Problem&, const LinearItem&, std::byte*, int64_t), int threads,
               const Problem& problem, std::byte* workspace) {
  const LogitTile tile(problem);
  tile.share_out(threads, workspace, 0, [&](const LinearItem& item, std::byte* scratch) {
    tile.fill(item, item.classes, scratch);
    sink(problem, item, scratch, tile.pitch());
  });
}

}  // namespace

Tiling tiling(int /*threads*/, const LinearProblem& problem) { return tiling_of(problem.logits); }
Tiling tiling(int /*threads*/, const ProductProblem& problem) { return tiling_of(problem.logits); }

std::size_t workspace_size(int threads, const LinearProblem& problem) {
  return LogitTile(problem).workspace_size(threads, 0);
}

std::size_t workspace_size(int threads, const ProductProblem& problem) {
  return LogitTile(problem).workspace_size(threads, 0);
}

void run(int threads, const LinearProblem& problem, std::byte* workspace) {
  pour_into(
      problem.wide ? SOFTFUSE_DISPATCH(normalise<double>) : SOFTFUSE_DISPATCH(normalise<float>),
      threads, problem, workspace);
  if (problem.logits.leaves == 1) return;
  auto* pass =
      problem.wide ? SOFTFUSE_DISPATCH(correct<double>) : SOFTFUSE_DISPATCH(correct<float>);
  parallel_for(problem.rows.count * problem.logits.leaves,
               useful_threads(threads, problem.rows.count * problem.length()),
               [&](int64_t first, int64_t last, int /*thread*/) { pass(problem, first, last); });
}

void run(int threads, const ProductProblem& problem, std::byte* workspace) {
  pour_into(problem.wide ? SOFTFUSE_DISPATCH(write_product<double>)
                         : SOFTFUSE_DISPATCH(write_product<float>),
            threads, problem, workspace);
}

}  // namespace softfuse::cpu
#endif
