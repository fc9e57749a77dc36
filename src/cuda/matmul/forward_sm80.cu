// softmax_matmul for any type, strides and options. A warp has 16 rows; the block stages tiles of a
// and v a step ahead, and the weights go from registers to the tensor cores.
#include "cuda/matmul/online_softmax.cuh"
#include "cuda/matmul/operands.cuh"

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
  const MatmulWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  const auto [keys, a, v] = WorkTileOperands<T>(problem, work_tile);
  const int columns = round_up(static_cast<int>(v.columns), 16);
  const auto raw_in = [&](int stage) {
    return Raw(dynamic_shared_memory() + stage * plan.stage_bytes, a);
  };
  const auto values_in = [&](int stage) { return Values::in(raw_in(stage).end(plan.tiling.rows)); };

  const int first_row = warp_index() * kWarpRows;
  Rows rows(problem, work_tile.matrix, work_tile.rows.first + first_row);
  Accumulator<Real, kPanel<T>> acc;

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

    const Left<T> weights =
        rows.weigh_tile(first, stage, [&](int own) { return raw_in(own).read(first_row, 0); }, acc);
    multiply_add<false>(acc, weights, values_in(stage), columns, problem.tf32);
  }
  // Found again, so that it takes no registers on the way.
  rows.finish(problem, problem.work_tile(opaque(first_block) + blockIdx.x), first_row, acc,
              raw_in(stage).spare(first_row));
}

}  // namespace

void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan) {
  launch_form(queue, problem, plan,
              []<class T, class Plain>(T, Plain) { return forward_kernel<T, Plain::value>; });
}

}  // namespace softfuse::cuda
