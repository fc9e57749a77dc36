// The rows of one of attention's work tiles, from their queries to their results.
#if defined(SOFTFUSE_CPU_ATTENTION_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_ATTENTION_ROWS_INL_H_
#undef SOFTFUSE_CPU_ATTENTION_ROWS_INL_H_
#else
#define SOFTFUSE_CPU_ATTENTION_ROWS_INL_H_
#endif

#include "cpu/attention/masks-inl.h"
#include "cpu/attention/repair.h"
#include "cpu/matmul/online_softmax-inl.h"
#include "cpu/matmul/work_tiles.h"
#include "cpu/simd/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real, class Problem>
class AttendingRows {
 public:
  // Takes attending_bytes() from the front of `scratch`.
  AttendingRows(const Problem& problem, const MatmulWorkTile& work_tile, const TileSizes& sizes,
                std::byte*& scratch)
      : queries(scratch, sizes.engine, sizes.rows, problem.depth()),
        weights(scratch, sizes.weight_rows() + 1, sizes.keys),
        scores(weights.from(1, 0)),
        acc(scratch, sizes.rows, sizes.columns),
        problem_(problem),
        work_tile_(work_tile),
        target_(problem.template target<Real>(work_tile)),
        blocks_(problem.block_mask.at(work_tile.matrix)),
        rows_(reinterpret_cast<SourceRow<Real>*>(scratch)),
        running_(reinterpret_cast<RunningState<Real>*>(rows_ + sizes.rows)) {
    scratch += sizes.row_state_bytes();
    for (int64_t i = 0; i < count(); ++i) {
      std::construct_at(rows_ + i, problem.template row<Real>(work_tile.matrix * problem.height() +
                                                              work_tile.rows.first + i));
      std::construct_at(running_ + i);
    }
    queries.load(
        problem.q.at(problem.batch, work_tile.matrix).cut(work_tile.rows, {0, problem.depth()}));
    acc.clear(count());
    sight_ = seen_by({0, count()}, {0, problem.length()});
    own_ = problem.keys_for(work_tile, sight_, kProductKeys);
  }

  [[nodiscard]] const MatmulWorkTile& work_tile() const { return work_tile_; }
  [[nodiscard]] int64_t count() const { return target_.rows; }
  [[nodiscard]] int64_t columns() const { return target_.columns; }
  [[nodiscard]] Span sight() const { return sight_; }
  [[nodiscard]] int64_t key_tiles() const { return ceil_div(own_.size(), kProductKeys); }

  // Without the keys at its ends that a mask hides.
  [[nodiscard]] Span key_tile(int64_t i) const {
    const int64_t first = own_.first + i * kProductKeys;
    return shown_keys(blocks_, in_matrix({0, count()}),
                      overlap(own_, {first, first + kProductKeys}));
  }

  [[nodiscard]] Span seen_by(Span band, Span among) const {
    Span keys{};
    for (int64_t i = band.first; i < band.last; ++i) keys = hull(keys, rows_[i].visible);
    return shown_keys(blocks_, in_matrix(band), overlap(among, keys));
  }

  // From the dots in `scores` to `weights`.
  HWY_NOINLINE void exponentiate_band(Span band, Span keys) {
    const Fragment fragment(problem_.entries, keys.first, static_cast<int>(keys.size()));
    const bool full = is_full(problem_, blocks_, in_matrix(band), keys);
    // All maxima come first, or each row would wait for its own. A plain row is scaled on the way.
    Real maxima[kLargestBand];
    Real scales[kLargestBand];
    for (int64_t i = 0; i < band.size(); ++i) {
      const SourceRow<Real>& row = rows_[band.first + i];
      const Real k_scale = problem_.template k_scale_of<Real>(work_tile_, row.index);
      if (k_scale != 1) scores.scale_row(i, keys.size(), k_scale);
      const bool is_plain = full && std::is_same_v<Real, float> && row.scorer.only_scales_down();
      if (is_plain) {
        problem_.visible_part(row, fragment).hide(scores[i]);
      } else {
        score_row(problem_, row, fragment, full, scores[i]);
      }
      scales[i] = is_plain ? row.scorer.scale : 1;
      maxima[i] = max_of<Real>(scores[i], fragment.count()) * scales[i];
    }
    with_weight_for<Real>(queries.engine(), [&]<class Weight>(Weight /*weight*/) HWY_ATTR {
      for (int64_t i = 0; i < band.size(); ++i) {
        const int64_t row = band.first + i;
        const Real rescale = exponentiate<ResultFor<Weight>>(
            problem_, rows_[row], fragment, scores[i], maxima[i], running_[row],
            reinterpret_cast<Weight*>(weights[i]), NoPrefetcher(),
            [scale = scales[i]](Vector<Real> dots)
                HWY_ATTR { return hn::Mul(dots, splat(scale)); });
        if (rescale != 1) acc.scale_row(row, columns(), rescale);
      }
    });
  }

  void finish() {
    for (int64_t i = 0; i < count(); ++i) {
      Real factor = 1;
      if (problem_.ends_with_sink(work_tile_)) {
        factor = running_[i].add_sink(problem_.template sink<Real>(rows_[i].index));
      }
      factor *= problem_.finish(work_tile_, work_tile_.rows.first + i, running_[i], true);
      acc.scale_row(i, columns(), factor);
      if (!std::isnan(factor) && !are_finite(acc[i], columns())) {
        repair_result(problem_, work_tile_, i, own_, acc[i]);
      }
    }
    acc.store(target_);
  }

  LeftTile<Real> queries;
  // Of a band, in the engine's form. Each row takes the place of the scores of the row before.
  Tile<Real> weights;
  Tile<Real> scores;
  Tile<Real> acc;

 private:
  [[nodiscard]] Span in_matrix(Span band) const {
    return {work_tile_.rows.first + band.first, work_tile_.rows.first + band.last};
  }

  const Problem& problem_;
  MatmulWorkTile work_tile_;
  MatrixView target_;
  BlockMask::OfMatrix blocks_;
  SourceRow<Real>* rows_;
  RunningState<Real>* running_;
  Span sight_{};
  Span own_{};
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
