// Every mainloop of attention's backward pass, for any type, strides and options. A block makes
// each square tile of scores again. What has to be transposed passes through shared memory.
#include "cuda/attention/panels.cuh"
#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda {
namespace {

template <class T>
constexpr int kThreads = kDepth<T> / kWarpRows * kWarpSize;
// Registers must not keep out a block that a small panel has made room for.
template <class T, int kColumns>
constexpr int kBlocks = kColumns < kPanel<T> ? 5 : 1;

template <class T, bool kPlain, int kColumns>
class Mainloop {
 public:
  using Real = Arithmetic<T>;
  static constexpr int kSide = kDepth<T>;

  __device__ __forceinline__ Mainloop(const AttentionGradientProblem& problem, Span columns)
      : problem_(problem),
        first_row_(warp_index() * kWarpRows),
        own_panel_(problem.side == Side::kScores ? -1
                                                 : static_cast<int>(columns.first / kPanel<T>)) {}

  // `seen` is what the tile's rows see of its keys.
  __device__ __forceinline__ void add(const ScoreTile& tile, Span seen) {
    TileAccumulator scores;
    TileAccumulator gradients;
    // Keys that no row sees may be NaN, which a gradient of 0 would not silence.
    multiply(tile, problem_.loops_over_rows() ? problem_.length() : seen.last, scores, gradients);
    differentiate(tile, scores, gradients);

    if (!kPlain && problem_.side == Side::kScores) {
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) acc_.values[i] += gradients.values[i];
      return;
    }
    Left<T> left;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real row[kRowSlots<T>];
      gradients.get_row(half, row);
      left.set_row(half, row);
      if (problem_.loops_over_rows()) write_slots(square(), first_row_ + row_in_warp(half), 0, row);
    }
    Panel right = keys();
    if (problem_.loops_over_rows()) {
      __syncthreads();
      left = Left<T>::template load<true>(square().from(0, first_row_));
      right = problem_.wants_values() ? upstream() : queries();
    }
    const int64_t columns = problem_.wants_values() ? problem_.width() : problem_.depth();
    multiply_add<false, Range::kAny>(acc_, left, right, padded_columns<T>(columns, own_panel_),
                                     problem_.tf32);
  }

  __device__ __forceinline__ void store(int64_t index) {
    const MatrixView target =
        problem_.work_tile(index).target.cut({first_row_, first_row_ + kWarpRows}, {0, kColumns});
    __syncthreads();
    if (!kPlain && problem_.side == Side::kScores) {
      TileAccumulator total;
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) total.values[i] = acc_.values[i];
      if (problem_.sums_keys) add_keys_into_first(total);
      store_accumulator<T, true>(target, total, queries().end(first_row_));
      return;
    }
    if (!kPlain && problem_.wants_values()) {
      const auto scale = static_cast<Real>(problem_.dropout.scale);
      acc_.map([&](int /*half*/, int /*slot*/, Real sum) { return sum * scale; });
    }
    store_accumulator<T, false>(target, acc_, queries().end(first_row_));
    check_query_gradients(problem_, index, first_row_, acc_);
  }

 private:
  using Panel = SharedTile<T, kColumns>;
  using TileAccumulator = Accumulator<Real, kSide>;

  __device__ static Panel queries() { return Panel::in(dynamic_shared_memory()); }
  __device__ static Panel upstream() { return queries().from(kSide, 0); }
  __device__ static Panel keys() { return upstream().from(kSide, 0); }
  __device__ static Panel values() { return keys().from(kSide, 0); }
  __device__ static auto square() { return SharedTile<T, kSide>::in(values().end(kSide)); }

  // The raw scores, and upstream times v transposed. It leaves the work tile's own panel staged.
  __device__ __forceinline__ void multiply(const ScoreTile& tile, int64_t key_end,
                                           TileAccumulator& scores, TileAccumulator& gradients) {
    const int of_depth = panels_of<T>(problem_.depth());
    const int of_width = panels_of<T>(problem_.width());
    const int panels = max(of_depth, of_width);
    const bool is_staged = panels == 1 && tile.matrix == staged_.matrix;
    const bool has_rows = is_staged && tile.rows.first == staged_.rows.first;
    const bool has_keys = is_staged && problem_.loops_over_rows();
    staged_ = tile;
    const int turns = panels + (own_panel_ >= 0 && own_panel_ < panels - 1 ? 1 : 0);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      const int panel = turn < panels ? turn : own_panel_;
      __syncthreads();
#pragma unroll 1
      for (int second = 0; second < 2; ++second) {
        if (panel >= (second == 0 ? of_depth : of_width)) continue;
        const auto matrix_of = [&](const BatchedView& of_first, const BatchedView& of_second) {
          return operand<T>(second == 0 ? of_first : of_second, problem_.batch, tile.matrix);
        };
        if (!has_rows) {
          stage_panel<kThreads<T>, kSide, false>(queries().from(second * kSide, 0),
                                                 matrix_of(problem_.q, problem_.upstream),
                                                 tile.rows.first, panel);
        }
        if (has_keys || (second == 1 && !problem_.wants_scores())) continue;
        MatrixView matrix = matrix_of(problem_.k, problem_.v);
        matrix.rows = key_end;
        stage_panel<kThreads<T>, kSide, true>(keys().from(second * kSide, 0), matrix,
                                              tile.keys.first, panel);
      }
      commit_staged();
      await_staged();
      __syncthreads();
      if (turn < of_depth) {
        add_dots(scores, queries().from(first_row_, 0), keys(),
                 padded_columns<T>(problem_.depth(), panel), problem_.tf32);
      }
      if (turn < of_width && problem_.wants_scores()) {
        add_dots(gradients, upstream().from(first_row_, 0), values(),
                 padded_columns<T>(problem_.width(), panel), problem_.tf32);
      }
    }
  }

  // Leaves in `gradients` those of the scores, or for the values' sum the probabilities.
  __device__ __forceinline__ void differentiate(const ScoreTile& tile, TileAccumulator& raw,
                                                TileAccumulator& gradients) const {
    using Rows = ThreadRows<T, kPlain>;
    Rows rows(problem_, tile.matrix, tile.rows.first + first_row_);
    const auto key = static_cast<typename Rows::Key>(tile.keys.first);
    if constexpr (!kPlain) rows.check_mask(tile.matrix, tile.rows.first + first_row_, key);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTerms<Real> terms = problem_.terms<Real>(rows[half].index);
      const auto fragment = rows.fragment(half, key);
      Real scores[kRowSlots<T>];
      Real slopes[kRowSlots<T>];
      raw.get_row(half, scores);
      rows.score(half, key, scores, slopes);
      if (problem_.loops_over_rows()) {
        const bool sees_none =
            LaneScope(kQuad).max(Rows::Fragment::max(scores)) == -kInfinity<Real>;
        __syncwarp();
        if (sees_none || terms.is_silent()) silence(first_row_ + row_in_warp(half));
      }
      if (problem_.wants_values()) {
        problem_.exponentiate(rows[half].index, terms, fragment, scores);
        gradients.set_row(half, scores);
      } else {
        Real own[kRowSlots<T>];
        gradients.get_row(half, own);
        problem_.differentiate(rows[half], terms, fragment, scores, slopes, own);
        gradients.set_row(half, own);
      }
    }
  }

  // The row may hold anything, and must not reach the keys that it does not see.
  __device__ __forceinline__ void silence(int row) const {
    const Panel tile = problem_.wants_values() ? upstream() : queries();
#pragma unroll 1
    for (int i = place_in_quad(); i < kColumns; i += kQuad) *tile.at(row, i) = {};
  }

  const AttentionGradientProblem& problem_;
  int first_row_;
  int own_panel_;
  ScoreTile staged_{.matrix = -1};
  Accumulator<Real, kColumns> acc_;
};

template <class T, bool kPlain, int kColumns>
__global__ __launch_bounds__(kThreads<T>, kBlocks<T, kColumns>) void attention_gradient_kernel(
    int64_t first_block, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ MatmulPlan /*plan*/) {
  const FoldWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  Mainloop<T, kPlain, kColumns> mainloop(problem, work_tile.columns);
#pragma unroll 1
  for (int64_t visit = work_tile.visits.first; visit < work_tile.visits.last; ++visit) {
    if constexpr (!kPlain) {
      visit = first_shown(problem, {visit, work_tile.visits.last}, 1,
                          [&](int64_t each) { return problem.tile(work_tile, each); });
      if (visit == work_tile.visits.last) break;
    }
    const ScoreTile tile = problem.tile(work_tile, visit);
    const Span keys = keys_in_warp(problem, tile.matrix, tile.rows);
    if (const Span seen = overlap(tile.keys, keys); seen.size() > 0) {
      mainloop.add(tile, seen);
    } else {
      visit += problem.hidden_visits(tile, keys) - 1;
    }
  }
  // Found again, so that it takes no registers on the way.
  mainloop.store(opaque(first_block) + blockIdx.x);
}

}  // namespace

void launch_attention(const Queue& queue, const AttentionGradientProblem& problem,
                      const MatmulPlan& plan) {
  launch_form(queue, problem, plan, [&]<class T, class Plain>(T, Plain) {
    return plan.tiling.columns < kPanel<T>
               ? attention_gradient_kernel<T, Plain::value, kSmallPanel<T>>
               : attention_gradient_kernel<T, Plain::value, kPanel<T>>;
  });
}

}  // namespace softfuse::cuda
