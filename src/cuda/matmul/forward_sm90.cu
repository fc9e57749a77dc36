// Plain softmax_matmul on Hopper. A producer warpgroup keeps a pipeline filled. One or two
// consumers exponentiate each tile while wgmma multiplies the one before.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/matmul/grid_sm90.cuh"
#include "cuda/matmul/online_softmax.cuh"
#include "cuda/matmul/stages_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

template <class T, int kColumns, Form kForm>
__device__ __forceinline__ void consume(const Block& block, Pipeline& pipeline, int warp) {
  constexpr int kKeys = kDepth<T>;
  const MatmulProblem& problem = block.problem;
  const int own_row = warp * kWarpRows;
  const int first_row = block.rank() * block.rows() + own_row;
  block.for_each_work_tile<kKeys>([&](const MatmulWorkTile& work_tile, int first, int last) {
    const auto reader = [&] {
      if constexpr (kForm == Form::kShifted) {
        const MatrixView a = operand<T>(problem.a, problem.batch, work_tile.matrix);
        return ShiftedRows<T>(a.rows_from(work_tile.rows.first + first_row - own_row, 0), own_row);
      } else {
        return SwizzledRows<T>(own_row);
      }
    }();
    RunningRows<T, true, Left<T>::kPerWord> rows(problem, work_tile.matrix,
                                                 work_tile.rows.first + first_row);
    Product<T, kColumns, kForm != Form::kTf32> product;
    int multiplying = -1;
    bool is_full = false;
#pragma unroll 1
    for (int key = first; key < last; key += kKeys) {
      const int stage = pipeline.stage();
      if (!is_full) pipeline.await_full();
      pipeline.advance();
      const Left<T> raw = reader.read(block.scores(stage));
      is_full = pipeline.is_full();  // Asked early, since the answer is slow to come.

      float weights[2][kRowSlots<T>];
      const auto keep = [&](int half, const float* values) {
#pragma unroll
        for (int i = 0; i < kRowSlots<T>; ++i) weights[half][i] = values[i];
      };
      if (const bool is_whole = last - key >= kKeys;
          !rows.try_to_exponentiate(key, raw, is_whole, keep)) {
        if (!is_whole && problem.masking.lengths.present()) {
          zero_values_from<T>(block, block.values(stage), last - key);
        }
        // Read again, so that it takes no registers on the way.
        const Left<T> again = reader.read(block.scores(opaque(stage)));
        float rescales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          again.get_row(half, weights[half]);
          rescales[half] = rows.exponentiate(half, key, weights[half]);
        }
        product.rescale(rescales);
      }

      product.await();
      pipeline.release(multiplying);
      product.start(weights, block.values(stage));
      multiplying = stage;
    }
    product.await();
    pipeline.release(multiplying);
    if (problem.parts > 1) let_next_kernel_start();
    rows.finish(problem, work_tile, first_row, product.acc(),
                block.scores(block.plan.stages) + warp * kSpareBytes);
  });
}

template <class T, int kColumns, Form kForm>
__global__ __launch_bounds__(3 * kWarpgroup,
                             1) void hopper_kernel(int64_t first_block,
                                                   const __grid_constant__ Maps maps,
                                                   const __grid_constant__ MatmulProblem problem,
                                                   const __grid_constant__ MatmulPlan plan) {
  constexpr bool kShifted = kForm == Form::kShifted;
  __shared__ PipelineBarriers barriers;
  std::byte* memory = dynamic_shared_memory();
  memory += -cute::cast_smem_ptr_to_uint(memory) % kSwizzleBytes;
  const Block block{problem, plan, first_block + blockIdx.x, held_in_register(memory)};
  const int consumer_warps = block.rows() / kWarpRows;
  Pipeline pipeline(*held_in_register(&barriers), plan.stages, kShifted ? kWarpgroup : 0,
                    consumer_warps, plan.cluster);

  // The producer warpgroup hands its registers to the others.
  if (const int warp = warp_index(); warp >= consumer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<kShifted ? 72 : 40>();
    if (kShifted || warp == consumer_warps) produce<T, kColumns, kShifted>(block, maps, pipeline);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kShifted ? 216 : 232>();
    consume<T, kColumns, kForm>(block, pipeline, warp);
  }
}

template <class T>
auto kernel_for(const MatmulPlan& plan) {
  constexpr Form kOther = sizeof(T) == 2 ? Form::kShifted : Form::kTf32;
  const int columns = plan.tiling.columns;
  if constexpr (sizeof(T) == 2) {
    if (columns == 256) return hopper_kernel<T, 256, Form::kAligned>;
  }
  if (plan.form == kOther)
    return columns == 64 ? hopper_kernel<T, 64, kOther> : hopper_kernel<T, 128, kOther>;
  return columns == 64 ? hopper_kernel<T, 64, Form::kAligned>
                       : hopper_kernel<T, 128, Form::kAligned>;
}

}  // namespace

void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan,
                   std::byte* workspace) {
  BatchedView v = problem.v;
  if (plan.packs_values) {
    const PackedValues values(problem, workspace);
    launch_pack(queue, values);
    v = values.over_batch(problem);
  }
  const bool is_float = plan.operands == DType::kFloat32;
  Maps maps{
      .v = tensor_map_of(v, problem.batch, is_float ? plan.tiling.columns : kBox / plan.cluster)};
  if (plan.form != Form::kShifted) maps.a = tensor_map_of(problem.a, problem.batch, plan.box_rows);
  const auto kernel = visit_narrow_dtype(
      plan.operands, [&]<class T>(T /*element*/) { return kernel_for<T>(plan); });
  launch(kernel, queue, swizzled_grid(plan, problem.work_tiles()), maps, problem, plan);
}

}  // namespace softfuse::cuda::sm90
