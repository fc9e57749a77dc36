// The residues of a problem whose heads fit a panel in each block: see core/matmul/gradient.h.
// Every float32 backward pass needs them, so they have a mainloop that sets up its rows only once.
#pragma once

#include "cuda/attention/gradient_tile.cuh"

namespace softfuse::cuda {

template <bool kPlain, class Panel, class Head = WholeHead>
__global__ __launch_bounds__(
    GradientTile<kPlain, Panel>::kThreads,
    kGradientBlocks<Panel>) void residue_kernel(int64_t first_block,
                                                const __grid_constant__ AttentionGradientProblem
                                                    problem) {
  using Tile = GradientTile<kPlain, Panel>;
  using Rows = ThreadRows<float, kPlain>;
  using Key = typename Rows::Key;
  using Shape = typename Tile::Shape;
  constexpr int kKeys = Tile::kKeys;
  const FoldWorkTile work_tile = problem.work_tile((first_block + blockIdx.x) / Head::kBlocks);
  Head head;
  const int64_t matrix = problem.fold.matrix(work_tile.kept, 0);
  const Span seen = overlap(keys_in_warp(problem, matrix, work_tile.rows),
                            {work_tile.visits.first * kKeys, work_tile.visits.last * kKeys});
  const auto own = [&](const BatchedView& batched) {
    return operand<float>(batched, problem.batch, matrix);
  };
  const MatrixView k = own(problem.k);
  const MatrixView v = own(problem.v);
  const auto fetch = [&](Panel tile, const MatrixView& source, Key key) {
    return Shape::template fetch<Tile::kThreads, kKeys, true>(tile, source, key, Head::panel());
  };

  const int64_t warps_first = work_tile.rows.first + warps_first_row();
  Rows rows(problem, matrix, warps_first);
  const RowTerms<float> terms[] = {problem.terms<float>(rows[0].index),
                                   problem.terms<float>(rows[1].index)};
  const auto end = static_cast<Key>(seen.size() > 0 ? seen.last : 0);
  const auto shown_from = [&](Key key) -> Key {
    if constexpr (kPlain) return key;
    return first_shown(problem, {key, std::max(key, end)}, kKeys, [&](int64_t first) {
      return ScoreTile{matrix, work_tile.rows, {first, first + kKeys}};
    });
  };
  const Key begin = shown_from(static_cast<Key>(seen.first) & -kKeys);
  if (begin < end) {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      fill_panel<Tile::kThreads, Tile::kRows, false>(Tile::queries().from(i * Tile::kRows, 0),
                                                     own(i == 0 ? problem.q : problem.upstream),
                                                     work_tile.rows.first, Head::panel());
      fill_panel<Tile::kThreads, kKeys, true>(Tile::keys().from(i * kKeys, 0), i == 0 ? k : v,
                                              begin, Head::panel());
    }
  }

  typename Tile::Values sums;
#pragma unroll 1
  for (Key key = begin, next = 0; key < end; key = next) {
    next = shown_from(key + kKeys);
    typename Tile::Values raw;
    typename Tile::Values dots;
    Shape::show();
    add_dots(raw, Tile::queries(), Tile::keys(), padded_columns<float>(k.columns, Head::panel()),
             problem.tf32);
    add_dots(dots, Tile::upstream(), Tile::values(),
             padded_columns<float>(v.columns, Head::panel()), problem.tf32);
    head.add_up(raw, dots);
    __syncthreads();
    const auto next_keys = fetch(Tile::keys(), k, next);
    const auto next_values = fetch(Tile::values(), v, next);
    if constexpr (kPlain) {
      __builtin_assume(!problem.dropout.active);
    } else {
      rows.check_mask(matrix, warps_first, key);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float scores[kRowSlots<float>];
      float own[kRowSlots<float>];
      raw.get_row(half, scores);
      dots.get_row(half, own);
      rows.score(half, key, scores);
      // A plain fragment would stand for the gradient of the scores.
      const auto fragment =
          rows.template fragment<typename ThreadRows<float, false>::Fragment>(half, key);
      problem.MatmulGradientSource::differentiate(GradientOf::kResidue, rows[half], terms[half],
                                                  fragment, scores, scores, own);
#pragma unroll
      for (int i = 0; i < kRowSlots<float>; ++i) sums.at(half, i) += own[i];
    }
    next_keys.land(Tile::keys());
    next_values.land(Tile::values());
  }
  Shape::show();
  if (Head::panel() > 0) return;
  add_keys_into_first(sums);
  const int64_t again = (opaque(first_block) + blockIdx.x) / Head::kBlocks;
  Tile::store_of_scores(problem.work_tile(again).target, sums);
}

}  // namespace softfuse::cuda
