// softmax_matmul for any type, strides and options. A warp has 16 rows; the block stages tiles of a
// and v a step ahead, and the weights go from registers to the tensor cores.
#include "cuda/matmul/online_softmax.cuh"

namespace softfuse::cuda {
namespace {

template <class T, bool kPlain>
__global__ __launch_bounds__(kTileThreads<T, false>, kTileBlocks<T, false>) void forward_kernel(
    int64_t first_block, const __grid_constant__ MatmulProblem problem,
    const __grid_constant__ MatmulPlan plan) {
  using Real = Arithmetic<T>;
  using Rows = RunningRows<T, kPlain>;
  using Raw = RawTile<T, kDepth<T>>;
  using Key = typename Rows::Key;
  using Values = SharedTile<T, kPanel<T>>;
  constexpr int kKeys = kDepth<T>;
  constexpr int kThreads = kTileThreads<T, false>;
  const MatmulItem item = problem.item(first_block + blockIdx.x);
  const Span keys = problem.keys_for(item, keys_in_warp(problem, item.matrix, item.rows), kKeys);
  const Patch a = operand<T>(problem.a, problem.batch, item.matrix).cut(item.rows, {0, keys.last});
  const Patch v =
      operand<T>(problem.v, problem.batch, item.matrix).cut({0, keys.last}, item.columns);
  const int columns = round_up(static_cast<int>(v.columns), 16);
  const auto raw_in = [&](int stage) {
    return Raw(dynamic_shared_memory() + stage * plan.stage_bytes, a);
  };
  const auto values_in = [&](int stage) { return Values::in(raw_in(stage).end(plan.tiling.rows)); };

  const int first_row = warp_index() * kWarpRows;
  Rows rows(problem, item.matrix, item.rows.first + first_row);
  Sums<Real, kPanel<T>> sums;

  // The first turn only loads.
  const auto begin = static_cast<Key>(keys.first);
  const auto end = static_cast<Key>(keys.last);
  int stage = 0;
#pragma unroll 1
  for (Key first = begin - kKeys; first < end; first += kKeys) {
    await_staged();
    __syncthreads();
    if (const Key ahead = first + kKeys; ahead < end) {
      const int count = static_cast<int>(clamped<Key>(end - ahead, 0, kKeys + Raw::kMargin));
      raw_in(stage).template stage<kThreads>(a.columns_from(ahead, count), problem.x.end);
      stage_tile<kThreads, kKeys, true>(values_in(stage), v.rows_from(ahead, min(count, kKeys)),
                                        kKeys, columns);
      if constexpr (!kPlain) rows.prefetch_mask(ahead);
    }
    commit_staged();
    stage ^= 1;
    if (first < begin || first_row >= static_cast<int>(a.rows)) continue;

    Left<T> weights;
    bool weighed = false;
    if constexpr (kPlain) {
      weighed =
          rows.try_to_weigh(first, raw_in(stage).read(first_row, 0), true,
                            [&](int half, const Real* values) { weights.set_row(half, values); });
    }
    if (!weighed) {
      // Read again, so that it takes no registers on the way.
      weights = raw_in(kPlain ? opaque(stage) : stage).read(first_row, 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Real values[kRowSlots<T>];
        weights.get_row(half, values);
        const Real decay = rows.weigh(half, first, values);
        if (!all_in_warp(decay == 1)) sums.scale_row(half, decay);
        weights.set_row(half, values);
      }
    }
    multiply_add<false>(sums, weights, values_in(stage), columns, problem.tf32);
  }
  // Found again, so that it takes no registers on the way.
  rows.finish(problem, problem.item(opaque(first_block) + blockIdx.x), first_row, sums,
              raw_in(stage).spare(first_row));
}

}  // namespace

void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan) {
  launch_form(queue, problem, plan,
              []<class T, class Plain>(T, Plain) { return forward_kernel<T, Plain::value>; });
}

}  // namespace softfuse::cuda
