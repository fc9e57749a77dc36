// attention: a tile of k and v is copied once for all of a work tile's rows. These pass by in
// bands, whose scores stay in the first-level cache from one product to the next.
#include "core/attention/attention.h"

#include <utility>

#include "cpu/attention/pages.h"
#include "cpu/attention/repair.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/matmul/work_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/attention/dots-inl.h"
#include "cpu/attention/masks-inl.h"
#include "cpu/matmul/online_softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Real, class Problem>
class WorkTile {
 public:
  WorkTile(const Problem& problem, const MatmulWorkTile& work_tile, const TileSizes& sizes,
           std::byte* scratch)
      : problem_(problem),
        work_tile_(work_tile),
        target_(problem.template target<Real>(work_tile)),
        blocks_(problem.block_mask.at(work_tile.matrix)),
        queries_(scratch, sizes.rows, problem.depth()),
        dots_(scratch, problem, problem.depth(), sizes.keys),
        values_(scratch, sizes.keys, sizes.columns),
        scores_(scratch, kBandRows, sizes.keys),
        weights_(scratch, kBandRows, sizes.keys),
        acc_(scratch, sizes.rows, sizes.columns),
        gathered_k_(std::exchange(scratch, scratch + gathered_bytes(problem, problem.depth()))),
        gathered_v_(std::exchange(scratch, scratch + gathered_bytes(problem, sizes.columns))),
        rows_(reinterpret_cast<SourceRow<Real>*>(scratch)),
        running_(reinterpret_cast<RunningState<Real>*>(rows_ + sizes.rows)) {
    for (int64_t i = 0; i < target_.rows; ++i) {
      std::construct_at(rows_ + i, problem.template row<Real>(work_tile.matrix * problem.height() +
                                                              work_tile.rows.first + i));
      std::construct_at(running_ + i);
    }
    queries_.load(
        problem.q.at(problem.batch, work_tile.matrix).cut(work_tile.rows, {0, problem.depth()}));
    acc_.clear(target_.rows);
  }

  void solve() {
    const Span all{0, target_.rows};
    sight_ = seen_by(all, {0, problem_.length()});
    const Span own = problem_.keys_for(work_tile_, sight_, kProductKeys);
    for (int64_t first = own.first; first < own.last; first += kProductKeys) {
      const Span tile =
          shown_keys(blocks_, in_matrix(all), overlap(own, {first, first + kProductKeys}));
      if (tile.size() > 0) add(tile);
    }
    for (int64_t i = 0; i < target_.rows; ++i) {
      Real factor = 1;
      if (problem_.ends_with_sink(work_tile_)) {
        factor = running_[i].add_sink(problem_.template sink<Real>(rows_[i].index));
      }
      factor *= problem_.finish(work_tile_, work_tile_.rows.first + i, running_[i], true);
      acc_.scale_row(i, target_.columns, factor);
      if (!std::isnan(factor) && !are_finite(acc_[i], target_.columns)) {
        repair_result(problem_, work_tile_, i, own, acc_[i]);
      }
    }
    acc_.store(target_);
  }

 private:
  [[nodiscard]] Span in_matrix(Span band) const {
    return {work_tile_.rows.first + band.first, work_tile_.rows.first + band.last};
  }

  [[nodiscard]] Span seen_by(Span band, Span among) const {
    Span keys{};
    for (int64_t i = band.first; i < band.last; ++i) keys = hull(keys, rows_[i].visible);
    return shown_keys(blocks_, in_matrix(band), overlap(among, keys));
  }

  MatrixView read(const MatrixView& matrix, Span tile, Span columns, std::byte* /*scratch*/) const {
    return matrix.cut(tile, columns);
  }
  MatrixView read(const PagedMatrix& matrix, Span tile, Span columns, std::byte* scratch) const {
    return gather_pages(matrix.with_columns(columns), tile, sight_, scratch);
  }

  void add_from_pages(Span keys) {
    const int64_t rows = target_.rows;
    const PagedRows k(problem_.k_of(work_tile_), keys, sight_);
    const PagedRows v(problem_.v_of(work_tile_).with_columns(work_tile_.columns), keys, sight_);
    scores_.clear(rows);
    multiply_by_lines(scores_, queries_, rows, k.list(), true);
    exponentiate_band({0, rows}, keys);
    multiply_by_lines(acc_, weights_, rows, v.list(), false);
  }

  void add(Span tile) {
    if constexpr (kIsPaged<Problem>) {
      const bool has_lines = problem_.k.first.column_step == 1 && problem_.v.first.column_step == 1;
      // Without a table, there may be a backward pass, which has to agree on the scores.
      if (target_.rows <= kFewQueries && has_lines && !is_float8(problem_.k.first.dtype) &&
          problem_.has_table()) {
        if (const Span keys = overlap(tile, sight_); keys.size() > 0) add_from_pages(keys);
        return;
      }
    }
    const MatrixView k = read(problem_.k_of(work_tile_), tile, {0, problem_.depth()}, gathered_k_);
    const MatrixView v = read(problem_.v_of(work_tile_), tile, work_tile_.columns, gathered_v_);
    const bool reads_in_place =
        target_.rows <= kFewQueries && v.column_step == 1 && !problem_.is_invariant;
    dots_.load(k);
    if (!reads_in_place) values_.load(v);
    for (int64_t first = 0; first < target_.rows; first += kBandRows) {
      const Span band = overlap({0, target_.rows}, {first, first + kBandRows});
      const Span seen = seen_by(band, tile);
      if (seen.size() == 0) continue;
      const Span own{(seen.first - tile.first) & -kLanes<Real>, seen.last - tile.first};
      dots_.take(scores_, queries_.from(first, 0), band.size(), own);
      exponentiate_band(band, {tile.first + own.first, seen.last});
      if (reads_in_place) {
        multiply_few_rows(acc_.from(first, 0), weights_, band.size(),
                          v.cut(own, {0, v.columns}).transposed());
      } else {
        multiply_add(acc_.from(first, 0), Left<Real>::of(weights_), values_.from(own.first, 0),
                     band.size(), target_.columns, own.size());
      }
    }
  }

  HWY_NOINLINE void exponentiate_band(Span band, Span keys) {
    const Fragment fragment(problem_.entries, keys.first, static_cast<int>(keys.size()));
    const bool full = is_full(blocks_, in_matrix(band), keys);
    for (int64_t i = band.first; i < band.last; ++i) {
      Real* scores = scores_[i - band.first];
      Real* weights = weights_[i - band.first];
      if constexpr (kIsPaged<Problem>) {
        if (problem_.k_scale.changes()) {
          scores_.scale_row(i - band.first, keys.size(),
                            problem_.template scale_of<Real>(problem_.k_scale, work_tile_.sequence,
                                                             rows_[i].index));
        }
      }
      score_row(problem_, rows_[i], fragment, full, scores);
      const Real rescale = exponentiate(problem_, rows_[i], fragment, scores, running_[i], weights,
                                        reinterpret_cast<std::uintptr_t>(scores + scores_.pitch));
      if (rescale != 1) acc_.scale_row(i, target_.columns, rescale);
    }
  }

  const Problem& problem_;
  MatmulWorkTile work_tile_;
  MatrixView target_;
  BlockMask::OfMatrix blocks_;
  Tile<Real> queries_;
  Dots<Real> dots_;
  Tile<Real> values_;
  Tile<Real> scores_;
  Tile<Real> weights_;
  Tile<Real> acc_;
  std::byte* gathered_k_;
  std::byte* gathered_v_;
  SourceRow<Real>* rows_;
  RunningState<Real>* running_;
  Span sight_{};
};

template <class Problem>
void solve(const Problem& problem, int64_t index, std::byte* scratch) {
  const TileSizes sizes(problem);
  const MatmulWorkTile work_tile = problem.work_tile(index);
  if (problem.wide) {
    WorkTile<double, Problem>(problem, work_tile, sizes, scratch).solve();
  } else {
    WorkTile<float, Problem>(problem, work_tile, sizes, scratch).solve();
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

template <class Problem>
int64_t thread_bytes(const Problem& problem) {
  constexpr int64_t kRowBytes = sizeof(SourceRow<double>) + sizeof(RunningState<double>);
  const TileSizes sizes(problem);
  return sizes.bytes(sizes.rows, problem.depth()) + sizes.strip_bytes(problem.depth(), sizes.keys) +
         sizes.bytes(2 * kBandRows, sizes.keys) +
         sizes.bytes(sizes.keys + sizes.rows, sizes.columns) +
         gathered_bytes(problem, problem.depth()) + gathered_bytes(problem, sizes.columns) +
         round_up(sizes.rows * kRowBytes, kCacheLine);
}

template <class Problem>
void attend(int threads, const Problem& problem, std::byte* workspace) {
  solve_work_tiles(threads, problem, workspace, thread_bytes(problem),
                   SOFTFUSE_DISPATCH(solve<Problem>));
  merge_parts(threads, problem);
}

}  // namespace

Tiling tiling(int /*threads*/, const AttentionProblem& problem) {
  const int64_t height = problem.is_invariant ? kAttentionRows : problem.height();
  const int64_t tiles = ceil_div(height, kAttentionRows);
  const auto rows = static_cast<int>(round_up(ceil_div(height, tiles), kBandRows));
  return {.rows = rows, .keys = kProductKeys, .columns = kProductColumns, .slots = 32};
}

std::size_t workspace_size(int threads, const AttentionProblem& problem) {
  return team_bytes(threads, problem, thread_bytes(problem));
}

std::size_t workspace_size(int threads, const PagedProblem& problem) {
  return list_bytes(problem) + team_bytes(threads, problem, thread_bytes(problem));
}

void run(int threads, const AttentionProblem& problem, std::byte* workspace) {
  attend(threads, problem, workspace);
}

void run(int threads, const PagedProblem& problem, std::byte* workspace) {
  attend(threads, with_listed_tiles(problem, workspace), workspace + list_bytes(problem));
}

}  // namespace softfuse::cpu
#endif
