// softmax_matmul for any type, strides and options. A warp has one or two strips of 16 rows; the
// block stages tiles of a and v ahead, and the weights go from registers to the tensor cores.
#include "cuda/common/strips.cuh"
#include "cuda/matmul/online_softmax.cuh"

namespace softfuse::cuda {
namespace {

// The weights of a strip's tile of keys from `first`, whose raw values `read()` gives.
template <class T, bool kPlain, class Key, class Acc, class Read>
__device__ __forceinline__ Left<T> exponentiate(RunningRows<T, kPlain>& rows, Key first, Acc& acc,
                                                const Read& read) {
  Left<T> weights;
  if constexpr (kPlain) {
    const auto take = [&](int half, const float* values) { weights.set_row(half, values); };
    if (rows.try_to_exponentiate(first, read(0), true, take)) return weights;
  }
  weights = read(kPlain ? opaque(0) : 0);  // Again, so that it takes no registers on the way.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Arithmetic<T> values[kRowSlots<T>];
    weights.get_row(half, values);
    const Arithmetic<T> rescale = rows.exponentiate(half, first, values);
    if (!all_in_warp(rescale == 1)) acc.scale_row(half, rescale);
    weights.set_row(half, values);
  }
  return weights;
}

template <class T, bool kPlain, int... kStrip>
__global__ __launch_bounds__(
    kTileThreads<T, false>,
    sizeof...(kStrip) > 1
        ? kTwoStripBlocks
        : kTileBlocks<T, false>) void forward_kernel(int64_t first_block,
                                                     const __grid_constant__ MatmulProblem problem,
                                                     const __grid_constant__ MatmulPlan plan) {
  using Rows = RunningRows<T, kPlain>;
  using Raw = RawTile<T, kDepth<T>>;
  using Key = typename Rows::Key;
  using Values = SharedTile<T, kPanel<T>>;
  constexpr int kStrips = sizeof...(kStrip);
  constexpr int kKeys = kDepth<T>;
  constexpr int kThreads = kTileThreads<T, false>;
  constexpr int kStagedRows = kThreads / kWarpSize * kWarpRows;  // At once.
  const MatmulWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  const Span keys =
      problem.keys_for(work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows), kKeys);
  const MatrixView a =
      operand<T>(problem.a, problem.batch, work_tile.matrix).cut(work_tile.rows, {0, keys.last});
  const MatrixView v =
      operand<T>(problem.v, problem.batch, work_tile.matrix).cut({0, keys.last}, work_tile.columns);
  const int columns = kStrips > 1 ? kPanel<T> : round_up(static_cast<int>(v.columns), 16);
  const int stages = kStrips > 1 ? plan.stages : 2;
  const auto raw_in = [&](int stage) {
    return Raw(dynamic_shared_memory() + stage * plan.stage_bytes, a);
  };
  const auto values_in = [&](int stage) { return Values::in(raw_in(stage).end(plan.tiling.rows)); };

  const int first_row = warp_index() * kStrips * kWarpRows;
  Rows rows[] = {
      {problem, work_tile.matrix, work_tile.rows.first + first_row + kStrip * kWarpRows}...};
  Accumulator<Arithmetic<T>, kPanel<T>> acc[kStrips];

  // The first turns only load.
  const auto begin = static_cast<Key>(keys.first);
  const auto end = static_cast<Key>(keys.last);
  const int lead = (stages - 1) * kKeys;
  int stage = 0;
#pragma unroll 1
  for (Key first = begin - lead; first < end; first += kKeys) {
    await_staged(stages > 2 ? 1 : 0);
    __syncthreads();
    if (const Key ahead = first + lead; ahead < end) {
      const int count = static_cast<int>(clamped<Key>(end - ahead, 0, kKeys + Raw::kMargin));
#pragma unroll
      for (int row = 0; row < kStrips * kStagedRows; row += kStagedRows) {
        const int own = clamped(static_cast<int>(a.rows) - row, 0, kStagedRows);
        Raw(raw_in(stage).end(row), a)
            .template stage<kThreads>(a.rows_from(row, own).columns_from(ahead, count),
                                      problem.x.end);
      }
      stage_tile<kThreads, kKeys, true>(values_in(stage), v.rows_from(ahead, min(count, kKeys)),
                                        kKeys, columns);
      if constexpr (!kPlain) rows[0].prefetch_mask(ahead);
    }
    commit_staged();
    stage = stage + 1 == stages ? 0 : stage + 1;
    if (first < begin || first_row >= static_cast<int>(a.rows)) continue;

    const Left<T> weights[] = {exponentiate(rows[kStrip], first, acc[kStrip], [&](int zero) {
      return raw_in(stage + zero).read(first_row + kStrip * kWarpRows, 0);
    })...};
    if constexpr (kStrips == 1) {
      multiply_add<false>(acc[0], weights[0], values_in(stage), columns, problem.tf32);
    } else {
      const Weights<T, kKeys> left[] = {Weights<T, kKeys>(weights[kStrip])...};
      multiply_strips<false>(acc, left, values_in(stage));
    }
  }
  // Found again, so that it takes no registers on the way.
  const MatmulWorkTile again = problem.work_tile(opaque(first_block) + blockIdx.x);
  (rows[kStrip].finish(problem, again, first_row + kStrip * kWarpRows, acc[kStrip],
                       raw_in(stage).spare(first_row)),
   ...);
}

}  // namespace

void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan) {
  launch_form(queue, problem, plan, [&]<class T, class Plain>(T, Plain) {
    if constexpr (sizeof(T) == 2 && Plain::value) {
      if (plan.in_strips) return forward_kernel<T, true, 0, 1>;
    }
    return forward_kernel<T, Plain::value, 0>;
  });
}

}  // namespace softfuse::cuda
