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
#include "cpu/simd/operands-inl.h"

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
  if (problem.has_score_options()) {
    const SourceRow<Real> row = problem.row<Real>(index);
    for_each_fragment(problem.entries, work_tile.classes, [&](const Fragment& fragment) HWY_ATTR {
      problem.score(row, problem.visible_part(row, fragment),
                    scores + (fragment.entry(0) - work_tile.classes.first));
    });
  }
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

// Rounds a tile of sums straight into their place. Returns false if it is not that simple.
template <class Real>
bool write_rounded(const ProductProblem& problem, const LinearWorkTile& work_tile,
                   const Real* values, int64_t pitch) {
  if constexpr (kHasPairs<Real>) {
    const Matrix& out = problem.out;
    const auto factor =
        static_cast<float>(problem.blend.factor != nullptr ? problem.blend.factor->value : 1);
    if (out.dtype != DType::kBFloat16 || out.entries.step[0] != 1 || problem.logits.parts > 1 ||
        problem.blend.adds || factor == 0 || !has_pairs_of_bfloat16(linear_engine_of(problem))) {
      return false;
    }
    for (int64_t row = work_tile.rows.first; row < work_tile.rows.last; ++row, values += pitch) {
      transform<float>(values, out.at<FlushedBFloat16>(problem.rows, row) + work_tile.classes.first,
                       static_cast<int>(work_tile.classes.size()),
                       [=](Vector<float> sums) HWY_ATTR { return hn::Mul(sums, splat(factor)); });
    }
    return true;
  }
  return false;
}

template <class Real>
void write_product(const ProductProblem& problem, const LinearWorkTile& work_tile,
                   std::byte* memory, int64_t pitch) {
  auto* values = reinterpret_cast<Real*>(memory);
  if (write_rounded(problem, work_tile, values, pitch)) return;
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

// Or nothing, if tiles do not write evenly spaced rows of it.
MatrixView out_of(const ProductProblem& problem) {
  if (problem.rows.rank > 1 || problem.logits.parts > 1) return {};
  const Matrix& out = problem.out;
  return {out.data,
          out.dtype,
          problem.logits.height(),
          problem.logits.classes(),
          out.strides.step[0],
          out.entries.step[0]};
}

// Each tile packs its operands anew, so a long sum's parts are cut no further than the threads
// need. With pairs, an entry's bits do not depend on its tile.
ProductProblem for_team(int threads, ProductProblem problem) {
  Logits& logits = problem.logits;
  if (logits.parts > 1 && has_pairs_of_bfloat16(linear_engine_of(problem))) {
    const int64_t tiles = std::min<int64_t>(threads, 2 * kFewestLinearWorkTiles);
    logits.set_tiling(tiling_of(problem, ceil_div(tiles, logits.parts)));
  }
  return problem;
}

// Likewise for its rows. The chunks stay, since their states decide the bits.
LinearProblem for_team(int threads, LinearProblem problem) {
  Logits& logits = problem.logits;
  const Engine engine = linear_engine_of(problem);
  if (has_pairs_of_bfloat16(engine) && logits.row_tiles > 1) {
    Tiling tiling = logits.tiling;
    const int fewest = threads == 1 ? 1 : 4 * std::min(threads, kFewestLinearWorkTiles / 4);
    tiling.rows = tile_rows_for(logits, engine, tiling.columns, fewest);
    logits.set_tiling(tiling);
  }
  return problem;
}

}  // namespace

Tiling tiling(int /*threads*/, const LinearProblem& problem) { return tiling_of(problem); }

// A long sum's parts make up for few tiles.
Tiling tiling(int /*threads*/, const ProductProblem& problem) {
  constexpr int kFeaturesPerPart = 4096;
  constexpr int kMostParts = 4;
  const int64_t parts = problem.may_have_parts() ? problem.logits.features() / kFeaturesPerPart : 1;
  return tiling_of(problem, kFewestLinearWorkTiles / std::clamp<int64_t>(parts, 1, kMostParts));
}

std::size_t workspace_size(int threads, const LinearProblem& problem) {
  return LogitTile(for_team(threads, problem)).workspace_size(threads, 0);
}

std::size_t workspace_size(int threads, const ProductProblem& problem) {
  return LogitTile(for_team(threads, problem)).workspace_size(threads, 0);
}

void run(int threads, const LinearProblem& problem, std::byte* workspace) {
  LogitTile(for_team(threads, problem))
      .pour_all(
          problem.wide ? SOFTFUSE_DISPATCH(normalise<double>) : SOFTFUSE_DISPATCH(normalise<float>),
          threads, problem, MatrixView{}, workspace);
  if (problem.logits.chunks == 1) return;
  auto* pass =
      problem.wide ? SOFTFUSE_DISPATCH(correct<double>) : SOFTFUSE_DISPATCH(correct<float>);
  parallel_for(problem.rows.count * problem.logits.chunks,
               useful_threads(threads, problem.rows.count * problem.length()),
               [&](int64_t first, int64_t last, int /*thread*/) { pass(problem, first, last); });
}

void run(int threads, const ProductProblem& problem, std::byte* workspace) {
  const ProductProblem whole = for_team(threads, problem);
  ProductProblem live = whole;
  live.logits = whole.logits.live_part();
  const bool adds_nothing = live.logits.features() == 0 && live.blend.adds;
  if (live.logits.height() == 0 || (adds_nothing && live.logits.parts == 1)) return;
  LogitTile(whole)
      .for_part(live.logits)
      .pour_all(live.wide ? SOFTFUSE_DISPATCH(write_product<double>)
                          : SOFTFUSE_DISPATCH(write_product<float>),
                threads, live, out_of(live), workspace);
}

}  // namespace softfuse::cpu
#endif
