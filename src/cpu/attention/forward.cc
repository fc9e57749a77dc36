// attention: a tile of k and v is copied once for all of a work tile's rows. These pass by in
// bands, whose scores stay in the first-level cache from one product to the next.
#include "core/attention/attention.h"

#include "cpu/attention/pages.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/matmul/work_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/attention/decode-inl.h"
#include "cpu/attention/dots-inl.h"
#include "cpu/attention/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Real, class Problem>
class WorkTile {
 public:
  WorkTile(const Problem& problem, const MatmulWorkTile& work_tile, const TileSizes& sizes,
           std::byte* scratch)
      : problem_(problem),
        scope_(sizes.engine),
        band_rows_(sizes.band_rows()),
        rows_(problem, work_tile, sizes, scratch),
        dots_(scratch, problem, problem.depth(), sizes.keys),
        weights_(rows_.weights, sizes.engine),
        values_(scratch, sizes.engine, sizes.keys, sizes.columns),
        gathered_k_(scratch),
        gathered_v_(scratch + gathered_bytes(problem, problem.depth())) {}

  void solve() {
    for (int64_t i = 0; i < rows_.key_tiles(); ++i) {
      if (const Span tile = rows_.key_tile(i); tile.size() > 0) add(tile);
    }
    rows_.finish();
  }

 private:
  MatrixView read(const MatrixView& matrix, Span tile, Span columns, std::byte* /*scratch*/) const {
    return matrix.cut(tile, columns);
  }
  MatrixView read(const PagedMatrix& matrix, Span tile, Span columns, std::byte* scratch) const {
    return gather_pages(matrix.with_columns(columns), tile, rows_.sight(), scratch);
  }

  void add(Span tile) {
    const MatmulWorkTile& work_tile = rows_.work_tile();
    const MatrixView k = read(problem_.k_of(work_tile), tile, {0, problem_.depth()}, gathered_k_);
    const MatrixView v = read(problem_.v_of(work_tile), tile, work_tile.columns, gathered_v_);
    const bool reads_in_place = rows_.count() <= kFewQueries && v.column_step == 1 &&
                                !problem_.is_invariant && weights_.engine() == Engine::kFma;
    dots_.load(k);
    if (!reads_in_place) values_.load(v);
    for (int64_t first = 0; first < rows_.count(); first += band_rows_) {
      const Span band = overlap({0, rows_.count()}, {first, first + band_rows_});
      const Span seen = rows_.seen_by(band, tile);
      if (seen.size() == 0) continue;
      const Span own{(seen.first - tile.first) & -values_.step(), seen.last - tile.first};
      dots_.take(rows_.scores, rows_.queries.from(first), band.size(), own);
      rows_.exponentiate_band(band, {tile.first + own.first, seen.last});
      const Tile<Real> acc = rows_.acc.from(first, 0);
      if (reads_in_place) {
        multiply_few_rows(acc, rows_.weights, band.size(), v.cut(own, {0, v.columns}).transposed());
      } else {
        multiply(acc, weights_, values_.from(own.first, 0), band.size(), rows_.columns(),
                 own.size());
      }
    }
  }

  const Problem& problem_;
  EngineScope scope_;
  int64_t band_rows_;
  AttendingRows<Real, Problem> rows_;
  Dots<Real> dots_;
  LeftTile<Real> weights_;
  RightTile<Real> values_;
  std::byte* gathered_k_;
  std::byte* gathered_v_;
};

template <class Real, class Problem>
void solve_in(const Problem& problem, const MatmulWorkTile& work_tile, int64_t bundle,
              std::byte* scratch) {
  if constexpr (kIsPaged<Problem>) {
    if (decodes(problem, work_tile)) {
      // The work tile of a bundle's first head does the work of all.
      if (work_tile.matrix % bundle == 0) decode<Real>(problem, work_tile, bundle, scratch);
      return;
    }
  }
  WorkTile<Real, Problem>(problem, work_tile, TileSizes(problem), scratch).solve();
}

template <class Problem>
void solve(const Problem& problem, int64_t index, int64_t bundle, std::byte* scratch) {
  (problem.wide ? solve_in<double, Problem>
                : solve_in<float, Problem>)(problem, problem.work_tile(index), bundle, scratch);
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

// Of AttendingRows.
int64_t attending_bytes(const TileSizes& sizes, int64_t depth) {
  return sizes.left_bytes(sizes.rows, depth) + sizes.bytes(sizes.weight_rows() + 1, sizes.keys) +
         sizes.bytes(sizes.rows, sizes.columns) + sizes.row_state_bytes();
}

template <class Problem>
int64_t thread_bytes(const Problem& problem, int64_t bundle) {
  const TileSizes sizes(problem);
  const int64_t depth = problem.depth();
  return std::max(attending_bytes(sizes, depth) + sizes.right_bytes(depth, sizes.keys) +
                      sizes.right_bytes(sizes.keys, sizes.columns) +
                      gathered_bytes(problem, depth) + gathered_bytes(problem, sizes.columns),
                  bundle * attending_bytes(decoding_sizes(problem), depth));
}

template <class Problem>
void attend(int threads, const Problem& problem, int64_t bundle, std::byte* workspace) {
  auto* solve = SOFTFUSE_DISPATCH(solve<Problem>);
  share_work_tiles(
      team_for(threads, problem), problem.work_tiles(), workspace, thread_bytes(problem, bundle),
      [&](int64_t work_tile, std::byte* scratch) { solve(problem, work_tile, bundle, scratch); });
  merge_parts(threads, problem);
}

}  // namespace

Tiling tiling(int /*threads*/, const AttentionProblem& problem) {
  const int64_t height = problem.is_invariant ? kAttentionRows : problem.height();
  const int64_t tiles = ceil_div(height, kAttentionRows);
  const auto rows =
      static_cast<int>(round_up(ceil_div(height, tiles), band_rows_for(engine_of(problem))));
  return {.rows = rows, .keys = kProductKeys, .columns = kProductColumns, .slots = 32};
}

std::size_t workspace_size(int threads, const AttentionProblem& problem) {
  return team_bytes(threads, problem, thread_bytes(problem, 1));
}

std::size_t workspace_size(int threads, const PagedProblem& problem) {
  return list_bytes(problem) +
         team_bytes(threads, problem, thread_bytes(problem, largest_bundle(problem)));
}

void run(int threads, const AttentionProblem& problem, std::byte* workspace) {
  attend(threads, problem, 1, workspace);
}

void run(int threads, const PagedProblem& problem, std::byte* workspace) {
  const PagedProblem listed = with_listed_tiles(problem, workspace);
  attend(threads, listed, bundle_for(listed, team_for(threads, listed)),
         workspace + list_bytes(problem));
}

}  // namespace softfuse::cpu
#endif
