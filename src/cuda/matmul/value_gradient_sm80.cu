// The gradient of v. A block has some keys, and loops over their rows. Each tile's probabilities
// pass through shared memory, where they are transposed. With kBoth, it also makes that tile of the
// gradient of a, so that a is read and exponentiated once.
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {
namespace {

// Without the tiles at either end of which no row sees a key.
__device__ __forceinline__ Span seeing_rows(const MatmulSource& problem, const ScoreTile& tiles,
                                            int tile) {
  const auto is_hidden = [&](int64_t first) {
    const Span seen =
        problem.keys_of(tiles.matrix, {first + lane_index(), first + tile}, kWarpSize);
    return all_in_warp(overlap(tiles.keys, seen).size() == 0);
  };
  Span rows = tiles.rows;
#pragma unroll 1
  for (int end = 0; end < 2 && problem.masking.narrows(); ++end) {
    while (rows.size() > 0 && is_hidden(end == 0 ? rows.first : rows.last - tile)) {
      rows = {rows.first + (1 - end) * tile, rows.last - end * tile};
    }
  }
  return overlap(rows, {0, problem.height()});
}

// Keys past the end may be anything: they reach no result.
template <class T>
__device__ __forceinline__ void exponentiate_and_differentiate(
    Left<T> raw, int half, float scale, const RowTerms<float> with, float* probabilities,
    Accumulator<float, kDepth<T>>& gradients) {
  // A row past the end has terms of 0, and raw values of anything.
#pragma unroll
  for (auto& word : raw.words[half]) word = with.inverse_sum == 0 ? 0 : word;
  raw.get_row(half, probabilities);
#pragma unroll
  for (int i = 0; i < kRowSlots<T>; ++i) {
    with.differentiate_plainly(scale, probabilities[i], gradients.at(half, i));
  }
}

template <class T, bool kBoth>
constexpr int kColumns = kBoth ? kDepth<T> : kPanel<T>;

// Adds some rows of one matrix. A stage has a tile of a, one of upstream, and the rows' terms.
template <class T, bool kPlain, bool kBoth>
__device__ __forceinline__ void add_rows(const ValueGradientProblem& problem,
                                         const MatmulPlan& plan, const ScoreTile& tiles, Span panel,
                                         Accumulator<Arithmetic<T>, kColumns<T, kBoth>>& acc) {
  using Real = Arithmetic<T>;
  constexpr int kRows = kDepth<T>;
  constexpr int kThreads = kTileThreads<T, kPlain>;
  constexpr int kKeys = kThreads / kWarpSize * kWarpRows;
  const Span all = seeing_rows(problem, tiles, kRows);
  const MatrixView a =
      operand<T>(problem.a, problem.batch, tiles.matrix)
          .cut({0, all.last}, {tiles.keys.first, tiles.keys.last + RawTile<T, kKeys>::kMargin});
  const MatrixView upstream =
      operand<T>(problem.upstream, problem.batch, tiles.matrix).cut({0, all.last}, panel);
  const int columns = kBoth ? kDepth<T> : round_up(static_cast<int>(upstream.columns), 16);
  const auto weights = SharedTile<T, kKeys>::in(dynamic_shared_memory());
  const auto raw_in = [&](int stage) {
    return RawTile<T, kKeys>(weights.end(kRows) + stage * plan.stage_bytes, a);
  };
  const auto upstream_in = [&](int stage) {
    return SharedTile<T, kColumns<T, kBoth>>::in(raw_in(stage).end(kRows));
  };
  const auto terms_in = [&](int stage) { return upstream_in(stage).end(kRows); };
  const auto v = SharedTile<T, kDepth<T>>::in(raw_in(plan.stages).end(0));
  if constexpr (kBoth) {
    __syncthreads();
    stage_tile<kThreads, kKeys, true>(
        v, operand<T>(problem.v, problem.batch, tiles.matrix).cut(tiles.keys, panel), kKeys,
        columns);
    commit_staged();
  }

  const int warp = warp_index();
  const int first_row = warp % (kRows / kWarpRows) * kWarpRows;
  const int first_key = warp / (kRows / kWarpRows) * kDepth<T>;
  const int64_t key = tiles.keys.first + first_key;
  const MatrixView a_gradient = operand<T>(problem.a_gradient, problem.batch, tiles.matrix)
                                    .cut({0, all.last}, {key, key + kDepth<T>});
  int stage = 0;
  // The first turn only loads.
#pragma unroll 1
  for (int64_t first = all.first - kRows; first < all.last; first += kRows, stage ^= 1) {
    await_staged();
    __syncthreads();
    if (const int64_t next = first + kRows; next < all.last) {
      const auto count = static_cast<int>(clamped(all.last - next, 0, kRows));
      raw_in(stage ^ 1).template stage<kThreads>(a.rows_from(next, count), problem.x.end);
      stage_tile<kThreads, kRows, false>(upstream_in(stage ^ 1), upstream.rows_from(next, count),
                                         kRows, columns);
      constexpr int kBytes = sizeof(RowTerms<Real>);
      if (const int at = threadIdx.x * kVectorBytes; at < kRows * kBytes) {
        const auto* terms = &problem.terms<Real>(tiles.matrix * problem.height() + next);
        copy_vector_or_zeros(terms_in(stage ^ 1) + at,
                             reinterpret_cast<const std::byte*>(terms) + at, at < count * kBytes);
      }
      commit_staged();
    }
    if (first < all.first) continue;

    const Left<T> raw = raw_in(stage).read(first_row, first_key);
    const auto* terms = reinterpret_cast<const RowTerms<Real>*>(terms_in(stage));
    if constexpr (kBoth) {
      Accumulator<float, kDepth<T>> gradients;
      multiply_add<true>(gradients,
                         Left<T>::template load<false>(upstream_in(stage).from(first_row, 0)),
                         v.from(first_key, 0), kDepth<T>, false);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + row_in_warp(half);
        float values[kRowSlots<T>];
        exponentiate_and_differentiate(raw, half, problem.narrow_scorer.scale, terms[row], values,
                                       gradients);
        write_slots(weights, row, first_key, values);
      }
      const auto count = static_cast<int>(clamped(all.last - first - first_row, 0, kWarpRows));
      store_vectors<T, true>(a_gradient.rows_from(first + first_row, count), gradients);
    } else {
      const ThreadRows<T, kPlain> rows(problem, tiles.matrix, first + first_row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + row_in_warp(half);
        Real values[kRowSlots<T>];
        raw.get_row(half, values);
        rows.score(half, key, values);
        problem.exponentiate(rows[half].index, terms[row], rows.fragment(half, key), values);
        write_slots(weights, row, first_key, values);
        if (first_key > 0 || !terms[row].is_silent()) continue;
#pragma unroll 1
        for (int i = place_in_quad(); i < columns; i += kQuad) *upstream_in(stage).at(row, i) = {};
      }
    }
    __syncthreads();
    multiply_add<false>(acc, Left<T>::template load<true>(weights.from(0, warp * kWarpRows)),
                        upstream_in(stage), columns, problem.tf32);
  }
}

template <class T, bool kPlain, bool kBoth>
__global__
__launch_bounds__(kTileThreads<T, kPlain>, kTileBlocks<T, kPlain>) void value_gradient_kernel(
    int64_t first_block, const __grid_constant__ ValueGradientProblem problem,
    const __grid_constant__ MatmulPlan plan) {
  using Real = Arithmetic<T>;
  // Found anew each time, so that it takes no registers on the way.
  const auto work_tile = [&] { return problem.work_tile(opaque(first_block) + blockIdx.x); };
  Accumulator<Real, kColumns<T, kBoth>> acc;
#pragma unroll 1
  for (int64_t done = 0;;) {
    const FoldWorkTile own = work_tile();
    const int64_t left = own.visits.size() - done;
    if (left == 0) break;
    ScoreTile tiles = problem.tile(own, own.visits.first + done);
    const int64_t count = clamped(problem.row_tiles - tiles.rows.first / kDepth<T>, 0, left);
    tiles.rows.last = tiles.rows.first + count * kDepth<T>;
    done += count;
    add_rows<T, kPlain, kBoth>(problem, plan, tiles, own.columns, acc);
  }

#pragma unroll
  for (int half = 0; half < 2 && !kPlain; ++half) {
    acc.scale_row(half, static_cast<Real>(problem.dropout.scale));
  }
  __syncthreads();
  const int first_key = warp_index() * kWarpRows;
  store_accumulator<T, false>(
      work_tile().target.cut({first_key, first_key + kWarpRows}, {0, kPanel<T>}), acc,
      SharedTile<Real, kSpareColumns>::in(dynamic_shared_memory()).end(first_key));
}

}  // namespace

void launch_matmul(const Queue& queue, const ValueGradientProblem& problem,
                   const MatmulPlan& plan) {
  launch_form(queue, problem, plan, [&]<class T, class Plain>(T, Plain) {
    constexpr bool kCanTakeBoth = Plain::value && sizeof(T) == 2;
    return plan.tiling.takes_both ? value_gradient_kernel<T, Plain::value, kCanTakeBoth>
                                  : value_gradient_kernel<T, Plain::value, false>;
  });
}

}  // namespace softfuse::cuda
