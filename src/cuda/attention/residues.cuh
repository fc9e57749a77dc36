// The residues of a plain problem whose heads fit a panel: see core/matmul/gradient.h. Every
// float32 backward pass needs them, so they have a mainloop that sets up its rows only once.
#pragma once

#include "cuda/attention/gradient_tile.cuh"

namespace softfuse::cuda {

template <class Panel>
__global__
__launch_bounds__(GradientTile<true, Panel>::kThreads, kGradientBlocks<Panel>) void residue_kernel(
    int64_t first_block, const __grid_constant__ AttentionGradientProblem problem) {
  using Tile = GradientTile<true, Panel>;
  using Shape = typename Tile::Shape;
  constexpr int kKeys = Tile::kKeys;
  const FoldWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  const int64_t matrix = problem.fold.matrix(work_tile.kept, 0);
  const Span seen = overlap(keys_in_warp(problem, matrix, work_tile.rows),
                            {work_tile.visits.first * kKeys, work_tile.visits.last * kKeys});
  const auto own = [&](const BatchedView& batched) {
    return operand<float>(batched, problem.batch, matrix);
  };
  const MatrixView k = own(problem.k);
  const MatrixView v = own(problem.v);
  const auto fetch = [&](Panel tile, const MatrixView& source, int key) {
    return Shape::template fetch<Tile::kThreads, kKeys, true>(tile, source, key, 0);
  };

  const ThreadRows<float, true> rows(problem, matrix, work_tile.rows.first + warps_first_row());
  const RowTerms<float> terms[] = {problem.terms<float>(rows[0].index),
                                   problem.terms<float>(rows[1].index)};
  const int begin = static_cast<int>(seen.first) & -kKeys;
  const int end = seen.size() > 0 ? static_cast<int>(seen.last) : begin;
  if (begin < end) {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      fill_panel<Tile::kThreads, Tile::kRows, false>(Tile::queries().from(i * Tile::kRows, 0),
                                                     own(i == 0 ? problem.q : problem.upstream),
                                                     work_tile.rows.first, 0);
      fill_panel<Tile::kThreads, kKeys, true>(Tile::keys().from(i * kKeys, 0), i == 0 ? k : v,
                                              begin, 0);
    }
  }

  typename Tile::Values sums;
#pragma unroll 1
  for (int key = begin; key < end; key += kKeys) {
    typename Tile::Values raw;
    typename Tile::Values dots;
    Shape::show();
    add_dots(raw, Tile::queries(), Tile::keys(), padded_columns<float>(k.columns, 0), problem.tf32);
    add_dots(dots, Tile::upstream(), Tile::values(), padded_columns<float>(v.columns, 0),
             problem.tf32);
    __syncthreads();
    const auto next_keys = fetch(Tile::keys(), k, key + kKeys);
    const auto next_values = fetch(Tile::values(), v, key + kKeys);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float scores[kRowSlots<float>];
      raw.get_row(half, scores);
      rows.score(half, key, scores);
      const RowTerms<float>& with = terms[half];
#pragma unroll
      for (int i = 0; i < kRowSlots<float>; ++i) {
        const float probability = exp_below(scores[i], with.max) * with.inverse_sum;
        const float term =
            probability * (dots.at(half, i) + with.offset) - probability * with.of_state;
        sums.at(half, i) += probability == 1 || scores[i] == -kInfinity<float> ? 0 : term;
      }
    }
    next_keys.land(Tile::keys());
    next_values.land(Tile::values());
  }
  Shape::show();
  add_keys_into_first(sums);
  Tile::store_of_scores(problem.work_tile(opaque(first_block) + blockIdx.x).target, sums);
}

}  // namespace softfuse::cuda
