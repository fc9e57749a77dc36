// The linear operations on Hopper, for aligned 16-bit operands. A block takes tile after tile. One
// warp keeps a ring of stages filled, also across tiles, and two warpgroups multiply 64 rows each.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/linear/choice_sink.cuh"
#include "cuda/linear/softmax_sinks.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/product.cuh"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kThreads = kLinearWarps * kWarpSize + kWarpgroup;

struct FactorMaps {
  CUtensorMap x;
  CUtensorMap weight;
};

// Its shared memory has the stages, the sinks' spare bytes, and the exchange's inboxes.
template <int kColumns>
struct Block {
  const Logits& logits;
  const LinearPlan& plan;
  std::byte* memory;

  [[nodiscard]] __device__ int rank() const {
    return static_cast<int>(blockIdx.x) & (plan.cluster - 1);
  }
  [[nodiscard]] __device__ std::byte* x(int stage) const {
    return memory + stage * plan.stage_bytes;
  }
  [[nodiscard]] __device__ std::byte* weight(int stage) const { return x(stage) + plan.x_bytes; }
  [[nodiscard]] __device__ std::byte* spare() const { return x(plan.stages); }

  // In a cluster, a block's tile may have no rows or no classes.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Visit& visit) const {
    const int bits = __ffs(plan.cluster) - 1;
    const int own_row = plan.splits_classes ? 0 : rank() * kLinearRows;
    const int own_class = plan.splits_classes ? rank() * kColumns : 0;
    const int width = plan.splits_classes ? kColumns << bits : kColumns;
#pragma unroll 1
    for (int64_t index = blockIdx.x >> bits; index < logits.items(); index += gridDim.x >> bits) {
      const LinearItem item = logits.item(index);
      LinearItem tile = item;
      const int64_t row = item.rows.first + own_row;
      tile.rows = overlap(item.rows, {row, row + kLinearRows});
#pragma unroll 1
      for (int64_t first = item.classes.first; first < item.classes.last; first += width) {
        tile.classes = overlap(item.classes, {first + own_class, first + own_class + kColumns});
        visit(tile);
      }
    }
  }
};

// Of what a cluster shares, each block fetches a part for all.
template <int kColumns>
__device__ __forceinline__ void fill(const Block<kColumns>& block, const FactorMaps& maps,
                                     Ring& ring) {
  const LinearPlan& plan = block.plan;
  const BoxSource x(maps.x);
  const BoxSource weight(maps.weight);
  const bool is_transposed = block.logits.weight.is_transposed();
  const int x_sharers = plan.splits_classes ? plan.cluster : 1;
  const int weight_sharers = plan.splits_classes ? 1 : plan.cluster;
  const int own_row = (block.rank() & (x_sharers - 1)) * plan.x_rows / x_sharers;
  block.for_each_tile([&](const LinearItem& tile) {
    const int row = static_cast<int>(tile.rows.first) + own_row;
    // An empty tile starts where the classes end, but a box has to start at a whole vector.
    const int first_class = round_up(static_cast<int>(tile.classes.first), kBox);
    const auto last = static_cast<int>(tile.features.last);
#pragma unroll 1
    for (auto at = static_cast<int>(tile.features.first); at < last; at += kBox, ring.advance()) {
      ring.await_drained();
      if (lane_index() == 0) {
        std::uint64_t* barrier = ring.expect(plan.stage_bytes);
        x.copy(block.x(ring.stage()) + own_row * kBoxRowBytes, row, at, barrier, x_sharers);
#pragma unroll 1
        for (int box = block.rank() & (weight_sharers - 1); box < kColumns / kBox;
             box += weight_sharers) {
          const int own_class = first_class + box * kBox;
          weight.copy(block.weight(ring.stage()) + box * kBoxBytes, is_transposed ? at : own_class,
                      is_transposed ? own_class : at, barrier, weight_sharers);
        }
      }
      __syncwarp();
    }
  });
  ring.close();
}

// The last product is left running, and its stage is returned.
template <gmma::Major kWeight, class T, int kColumns>
__device__ __forceinline__ int start_products(SharedProduct<T, kColumns>& product,
                                              const Block<kColumns>& block, Ring& ring, int steps,
                                              int first_row) {
  int running = -1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.await_filled();
    product.template start<kWeight>(block.x(ring.stage()) + first_row * kBoxRowBytes,
                                    block.weight(ring.stage()));
    cute::warpgroup_wait<1>();
    ring.release(running);
    running = ring.stage();
  }
  return running;
}

template <class T, int kColumns, gmma::Major kWeight, class Sink>
__device__ __forceinline__ void drain(const typename Sink::Problem& problem,
                                      const Block<kColumns>& block, Ring& ring, Exchange& exchange,
                                      int warp) {
  const int first_row = warp * kWarpRows / kBox * kBox;
  block.for_each_tile([&](const LinearItem& item) {
    const Tile tile{item, block.spare(), warp, kLinearWarps};
    const int steps = same_in_warp(ceil_div(static_cast<int>(tile.features.size()), kBox));
    SharedProduct<T, kColumns> product;
    int running = -1;
    if (first_row < same_in_warp(tile.height())) {
      running = start_products<kWeight>(product, block, ring, steps, first_row);
    } else {
      ring.skip(steps);
    }
    const Sink sink(problem, tile);
    product.await();
    ring.release(running);
    sink.take(product.sums(), exchange);
  });
}

template <class T, int kColumns, gmma::Major kWeight, template <class, int> class Sink>
__global__ __launch_bounds__(kThreads,
                             1) void linear_kernel(int64_t /*first_block*/,
                                                   const __grid_constant__ FactorMaps maps,
                                                   const __grid_constant__
                                                   typename Sink<T, kColumns>::Problem problem,
                                                   const __grid_constant__ LinearPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ RingBarriers barriers;
  __shared__ Exchange::Barriers arrivals;
  std::byte* memory = dynamic_shared_memory();
  memory += -cute::cast_smem_ptr_to_uint(memory) % kSwizzleBytes;
  const Block<kColumns> block{problem.logits, plan, held_in_register(memory)};
  const int warp = warp_index();
  Exchange exchange(arrivals, block.spare() + plan.spare_bytes, warp, block.rank(),
                    plan.splits_classes ? plan.cluster : 1);
  Ring ring(*held_in_register(&barriers), plan.stages, 0, kLinearWarps, plan.cluster);

  // The filling warpgroup hands its registers to the others.
  if (warp >= kLinearWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kLinearWarps) fill(block, maps, ring);
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    drain<T, kColumns, kWeight, Sink<T, kColumns>>(problem, block, ring, exchange, warp);
  }
#endif
}

template <int kColumns, template <class, int> class Sink, class Problem>
void launch_form(const Queue& queue, const Problem& problem, const LinearPlan& plan) {
  const Logits& logits = problem.logits;
  const bool is_transposed = logits.weight.is_transposed();
  const auto kernel_for = [&]<class T>(T /*element*/) {
    return is_transposed ? linear_kernel<T, kColumns, gmma::Major::MN, Sink>
                         : linear_kernel<T, kColumns, gmma::Major::K, Sink>;
  };
  const auto kernel =
      plan.operands == DType::kFloat16 ? kernel_for(Float16{}) : kernel_for(BFloat16{});
  const FactorMaps maps{
      .x = tensor_map_of({logits.x}, {}, plan.x_rows / (plan.splits_classes ? plan.cluster : 1)),
      .weight =
          tensor_map_of({is_transposed ? logits.weight.transposed() : logits.weight}, {}, kBox)};
  Grid grid{.blocks = std::min(logits.items(), plan.tiling.slots) * plan.cluster,
            .threads = kThreads,
            .shared_bytes = plan.shared_bytes,
            .static_shared_bytes = kSwizzleBytes,
            .cluster = plan.cluster};
  // Large clusters leave some multiprocessors out, and a late one would start its share at the end.
  if (plan.cluster > 2) grid.blocks = std::min(grid.blocks, resident_blocks(kernel, queue, grid));
  launch(kernel, queue, grid, maps, problem, plan);
}

}  // namespace

void launch_linear(const Queue& queue, const LinearProblem& problem, const LinearPlan& plan) {
  if (plan.epilogue == Epilogue::kGeneral) {
    launch_form<2 * kBox, GeneralSink>(queue, problem, plan);
  } else if (plan.columns == kBox) {
    launch_form<kBox, PlainSink>(queue, problem, plan);
  } else if (plan.columns == 2 * kBox) {
    launch_form<2 * kBox, PlainSink>(queue, problem, plan);
  } else {
    launch_form<4 * kBox, PlainSink>(queue, problem, plan);
  }
}

void launch_linear(const Queue& queue, const ChoiceProblem& problem, const LinearPlan& plan) {
  launch_form<2 * kBox, ChoiceSink>(queue, problem, plan);
}

void launch_linear(const Queue& queue, const ProductProblem& problem, const LinearPlan& plan) {
  launch_form<2 * kBox, ProductSink>(queue, problem, plan);
}

}  // namespace softfuse::cuda::sm90
