// Plain 16-bit softmax_matmul of aligned rows by mma.sync. A warp has two strips of rows, and the
// block keeps as many stages of a and v in flight as its shared memory holds.
#include "cuda/common/strips.cuh"
#include "cuda/common/swizzled_tile.cuh"
#include "cuda/matmul/online_softmax.cuh"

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
  const Span keys =
      problem.keys_for(work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows), kKeys);
  const MatrixView a =
      operand<T>(problem.a, problem.batch, work_tile.matrix).cut(work_tile.rows, {0, keys.last});
  const MatrixView v =
      operand<T>(problem.v, problem.batch, work_tile.matrix).cut({0, keys.last}, work_tile.columns);
  const auto raw_in = [&](int stage) {
    return Raw::in(dynamic_shared_memory() + stage * Shape::stage_bytes(kColumns));
  };
  const auto values_in = [&](int stage) { return Values::in(raw_in(stage).end(Shape::kRows)); };

  const int first_row = warp_index() * 2 * kWarpRows;
  Rows rows[] = {{problem, work_tile.matrix, work_tile.rows.first + first_row},
                 {problem, work_tile.matrix, work_tile.rows.first + first_row + kWarpRows}};
  Accumulator<float, kColumns> acc[2];

  // The first turns only load.
  const int begin = same_in_warp(static_cast<int>(keys.first));
  const int end = same_in_warp(static_cast<int>(keys.last));
  const int lead = (plan.stages - 1) * kKeys;
  int stage = 0;
#pragma unroll 1
  for (int first = begin - lead; first < end; first += kKeys) {
    await_staged(plan.stages - 2);
    __syncthreads();
    if (const int ahead = first + lead; ahead < end) {
      stage_rows<kThreads, Shape::kRows>(raw_in(stage),
                                         a.columns_from(ahead, min(end - ahead, kKeys)), 0);
      stage_rows<kThreads, kKeys>(values_in(stage), v, ahead);
    }
    commit_staged();
    stage = stage + 1 == plan.stages ? 0 : stage + 1;
    if (first < begin) continue;

    Weights<T, kKeys> weights[2];
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const auto read = [&](int own_stage) {
        const Raw own = raw_in(own_stage).from(first_row + strip * kWarpRows, 0);
        return Weights<T, kKeys>::load(own).by_rows();
      };
      weights[strip] = Weights<T, kKeys>(rows[strip].weigh_tile(first, stage, read, acc[strip]));
    }
    multiply_strips<false>(acc, weights, values_in(stage));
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
  launch(plan.operands == DType::kFloat16 ? of_type(Float16{}) : of_type(BFloat16{}), queue,
         {.blocks = problem.work_tiles(), .threads = kThreads, .shared_bytes = plan.shared_bytes},
         problem, plan);
}

}  // namespace softfuse::cuda
