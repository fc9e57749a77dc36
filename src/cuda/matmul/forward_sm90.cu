// softmax_matmul on Hopper. A producer warpgroup keeps a pipeline filled. One or two
// consumers exponentiate each tile while wgmma multiplies the one before.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/matmul/grid_sm90.cuh"
#include "cuda/matmul/online_softmax.cuh"
#include "cuda/matmul/options_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

// A warp's rows of the tiles of a.
template <class T, Form kForm>
__device__ __forceinline__ auto reader_for(const MatmulProblem& problem,
                                           const MatmulWorkTile& work_tile, int own_row) {
  if constexpr (kForm == Form::kShifted) {
    const MatrixView a = operand<T>(problem.a, problem.batch, work_tile.matrix);
    return ShiftedRows<T>(a.rows_from(work_tile.rows.first, 0), own_row);
  } else {
    return SwizzledRows<T>(own_row);
  }
}

// Makes a tile's weights by way of its max, and the factors that the accumulator needs to match.
template <class T, class Rows>
__device__ __forceinline__ void exponentiate(Rows& rows, float (&rescales)[2], int key,
                                             const Left<T>& raw, const Left<T>* mask,
                                             float (&weights)[2][kRowSlots<T>]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float added[kRowSlots<T>];
    raw.get_row(half, weights[half]);
    if (mask != nullptr) mask->get_row(half, added);
    rescales[half] = rows.exponentiate(half, key, weights[half], mask != nullptr ? added : nullptr);
  }
}

template <class T, int kColumns, Form kForm, Options kOptions, class Tiles>
__device__ __forceinline__ void consume(const Block& block, Pipeline& pipeline, int warp,
                                        const MatmulWorkTile& work_tile, const Tiles& tiles,
                                        int first, int last) {
  const MatmulProblem& problem = block.problem;
  const int own_row = warp * kWarpRows;
  const int first_row = block.rank() * block.rows() + own_row;
  const auto reader = reader_for<T, kForm>(problem, work_tile, own_row);
  RunningRows<T, true, Left<T>::kPerWord> rows(problem, work_tile.matrix,
                                               work_tile.rows.first + first_row);
  const TileOptions<T, kOptions> options(block, work_tile, rows, own_row);
  Product<T, kColumns, kForm != Form::kTf32> product;
  int multiplying = -1;
  bool is_full = false;
#pragma unroll 1
  for (KeyTile tile = tiles.from(first); tile.key < last; tile = next_tile(tiles, tile)) {
    const int stage = pipeline.stage();
    if (!is_full) pipeline.await_full();
    pipeline.advance();
    const Left<T> raw = options.read(reader, tile, stage);
    is_full = pipeline.is_full();  // Asked early, since the answer is slow to come.

    float weights[2][kRowSlots<T>];
    const auto keep = [&](int half, const float* values) {
#pragma unroll
      for (int i = 0; i < kRowSlots<T>; ++i) weights[half][i] = values[i];
    };
    const bool is_whole = last - tile.key >= kDepth<T>;
    float rescales[2];
    bool has_new_max = false;
    // The tile is read again, so that it takes no registers on the way.
    const auto start_again = [&](const Left<T>* mask) {
      if (!is_whole && problem.masking.lengths.present())
        zero_values_from<T>(block, block.values(stage), last - tile.key);
      has_new_max = true;
      exponentiate<T>(rows, rescales, tile.key, options.read(reader, tile, opaque(stage)), mask,
                      weights);
    };
    if (!block.adds<kOptions>() || !tile.is_partial()) {
      if (!rows.try_to_exponentiate(tile.key, raw, is_whole, keep)) start_again(nullptr);
    } else if constexpr (kOptions == Options::kAny) {
      const Left<T> mask = options.added(stage);
      if (!rows.try_to_exponentiate(tile.key, raw, mask, is_whole, weights)) start_again(&mask);
    }
    options.drop(tile.key, weights);

    // Each warp chooses its own way to the weights, but a warpgroup has to wait in one place.
    product.await();
    pipeline.release(multiplying);
    if (has_new_max) {
#pragma unroll
      for (int half = 0; half < 2; ++half) product.acc().scale_row(half, rescales[half]);
    }
    product.start(weights, block.values(stage));
    multiplying = stage;
  }
  product.await();
  pipeline.release(multiplying);
  if (problem.parts > 1) let_next_kernel_start();
  rows.finish(problem, work_tile, first_row, product.acc(), block.spare(warp));
}

template <class T, int kColumns, Form kForm, Options kOptions>
__global__ __launch_bounds__(3 * kWarpgroup,
                             1) void hopper_kernel(int64_t first_block,
                                                   const __grid_constant__ Maps maps,
                                                   const __grid_constant__ MatmulProblem problem,
                                                   const __grid_constant__ MatmulPlan plan) {
  constexpr bool kShifted = kForm == Form::kShifted;
  constexpr bool kIsLean = kOptions == Options::kNone && !kShifted;  // The producer.
  const bool all_copy = kShifted || (kOptions == Options::kAny && problem.masking.adds());
  __shared__ PipelineBarriers barriers;
  const Block block{problem, plan, first_block + blockIdx.x, memory_for_boxes()};
  const int consumer_warps = block.rows() / kWarpRows;
  Pipeline pipeline(*held_in_register(&barriers), plan.stages, all_copy ? kWarpgroup : 0,
                    consumer_warps, plan.cluster);

  // The producer warpgroup hands its registers to the others.
  if (const int warp = warp_index(); warp >= consumer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<kIsLean ? 40 : 72>();
    if (all_copy || warp == consumer_warps)
      produce<T, kColumns, kShifted, kOptions>(block, maps, pipeline);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kIsLean ? 232 : 216>();
    block.for_each_work_tile<kDepth<T>, kOptions>([&](const auto&... work) {
      consume<T, kColumns, kForm, kOptions>(block, pipeline, warp, work...);
    });
  }
}

template <class T, Form kForm, Options kOptions = Options::kNone>
auto narrow_kernel_for(const MatmulPlan& plan) {
  return plan.tiling.columns == 64 ? hopper_kernel<T, 64, kForm, kOptions>
                                   : hopper_kernel<T, 128, kForm, kOptions>;
}

template <class T>
auto kernel_for(const MatmulPlan& plan, Options options) {
  constexpr Form kOther = sizeof(T) == 2 ? Form::kShifted : Form::kTf32;
  if constexpr (sizeof(T) == 2) {
    if (options == Options::kBooleanMask)
      return narrow_kernel_for<T, Form::kAligned, Options::kBooleanMask>(plan);
    if (options == Options::kAny) {
      return plan.form == kOther ? hopper_kernel<T, 128, kOther, Options::kAny>
                                 : hopper_kernel<T, 128, Form::kAligned, Options::kAny>;
    }
    if (plan.tiling.columns == 256) return hopper_kernel<T, 256, Form::kAligned, Options::kNone>;
  }
  return plan.form == kOther ? narrow_kernel_for<T, kOther>(plan)
                             : narrow_kernel_for<T, Form::kAligned>(plan);
}

}  // namespace

void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan,
                   std::byte* workspace) {
  MatmulProblem with_blocks = problem;
  Arena arena(workspace);
  const PackedOperands packing(problem, plan, arena);
  if (packing.values) launch_pack(queue, *packing.values);
  if (packing.mask) {
    launch_pack(queue, *packing.mask);
    with_blocks.block_mask = packing.mask->blocks;
  }
  const BatchedView& v = packing.values ? packing.values->packed : problem.v;
  const bool is_float = plan.operands == DType::kFloat32;
  Maps maps{
      .v = tensor_map_of(v, problem.batch, is_float ? plan.tiling.columns : kBox / plan.cluster),
      .mask_bits = packing.mask ? packing.mask->bits : nullptr};
  if (plan.form != Form::kShifted) maps.a = tensor_map_of(problem.a, problem.batch, plan.box_rows);
  const auto kernel = visit_narrow_dtype(plan.operands, [&]<class T>(T /*element*/) {
    return kernel_for<T>(plan, options_of(problem, plan.form));
  });
  launch(kernel, queue, swizzled_grid(plan, problem.work_tiles()), maps, with_blocks, plan);
}

}  // namespace softfuse::cuda::sm90
