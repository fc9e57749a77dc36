// Plain 16-bit softmax_matmul of aligned rows by mma.sync. A warp has two strips of rows, and the
// block keeps as many stages of a and v in flight as its shared memory holds.
#include "cuda/common/strips.cuh"
#include "cuda/common/swizzled_tile.cuh"
#include "cuda/matmul/online_softmax.cuh"
#include "cuda/matmul/operands.cuh"

namespace softfuse::cuda {
namespace {

using Shape = PipelinedShape;
constexpr int kThreads = Shape::kWarps * kWarpSize;

template <class T, int kColumns>
__global__ __launch_bounds__(kThreads, Shape::kBlocks) void pipelined_kernel(
    int64_t first_block, const __grid_constant__ MatmulProblem problem,
    const __grid_constant__ MatmulPlan plan) {
  constexpr int kKeys = kDepth<T>;
  using Rows = RunningRows<T, true, 2>;
  using Raw = SwizzledTile<T, kKeys>;
  using Values = SwizzledTile<T, kColumns>;
  const MatmulWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  const auto [keys, a, v] = WorkTileOperands<T>(problem, work_tile);
  const auto raw_in = [&](int stage) {
    return Raw::in(dynamic_shared_memory() + stage * Shape::stage_bytes(kColumns));
  };
  const auto values_in = [&](int stage) { return Values::in(raw_in(stage).end(Shape::kRows)); };

  const int first_row = warp_index() * 2 * kWarpRows;
  Rows rows[] = {{problem, work_tile.matrix, work_tile.rows.first + first_row},
                 {problem, work_tile.matrix, work_tile.rows.first + first_row + kWarpRows}};
  Accumulator<float, kColumns> acc[2];

  const int begin = same_in_warp(static_cast<int>(keys.first));
  const int end = same_in_warp(static_cast<int>(keys.last));
  const int lead = (plan.stages - 1) * kKeys;
  int first = begin - lead;  // The first turns only load.
  int stage = 0;
  // Warps may come here from different loops.
  const auto take_turn = [&](bool is_whole) {
    await_staged(plan.stages - 2);
    sync_first_warps(Shape::kWarps);
    if (const int ahead = first + lead; is_whole || ahead < end) {
      stage_rows<kThreads, Shape::kRows>(
          raw_in(stage), a.columns_from(ahead, min(end - ahead, kKeys)), 0, is_whole);
      stage_rows<kThreads, kKeys>(values_in(stage), v, ahead, is_whole);
    }
    commit_staged();
    stage = stage + 1 == plan.stages ? 0 : stage + 1;
  };
  const auto read = [&](int strip, int own_stage) {
    const Raw own = raw_in(own_stage).from(first_row + strip * kWarpRows, 0);
    return Weights<T, kKeys>::load(own).by_rows();
  };
  const auto add = [&](const Left<T>& upper, const Left<T>& lower) {
    const Weights<T, kKeys> weights[] = {Weights<T, kKeys>(upper), Weights<T, kKeys>(lower)};
    multiply_strips<false>(acc, weights, values_in(stage));
  };

  // The warp's rows see all of an inner tile, and the one that loads meanwhile is whole.
  const Span common = overlap(rows[0].common_keys(), rows[1].common_keys());
  const bool is_full = a.rows == Shape::kRows && v.columns == kColumns;
  const int first_inner = max(__reduce_max_sync(~0U, static_cast<int>(common.first)), begin);
  const int last_inner =
      min(__reduce_min_sync(~0U, is_full ? static_cast<int>(common.last) : 0), end - lead) - kKeys;
#pragma unroll 1
  for (; first < end; first += kKeys) {
    bool has_turn = false;
#pragma unroll 1
    for (; first >= first_inner && first <= last_inner; first += kKeys) {
      take_turn(true);
      const Left<T> raw[] = {read(0, stage), read(1, stage)};
      has_turn = !all_in_warp(rows[0].is_near_anchors(raw[0]) & rows[1].is_near_anchors(raw[1]));
      if (has_turn) break;
      add(rows[0].exponentiate_near(raw[0]), rows[1].exponentiate_near(raw[1]));
    }
    if (!has_turn) take_turn(false);
    if (first < begin) continue;
    const auto weigh = [&](int strip) {
      return rows[strip].weigh_tile(
          first, stage, [&](int own) { return read(strip, own); }, acc[strip]);
    };
    add(weigh(0), weigh(1));
  }
  __syncthreads();
  // Found again, so that it takes no registers on the way.
  const MatmulWorkTile again = problem.work_tile(opaque(first_block) + blockIdx.x);
#pragma unroll
  for (int strip = 0; strip < 2; ++strip) {
    rows[strip].finish(problem, again, first_row + strip * kWarpRows, acc[strip],
                       raw_in(0).end(first_row));
  }
}

}  // namespace

void launch_pipelined(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan) {
  const auto of_type = [&]<class T>(T /*element*/) {
    return plan.tiling.columns == kPanel<T> ? pipelined_kernel<T, kPanel<T>>
                                            : pipelined_kernel<T, kPanel<T> / 2>;
  };
  launch_work_tiles(plan.operands == DType::kFloat16 ? of_type(Float16{}) : of_type(BFloat16{}),
                    queue, problem, plan, plan);
}

}  // namespace softfuse::cuda
