// One row at a time, with vectors along it.
#include <algorithm>
#include <array>

#include "cpu/isa.h"
#include "cpu/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/row_tiles.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/row_access-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

int leaf_length(const RowProblem& problem, int64_t leaf) {
  return static_cast<int>(std::min<int64_t>(problem.length() - leaf * kRowLeaf, kRowLeaf));
}

State<double> merge_tree(const State<double>* leaves, int64_t first, int64_t last) {
  if (last - first == 1) return leaves[first];
  const int64_t middle = tree_middle(first, last);
  return merge(merge_tree(leaves, first, middle), merge_tree(leaves, middle, last));
}

template <class Rows, class Real = typename Rows::Real>
class RowSolver {
 public:
  explicit RowSolver(const RowProblem& problem) : rows_(problem), problem_(problem) {}

  // Rows of one leaf go through each step in batches. Alone, a short row would wait on the
  // latency of its own max, sum and division.
  void solve_short_rows(int64_t first, int64_t last) {
    constexpr int kLargestBatch = 8;
    const auto length = static_cast<int>(problem_.length());
    const int pitch = round_up(length, kLanes<Real>);
    const int batch = std::clamp(kRowLeaf / 2 / pitch, 1, kLargestBatch);
    const Score* scores[kLargestBatch];
    Real maxima[kLargestBatch];
    State<double> states[kLargestBatch];

    for (int64_t row = first; row < last; row += batch) {
      const auto size = static_cast<int>(std::min<int64_t>(batch, last - row));
      for (int i = 0; i < size; ++i) {
        scores[i] = rows_.scores(row + i, 0, length, buffer_ + i * pitch);
        maxima[i] = max_of<Real>(scores[i], length);
      }
      for (int i = 0; i < size; ++i) {
        const Upcoming upcoming = rows_.upcoming(row + i, 0, !problem_.reduces());
        states[i] = reduce_leaf(scores[i], length, maxima[i], weights_ + i * pitch, upcoming);
      }
      for (int i = 0; i < size; ++i) {
        if (problem_.reduces()) {
          problem_.write_result(row + i, states[i]);
        } else if (problem_.logs()) {
          write_logs(row + i, 0, length, scores[i], Normaliser<Real>::of(states[i], true));
        } else {
          write_weights(row + i, 0, length, weights_ + i * pitch,
                        leaf_factor(states[i].max, states[i]));
        }
      }
    }
  }

  // Softmax keeps the row's exponentials in `weights`, and log_softmax finds the row still in
  // cache.
  void solve_long_row(int64_t row, Real* weights) {
    const int64_t leaves = ceil_div(problem_.length(), kRowLeaf);
    const bool keeps = problem_.sink == Sink::kSoftmax;
    State<double> states[kKeptLeaves];
    for (int64_t leaf = 0; leaf < leaves; ++leaf) {
      states[leaf] =
          reduce(row, leaf, keeps ? weights + leaf * kRowLeaf : weights_, !problem_.reduces());
    }

    const State<double> state = merge_tree(states, 0, leaves);
    if (problem_.reduces()) {
      problem_.write_result(row, state);
    } else if (!keeps) {
      normalise(row, 0, leaves, state);
    } else {
      for (int64_t leaf = 0; leaf < leaves; ++leaf) {
        write_weights(row, leaf * kRowLeaf, leaf_length(problem_, leaf), weights + leaf * kRowLeaf,
                      leaf_factor(states[leaf].max, state));
      }
    }
  }

  State<double> reduce(int64_t row, int64_t leaf) { return reduce(row, leaf, weights_, false); }

  void normalise(int64_t row, int64_t first, int64_t last, const State<double>& state) {
    const auto logs = Normaliser<Real>::of(state, true);
    for (int64_t leaf = first; leaf < last; ++leaf) {
      const int64_t start = leaf * kRowLeaf;
      const int count = leaf_length(problem_, leaf);
      const Score* scores = rows_.scores(row, start, count, buffer_);
      if (problem_.logs()) {
        write_logs(row, start, count, scores, logs);
        continue;
      }
      const Real max = max_of<Real>(scores, count);
      const auto shift = splat(shift_for(max));
      const auto factor = splat(leaf_factor(max, state));
      Prefetcher<Real, Score> prefetcher(rows_.upcoming(row, start, true));
      rows_.template write<Sink::kSoftmax>(
          row, start, count, scores, [=, &prefetcher](Vector<Real> score) HWY_ATTR {
            prefetcher.advance(1);
            return hn::Mul(bounded_exp(hn::Sub(score, shift)), factor);
          });
    }
  }

 private:
  using Score = typename Rows::Score;

  // A probability is exp(score - its leaf's max) times this, whether that exponential was kept or
  // is computed again; so a row has the same bits however its leaves were shared among threads.
  HWY_INLINE static Real leaf_factor(double leaf_max, const State<double>& row) {
    const double inverse = 1 / total(row.sum);
    const double factor = leaf_max == row.max ? inverse : exp_below(leaf_max, row.max) * inverse;
    return std::isnan(factor) ? kNaN<Real> : static_cast<Real>(factor);  // See TiesUpBFloat16.
  }

  State<double> reduce(int64_t row, int64_t leaf, Real* weights, bool writes_soon) {
    const int64_t start = leaf * kRowLeaf;
    const int count = leaf_length(problem_, leaf);
    const Score* scores = rows_.scores(row, start, count, buffer_);
    return reduce_leaf(scores, count, max_of<Real>(scores, count), weights,
                       rows_.upcoming(row, start, writes_soon));
  }

  HWY_INLINE void write_weights(int64_t row, int64_t start, int count, const Real* weights,
                                Real factor) {
    rows_.template write<Sink::kSoftmax>(row, start, count, weights,
                                         [=](Vector<Real> weight)
                                             HWY_ATTR { return hn::Mul(weight, splat(factor)); });
  }

  HWY_INLINE void write_logs(int64_t row, int64_t start, int count, const Score* scores,
                             Normaliser<Real> logs) {
    rows_.template write<Sink::kLogSoftmax>(
        row, start, count, scores, [=](Vector<Real> score) HWY_ATTR {
          return hn::Sub(hn::Sub(score, splat(logs.max)), splat(logs.factor));
        });
  }

  alignas(kCacheLine) Real buffer_[kRowLeaf];  // For scores that are not read where they lie.
  alignas(kCacheLine) Real weights_[kRowLeaf];
  Rows rows_;
  const RowProblem& problem_;
};

template <class Rows>
void solve(const RowProblem& problem, int64_t first, int64_t last, std::byte* scratch) {
  RowSolver<Rows> solver(problem);
  if (problem.length() <= kRowLeaf) {
    solver.solve_short_rows(first, last);
    return;
  }
  for (int64_t row = first; row < last; ++row) {
    solver.solve_long_row(row, reinterpret_cast<typename Rows::Real*>(scratch));
  }
}

template <class Rows>
void reduce(const RowProblem& problem, int64_t row, int64_t leaf, State<double>* state,
            std::byte* /*scratch*/) {
  *state = RowSolver<Rows>(problem).reduce(row, leaf);
}

template <class Rows>
void normalise(const RowProblem& problem, int64_t row, int64_t first, int64_t last,
               const State<double>* state, std::byte* /*scratch*/) {
  RowSolver<Rows>(problem).normalise(row, first, last, *state);
}

template <class Rows>
constexpr TileKernels kTable{
    .solve = solve<Rows>, .reduce_leaf = reduce<Rows>, .normalise = normalise<Rows>};

TileKernels pick_row_kernels(const RowProblem& problem) {
  const bool plain = problem.is_plain() && problem.has_unit_stride();
  if (problem.wide) {
    return plain && problem.x.dtype == DType::kFloat64 ? kTable<PlainRows<double, double>>
                                                       : kTable<GeneralRows<double>>;
  }
  if (!plain) return kTable<GeneralRows<float>>;
  return visit_narrow_dtype(problem.x.dtype,
                            []<class T>(T /*element*/) { return kTable<PlainRows<float, T>>; });
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

TileKernels row_kernels(const RowProblem& problem) {
  return SOFTFUSE_DISPATCH(pick_row_kernels)(problem);
}

}  // namespace softfuse::cpu
#endif
