// linear_softmax, linear_log_softmax and the plain product: the epilogues of a tile of logits.
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/linear/logits.h"
#include "cpu/merge_tree.h"
#include "cpu/softmax/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/forward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/fragment-inl.h"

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
HWY_NOINLINE void write_chunk(const LinearProblem& problem, int64_t index,
                              const LinearWorkTile& work_tile, Real* scores) {
  const SourceRow<Real> row = problem.row<Real>(index);
  for_each_fragment(problem.entries, work_tile.classes, [&](const Fragment& fragment) HWY_ATTR {
    problem.score(row, problem.visible_part(row, fragment),
                  scores + (fragment.entry(0) - work_tile.classes.first));
  });
  const auto count = static_cast<int>(work_tile.classes.size());
  const int64_t offset = problem.out.offset(problem.rows, index);
  const std::uintptr_t target = address_of(problem.out, offset + work_tile.classes.first);
  Prefetcher prefetcher(target, target);
  alignas(kCacheLine) Real results[kTileClasses];
  const State<Real> state =
      reduce_chunk<Real>(scores, count, max_of<Real>(scores, count), results, prefetcher);
  problem.states_of<Real>(index)[work_tile.chunk] = state;
  if (problem.logs()) {
    const Real shift = shift_for(state.max);
    for (int i = 0; i < count; ++i) results[i] = scores[i] - shift;
  }
  const Fragment chunk(problem.entries, work_tile.classes.first, count);
  if (problem.dropout.active) drop_unscaled(problem.dropout_of(index), chunk, results);
  chunk.store(problem.out, offset, results);
}

template <class Real>
void normalise(const LinearProblem& problem, const LinearWorkTile& work_tile, std::byte* memory,
               int64_t pitch) {
  auto* tile = reinterpret_cast<Real*>(memory);
  if (problem.logits.chunks == 1) {
    normalise_rows(problem, work_tile.rows, tile, pitch);
    return;
  }
  for (int64_t row = work_tile.rows.first; row < work_tile.rows.last; ++row, tile += pitch) {
    write_chunk(problem, row, work_tile, tile);
  }
}

// For the chunks [first, last), counted across rows.
template <class Real>
void correct(const LinearProblem& problem, int64_t first, int64_t last) {
  const int64_t chunks = problem.logits.chunks;
  for (int64_t row = first / chunks; row * chunks < last; ++row) {
    const State<Real>* states = problem.states_of<Real>(row);
    const Normaliser<double> whole = problem.normaliser(
        merge_in_order(0, chunks, [&](int64_t chunk) { return in_double(states[chunk]); }));
    const int64_t offset = problem.out.offset(problem.rows, row);
    const Span own = overlap({0, chunks}, {first - row * chunks, last - row * chunks});
    for (int64_t chunk = own.first; chunk < own.last; ++chunk) {
      const Span classes =
          overlap({0, problem.length()}, tile_span(chunk, problem.logits.tiling.columns));
      const auto by = static_cast<Real>(problem.correction<double>(states[chunk].max, whole));
      const Fragment fragment(problem.entries, classes.first, static_cast<int>(classes.size()));
      alignas(kCacheLine) Real results[kTileClasses];
      fragment.load(problem.out, offset, results);
      if (problem.logs()) {
        for (int i = 0; i < fragment.count(); ++i) results[i] += by;
      } else {
        for (int i = 0; i < fragment.count(); ++i) results[i] *= by;
      }
      fragment.store(problem.out, offset, results);
    }
  }
}

template <class Real>
void write_product(const ProductProblem& problem, const LinearWorkTile& work_tile,
                   std::byte* memory, int64_t pitch) {
  auto* values = reinterpret_cast<Real*>(memory);
  for (int64_t row = work_tile.rows.first; row < work_tile.rows.last; ++row, values += pitch) {
    for_each_fragment(problem.entries, work_tile.classes, [&](const Fragment& fragment) HWY_ATTR {
      problem.write(row, work_tile.part, fragment,
                    values + (fragment.entry(0) - work_tile.classes.first));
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
void pour_into(void (*epilogue)(const Problem&, const LinearWorkTile&, std::byte*, int64_t),
               int threads, const Problem& problem, std::byte* workspace) {
  const LogitTile tile(problem);
  tile.share_out(threads, workspace, 0, [&](const LinearWorkTile& work_tile, std::byte* scratch) {
    tile.fill(work_tile, work_tile.classes, scratch);
    epilogue(problem, work_tile, scratch, tile.pitch());
  });
}

}  // namespace

Tiling tiling(int /*threads*/, const LinearProblem& problem) { return tiling_of(problem); }
Tiling tiling(int /*threads*/, const ProductProblem& problem) {
  return tiling_of(problem, problem.may_have_parts());
}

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
  if (problem.logits.chunks == 1) return;
  auto* pass =
      problem.wide ? SOFTFUSE_DISPATCH(correct<double>) : SOFTFUSE_DISPATCH(correct<float>);
  parallel_for(problem.rows.count * problem.logits.chunks,
               useful_threads(threads, problem.rows.count * problem.length()),
               [&](int64_t first, int64_t last, int /*thread*/) { pass(problem, first, last); });
}

void run(int threads, const ProductProblem& problem, std::byte* workspace) {
  ProductProblem live = problem;
  live.logits = problem.logits.live_part();
  const bool adds_nothing = live.logits.features() == 0 && live.blend.adds;
  if (live.logits.height() == 0 || (adds_nothing && live.logits.parts == 1)) return;
  pour_into(live.wide ? SOFTFUSE_DISPATCH(write_product<double>)
                      : SOFTFUSE_DISPATCH(write_product<float>),
            threads, live, workspace);
}

}  // namespace softfuse::cpu
#endif
