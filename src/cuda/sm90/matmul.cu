// Plain 16-bit softmax_matmul on Hopper. One warp has the copy engine stage tiles of a and v. One or
// two warpgroups weigh each tile while the tensor cores multiply the one before.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/matmul/running_rows.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/product.cuh"

namespace softfuse::cuda::sm90 {
namespace {

struct Maps {
  CUtensorMap a;
  CUtensorMap v;
};

// What a block is given, and where it keeps a stage's boxes: one of a, and then those of v.
struct Block {
  const MatmulProblem& problem;
  const MatmulPlan& plan;
  int64_t index;
  std::byte* memory;

  [[nodiscard]] __device__ int rank() const { return static_cast<int>(index) & (plan.cluster - 1); }
  [[nodiscard]] __device__ int rows() const { return (plan.threads / kWarpgroup - 1) * kBox; }
  [[nodiscard]] __device__ std::byte* scores(int stage) const {
    return memory + stage * plan.stage_bytes;
  }
  [[nodiscard]] __device__ std::byte* values(int stage) const {
    return scores(stage) + rows() * kBoxRowBytes;
  }

  // Calls `visit(item, first, last)` with the keys of each of its items.
  template <class Visit>
  __device__ __forceinline__ void for_each_item(const Visit& visit) const {
    const int64_t step = plan.persistent ? plan.tiling.slots : problem.items();
#pragma unroll 1
    for (int64_t at = index >> (plan.cluster - 1); at < problem.items(); at += step) {
      const MatmulItem item = problem.item(at);
      const Span keys = problem.keys_for(item, keys_in_warp(problem, item.matrix, item.rows), kBox);
      visit(item, static_cast<int>(keys.first), static_cast<int>(keys.last));
    }
  }
};

template <int kColumns>
__device__ __forceinline__ void fill(const Block& block, const Maps& maps, Ring& ring) {
  const MatmulProblem& problem = block.problem;
  const int cluster = block.plan.cluster;
  const int own_key = block.rank() * kBox / 2;  // Each block of a pair fetches half of v for both.
  block.for_each_item([&](const MatmulItem& item, int first, int last) {
    const BoxSource a(maps.a, problem.a, problem.batch, item.matrix);
    const BoxSource v(maps.v, problem.v, problem.batch, item.matrix);
    const int row = static_cast<int>(item.rows.first) + block.rank() * block.rows();
#pragma unroll 1
    for (int key = first; key < last && lane_index() == 0; key += kBox, ring.advance()) {
      std::uint64_t* barrier = ring.claim(block.plan.stage_bytes);
      a.copy(block.scores(ring.stage()), row, key, barrier);
#pragma unroll
      for (int box = 0; box < kColumns / kBox; ++box) {
        v.copy(block.values(ring.stage()) + box * kBoxBytes + own_key * kBoxRowBytes, key + own_key,
               static_cast<int>(item.columns.first) + box * kBox, barrier, cluster);
      }
    }
    __syncwarp();
  });
  if (lane_index() == 0) ring.close();
}

// Values past every row's length may be NaN, which a weight of 0 would not silence.
template <int kColumns>
__device__ void zero_values_from(const Block& block, std::byte* values, int key) {
  const int threads = block.plan.threads - kWarpgroup;
#pragma unroll 1
  for (int at = threadIdx.x * kVectorBytes; at < kColumns * kBoxRowBytes; at += threads * kVectorBytes) {
    if (at % kBoxBytes >= key * kBoxRowBytes) *reinterpret_cast<uint4*>(values + at) = {};
  }
  cutlass::arch::fence_view_async_shared();
  sync_first_warps(threads / kWarpSize);
}

template <class T, int kColumns>
__device__ __forceinline__ void drain(const Block& block, Ring& ring, int warp) {
  const MatmulProblem& problem = block.problem;
  const int first_row = block.rank() * block.rows() + warp * kWarpRows;
  block.for_each_item([&](const MatmulItem& item, int first, int last) {
    RunningRows<T, true, 2> rows(problem, item.matrix, item.rows.first + first_row);
    Sums<float, kColumns> sums;
    int multiplying = -1;
#pragma unroll 1
    for (int key = first; key < last; key += kBox, ring.advance()) {
      const auto read = [&] { return load_swizzled<T>(block.scores(ring.stage()) + warp * kWarpRows * kBoxRowBytes); };
      float weights[2][kRowSlots<T>];
      const auto keep = [&](int half, const float* values) {
#pragma unroll
        for (int i = 0; i < kRowSlots<T>; ++i) weights[half][i] = values[i];
      };
      ring.await_filled();
      if (const bool is_whole = last - key >= kBox; !rows.try_to_weigh(key, read(), is_whole, keep)) {
        if (!is_whole && problem.masking.lengths.present()) {
          zero_values_from<kColumns>(block, block.values(ring.stage()), last - key);
        }
        const Left<T> raw = read();
        float decays[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          raw.get_row(half, weights[half]);
          decays[half] = rows.weigh(half, key, weights[half]);
        }
        await_product(sums);
#pragma unroll
        for (int half = 0; half < 2; ++half) decay_row(sums, half, decays[half]);
      }

      await_product(sums);
      ring.release(multiplying);
      Left<T> left;
#pragma unroll
      for (int half = 0; half < 2; ++half) left.set_row(half, weights[half]);
      multiplying = ring.stage();
      start_product(sums, left, block.values(multiplying));
    }
    await_product(sums);
    ring.release(multiplying);
    rows.finish(item, first_row, sums, block.scores(block.plan.stages) + warp * kSpareBytes);
  });
}

template <class T, int kColumns>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void hopper_kernel(
    int64_t first_block, const __grid_constant__ Maps maps,
    const __grid_constant__ MatmulProblem problem, const __grid_constant__ MatmulPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ RingBarriers barriers;
  std::byte* memory = dynamic_shared_memory();
  memory += -cute::cast_smem_ptr_to_uint(memory) % kSwizzleBytes;
  const Block block{problem, plan, first_block + blockIdx.x, held_in_register(memory)};
  const int draining_warps = block.rows() / kWarpRows;
  Ring ring(*held_in_register(&barriers), plan.stages, draining_warps, plan.cluster);

  // The filling warpgroup hands its registers to the others.
  if (const int warp = warp_index(); warp >= draining_warps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == draining_warps) fill<kColumns>(block, maps, ring);
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    drain<T, kColumns>(block, ring, warp);
  }
#endif
}

template <class T>
auto kernel_for(int columns) {
  if (columns == kBox) return hopper_kernel<T, kBox>;
  return columns == 2 * kBox ? hopper_kernel<T, 2 * kBox> : hopper_kernel<T, 4 * kBox>;
}

}  // namespace

void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan) {
  const Maps maps{.a = tensor_map_of(problem.a, problem.batch, plan.tiling.rows / plan.cluster),
                  .v = tensor_map_of(problem.v, problem.batch, kBox / plan.cluster)};
  const int64_t items = plan.persistent ? std::min(problem.items(), plan.tiling.slots) : problem.items();
  const Grid grid{.blocks = items * plan.cluster,
                  .threads = plan.threads,
                  .shared_bytes = plan.shared_bytes,
                  .static_shared_bytes = kSwizzleBytes,
                  .cluster = plan.cluster};
  const auto kernel = plan.operands == DType::kFloat16 ? kernel_for<Float16> : kernel_for<BFloat16>;
  launch(kernel(plan.tiling.columns), queue, grid, maps, problem, plan);
}

}  // namespace softfuse::cuda::sm90
