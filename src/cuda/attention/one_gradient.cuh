// A mainloop for one gradient of attention, where five products do not serve: that of a mask or a
// temperature, of a head that is too wide for them, or of an operand that is broadcast unlike the
// others. It makes each tile of scores again.
#pragma once

#include "cuda/attention/gradient_tile.cuh"
#include "cuda/attention/residues.cuh"
#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda {

template <bool kPlain, class Panel>
class OneGradient {
 public:
  using Tile = GradientTile<kPlain, Panel>;
  using T = typename Tile::T;
  using Real = typename Tile::Real;
  using Values = typename Tile::Values;
  static constexpr int kRows = Tile::kRows;
  static constexpr int kKeys = Tile::kKeys;

  __device__ __forceinline__ OneGradient(const AttentionGradientProblem& problem, Span columns)
      : problem_(problem),
        own_panel_(problem.side == Side::kScores ? -1
                                                 : static_cast<int>(columns.first / kPanel<T>)) {}

  // `seen` is what the tile's rows see of its keys.
  __device__ __forceinline__ void add(const ScoreTile& tile, Span seen) {
    Values scores;
    Values terms;
    // Keys that no row sees may be NaN, which a gradient of 0 would not silence.
    multiply(tile, problem_.loops_over_rows() ? problem_.length() : seen.last, scores, terms);
    const auto keep = [&](int half, const Real* row) { terms.set_row(half, row); };
    Tile::differentiate(problem_, tile, scores, terms, keep, keep);

    if (!kPlain && problem_.side == Side::kScores) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) acc_.values[i] += terms.values[i];
      return;
    }
    Left<T> left;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real row[kRowSlots<T>];
      terms.get_row(half, row);
      left.set_row(half, row);
      if (problem_.loops_over_rows()) Tile::write(Tile::square(0), half, row);
    }
    const int columns = padded_columns<T>(
        problem_.wants_values() ? problem_.width() : problem_.depth(), own_panel_);
    if (problem_.loops_over_rows()) {
      Tile::Shape::show();
      add_to_keys(acc_, Tile::square(0),
                  problem_.wants_values() ? Tile::upstream() : Tile::queries(), columns,
                  problem_.tf32);
    } else {
      multiply_add<false, Range::kAny>(acc_, left, Tile::keys(), columns, problem_.tf32);
    }
  }

  __device__ __forceinline__ void store(int64_t index) {
    const MatrixView target = problem_.work_tile(index).target;
    __syncthreads();
    if (!kPlain && problem_.side == Side::kScores) {
      Values total;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) total.values[i] = acc_.values[i];
      if (problem_.sums_keys) add_keys_into_first(total);
      Tile::store_of_scores(target, total);
    } else if (problem_.loops_over_rows()) {
      Tile::store_of_keys(target, acc_,
                          problem_.wants_values() ? static_cast<Real>(problem_.dropout.scale) : 1);
    } else {
      store_warps_rows(target, acc_, Tile::queries());
      check_query_gradients(problem_, index, warps_first_row(), acc_);
    }
  }

 private:
  // The raw scores, and upstream times v transposed. It leaves the work tile's own panel staged.
  __device__ __forceinline__ void multiply(const ScoreTile& tile, int64_t key_end, Values& scores,
                                           Values& dots) {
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
          fill_panel<Tile::kThreads, kRows, false>(Tile::queries().from(second * kRows, 0),
                                                   matrix_of(problem_.q, problem_.upstream),
                                                   tile.rows.first, panel);
        }
        if (has_keys || (second == 1 && !problem_.wants_scores())) continue;
        MatrixView matrix = matrix_of(problem_.k, problem_.v);
        matrix.rows = key_end;
        fill_panel<Tile::kThreads, kKeys, true>(Tile::keys().from(second * kKeys, 0), matrix,
                                                tile.keys.first, panel);
      }
      Tile::Shape::show();
      if (turn < of_depth)
        add_panel(scores, Tile::queries(), Tile::keys(), problem_.depth(), panel);
      if (turn < of_width && problem_.wants_scores())
        add_panel(dots, Tile::upstream(), Tile::values(), problem_.width(), panel);
    }
  }

  // In the order of the other mainloops' sums, even of those that give each panel a block.
  __device__ __forceinline__ void add_panel(Values& sums, Panel rows, Panel keys, int64_t size,
                                            int panel) const {
    const int columns = padded_columns<T>(size, panel);
    if constexpr (Tile::Shape::kMayBeHalf) {
      Values own;
      add_dots(own, rows, keys, columns, problem_.tf32);
      sums.map([&](int half, int slot, Real sum) { return sum + own.at(half, slot); });
    } else {
      add_dots(sums, rows, keys, columns, problem_.tf32);
    }
  }

  const AttentionGradientProblem& problem_;
  int own_panel_;
  ScoreTile staged_{.matrix = -1};
  typename Tile::Gradient acc_;
};

template <bool kPlain, class Panel>
__global__ __launch_bounds__(
    GradientTile<kPlain, Panel>::kThreads,
    kGradientBlocks<Panel>) void attention_gradient_kernel(int64_t first_block,
                                                           const __grid_constant__
                                                               AttentionGradientProblem problem) {
  const FoldWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  OneGradient<kPlain, Panel> mainloop(problem, work_tile.columns);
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

inline auto one_gradient_kernel_for(const AttentionGradientProblem& problem,
                                    const MatmulPlan& plan) {
  const bool has_residues = problem.side == Side::kScores && problem.of == GradientOf::kResidue &&
                            std::max(problem.depth(), problem.width()) <= plan.tiling.columns;
  return [has_residues, is_plain = problem.is_plain()]<class Plain, class Panel>(Plain /*is_plain*/,
                                                                                 Panel /*panel*/) {
    if constexpr (std::is_same_v<typename PanelShape<Panel>::Element, float>) {
      if (has_residues)
        return is_plain ? residue_kernel<true, Panel> : residue_kernel<false, Panel>;
    }
    return attention_gradient_kernel<Plain::value, Panel>;
  };
}

}  // namespace softfuse::cuda
