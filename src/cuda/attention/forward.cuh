// The portable mainloop of attention, for any type, strides and options. A warp has 16 rows. A tile
// of v loads while the scores are made and exponentiated, and the next tile of k while the weights
// meet v.
#pragma once

#include "cuda/attention/pages.cuh"
#include "cuda/matmul/online_softmax.cuh"

namespace softfuse::cuda {

inline constexpr int kForwardThreads = 4 * kWarpSize;

// On a multiprocessor.
template <bool kPlain, class Panel, class T = typename PanelShape<Panel>::Element>
constexpr int kForwardBlocks =
    kPlain && (sizeof(T) == 2 || PanelShape<Panel>::kColumns < kPanel<T>) ? 3 : 2;

template <class Problem, bool kPlain, class Panel, class Head = WholeHead>
__global__ __launch_bounds__(kForwardThreads, kForwardBlocks<kPlain, Panel>) void attention_kernel(
    int64_t first_block, const __grid_constant__ Problem problem) {
  using Shape = PanelShape<Panel>;
  using T = typename Shape::Element;
  using Real = Arithmetic<T>;
  using Rows = RunningRows<T, kPlain>;
  using Key = typename Rows::Key;
  constexpr int kKeys = kDepth<T>;
  constexpr int kThreads = kForwardThreads;
  static_assert(kThreads == kTileThreads<T, false>);
  constexpr int kRows = kThreads / kWarpSize * kWarpRows;
  const MatmulWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  if (work_tile.rows.size() == 0) return;  // Past the end of a list.
  const Span sight = keys_in_warp(problem, work_tile.matrix, work_tile.rows);
  const Span own = problem.keys_for(work_tile, sight, kKeys);
  const auto operands = keys_and_values<T>(problem, work_tile, own, sight);
  const auto& k = operands.k;
  const auto& v = operands.v;
  const int panels = Head::kBlocks > 1 ? 1 : panels_of<T>(problem.depth());
  Head head;
  const auto queries = Panel::in(dynamic_shared_memory());
  const auto keys = queries.from(kRows, 0);
  const auto values = keys.from(kKeys, 0);

  const int first_row = warp_index() * kWarpRows;
  const bool has_rows = !Shape::kIsPerWarp || work_tile.rows.first + first_row <
                                                  min(problem.height(), work_tile.rows.last);
  Rows rows(problem, work_tile.matrix, work_tile.rows.first + first_row);
  Accumulator<Real, Shape::kColumns> acc;
  const Real k_scales[] = {problem.template k_scale_of<Real>(work_tile, rows.index(0)),
                           problem.template k_scale_of<Real>(work_tile, rows.index(1))};

  const auto shown_from = [&](Key key) -> Key {
    if constexpr (kPlain) return key;
    return first_shown(problem, {key, own.last}, kKeys, [&](int64_t first) {
      return ScoreTile{work_tile.matrix, work_tile.rows, {first, first + kKeys}};
    });
  };
  const Key begin = shown_from(static_cast<Key>(own.first));
  const auto end = static_cast<Key>(own.last);
#pragma unroll 1
  for (Key first = begin, next = 0; first < end; first = next) {
    next = shown_from(first + kKeys);
    if constexpr (!kPlain) {
      rows.check_mask(work_tile.matrix, work_tile.rows.first + first_row, first);
    }
    Accumulator<Real, kKeys> raw;
    typename Shape::template Fetched<kKeys, true> fetched;
#pragma unroll 1
    for (int turn = 0; turn < panels; ++turn) {
      const int panel = Head::panel() + turn;
      if (panels > 1 || first == begin) {
        __syncthreads();
        fill_panel<kThreads, kRows, false>(queries,
                                           operand<T>(problem.q, problem.batch, work_tile.matrix),
                                           work_tile.rows.first, panel);
        fill_panel<kThreads, kKeys, true>(keys, k, first, panel);
      }
      Shape::show();
      if (turn == panels - 1) {
        fetched = Shape::template fetch<kThreads, kKeys, true>(values, v, first, 0);
        if constexpr (!kPlain) rows.prefetch_mask(first);
      }
      if (!has_rows) continue;
      add_dots(raw, queries, keys, padded_columns<T>(k.columns, panel), problem.tf32);
    }
    head.add_up(raw);

    Left<T> weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!has_rows) continue;
      Real row[kRowSlots<T>];
      raw.scale_row(half, k_scales[half]);
      raw.get_row(half, row);
      const Real rescale = rows.exponentiate(half, first, row);
      if (!all_in_warp(rescale == 1)) acc.scale_row(half, rescale);
      weights.set_row(half, row);
    }

    fetched.land(values);
    Shape::show();
    const bool looks_ahead = panels == 1 && next < end;
    if (looks_ahead)
      fetched = Shape::template fetch<kThreads, kKeys, true>(keys, k, next, Head::panel());
    if (has_rows)
      multiply_add<false>(acc, weights, values, round_up(static_cast<int>(v.columns), 16),
                          problem.tf32);
    if (looks_ahead) fetched.land(keys);
  }

  // Found again, so that it takes no registers on the way.
  const MatmulWorkTile again = problem.work_tile(opaque(first_block) + blockIdx.x);
  if (problem.ends_with_sink(again)) {
    acc.scale_row(0, rows.add_sink(0, problem.template sink<Real>(rows.index(0))));
    acc.scale_row(1, rows.add_sink(1, problem.template sink<Real>(rows.index(1))));
  }
  rows.finish(problem, again, first_row, acc, queries.end(first_row));
}

template <class Problem>
inline constexpr auto kForwardKernel =
    []<class Plain, class Panel>(Plain /*is_plain*/, Panel /*panel*/) {
      return attention_kernel<Problem, Plain::value, Panel>;
    };

}  // namespace softfuse::cuda
