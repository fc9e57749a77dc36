// The linear operations on Hopper, for aligned 16-bit operands. A block takes tile after tile. A
// producer warp keeps a pipeline filled, also across tiles, and two consumer warpgroups multiply 64
// rows each.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/common/launch.cuh"
#include "cuda/linear/exchange_sm90.cuh"
#include "cuda/linear/plain_scores.cuh"
#include "cuda/linear/scheduler_sm90.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace softfuse::cuda::sm90 {

// A block that has its multiprocessor to itself takes registers from a whole warpgroup.
template <int kColumns>
constexpr int kLinearThreads =
    kLinearWarps * kWarpSize + (linear_blocks(kColumns) == 1 ? kWarpgroup : 2 * kWarpSize);

struct FactorMaps {
  CUtensorMap x;
  CUtensorMap weight;
};

// Its shared memory has the stages, the weight if that is kept, the epilogues' spare bytes, the
// warps' epilogue buffers, and the exchange's inboxes.
template <int kColumns>
struct Block {
  static constexpr int kClasses = staged_classes(kColumns);

  const LinearPlan& plan;
  std::byte* memory;

  [[nodiscard]] __device__ int rank() const {
    return static_cast<int>(blockIdx.x) & (plan.cluster - 1);
  }
  [[nodiscard]] __device__ std::byte* x(int stage) const {
    return memory + stage * plan.stage_bytes;
  }
  [[nodiscard]] __device__ std::byte* weight(int stage, int step) const {
    return plan.kept_bytes > 0 ? x(plan.stages) + step * kClasses * kBoxRowBytes
                               : x(stage) + plan.x_bytes;
  }
  [[nodiscard]] __device__ std::byte* spare() const { return x(plan.stages) + plan.kept_bytes; }
  [[nodiscard]] __device__ float* bias(int slot) const {
    return reinterpret_cast<float*>(spare()) + slot * kColumns;
  }
  [[nodiscard]] __device__ std::byte* epilogue_buffer(int warp) const {
    return spare() + plan.spare_bytes + warp * plan.epilogue_buffer_bytes;
  }
  [[nodiscard]] __device__ std::byte* inboxes() const {
    return epilogue_buffer(plan.x_rows / kWarpRows);
  }

  [[nodiscard]] __device__ int multiplying_warps() const {
    return round_up(plan.x_rows, kBox) / kWarpRows;
  }

  // Calls `visit(tile, repeats_classes)`. In a cluster, a tile may have no rows or no classes.
  template <class Schedule, class Visit>
  __device__ __forceinline__ void for_each_tile(const Schedule& schedule,
                                                const Visit& visit) const {
    const int bits = __ffs(plan.cluster) - 1;
    const int own_row = plan.splits_classes ? 0 : rank() * kLinearRows;
    const int own_class = plan.splits_classes ? rank() * kColumns : 0;
    const int width = plan.splits_classes ? kColumns << bits : kColumns;
    bool repeats_classes = false;
#pragma unroll 1
    for (int64_t index = blockIdx.x >> bits; index < schedule.work_tiles();
         index += gridDim.x >> bits) {
      const LinearWorkTile work_tile = schedule.work_tile(index);
      LinearWorkTile tile = work_tile;
      // TMA counts in 32 bits too.
      const auto narrowed = [](Span whole, int first, int count) {
        const int last = static_cast<int>(whole.last);
        return Span{min(first, last), min(first + count, last)};
      };
      tile.rows =
          narrowed(work_tile.rows, static_cast<int>(work_tile.rows.first) + own_row, kLinearRows);
      const auto last = static_cast<int>(work_tile.classes.last);
#pragma unroll 1
      for (auto first = static_cast<int>(work_tile.classes.first); first < last; first += width) {
        tile.classes = narrowed(work_tile.classes, first + own_class, kColumns);
        visit(tile, repeats_classes);
        repeats_classes = schedule.classes() <= width;
      }
    }
  }
};

// The problem's own work tiles, unless the epilogue has others.
template <class Epilogue>
__device__ __forceinline__ decltype(auto) schedule_of(const typename Epilogue::Problem& problem) {
  if constexpr (requires { Epilogue::schedule(problem); }) {
    return Epilogue::schedule(problem);
  } else {
    return static_cast<const Logits&>(problem.logits);
  }
}

// Of what a cluster shares, each block fetches a part for all. A transposed operand has a box for
// each kBox rows; any other's part is one box.
template <gmma::Major kX, gmma::Major kWeight, class Epilogue, int kColumns>
__device__ __forceinline__ void produce(const typename Epilogue::Problem& problem,
                                        const Block<kColumns>& block, const FactorMaps& maps,
                                        Pipeline& pipeline) {
  constexpr bool kIsTransposed = kWeight == gmma::Major::MN;
  constexpr int kClasses = Block<kColumns>::kClasses;
  const LinearPlan& plan = block.plan;
  const BoxSource x(maps.x);
  const BoxSource weight(maps.weight);
  const int x_sharers = plan.x_sharers();
  const int weight_sharers = plan.weight_sharers();
  const int classes = kClasses / weight_sharers;
  const int own_row = (block.rank() & (x_sharers - 1)) * plan.box_rows;
  const int own_class = (block.rank() & (weight_sharers - 1)) * classes;
  const auto copy_x = [&](std::byte* target, int row, int at, std::uint64_t* barrier) {
    if constexpr (kX == gmma::Major::K) {
      x.copy(target, row, at, barrier, x_sharers, plan.evicts_x);
    } else {
#pragma unroll
      for (int i = 0; i < kLinearRows; i += kBox)
        x.copy(target + i * kBoxRowBytes, at, round_up(row, kBox) + i, barrier, 1);
    }
  };
  const auto copy_weight = [&](std::byte* target, int first, int at, std::uint64_t* barrier) {
#pragma unroll
    for (int i = 0; i < (kIsTransposed ? kClasses : 1); i += kBox) {
      if (i > 0 && i >= classes) break;
      weight.copy(target + i * kBoxRowBytes, kIsTransposed ? at : first,
                  kIsTransposed ? first + i : at, barrier, weight_sharers, plan.evicts_weight);
    }
  };
  block.for_each_tile(schedule_of<Epilogue>(problem), [&](const LinearWorkTile& tile,
                                                          bool repeats_classes) {
    const int row = static_cast<int>(tile.rows.first) + own_row;
    // An empty tile starts where the classes end, but a box has to start at a whole vector.
    const int first_class = round_up(static_cast<int>(tile.classes.first), kBox) + own_class;
    const bool has_weight = repeats_classes && plan.kept_bytes > 0;
    const int bytes = (plan.box_rows * x_sharers + (has_weight ? 0 : kClasses)) * kBoxRowBytes;
    const auto last = static_cast<int>(tile.features.last);
#pragma unroll 1
    for (int at = static_cast<int>(tile.features.first), step = 0; at < last; at += kBox, ++step) {
      std::byte* x_target = block.x(pipeline.stage()) + own_row * kBoxRowBytes;
      std::byte* weight_target = block.weight(pipeline.stage(), step) + own_class * kBoxRowBytes;
      pipeline.await_empty();
      if (cute::elect_one_sync() != 0) {
        std::uint64_t* barrier = pipeline.expect(bytes);
        copy_x(x_target, row, at, barrier);
        if (!has_weight) copy_weight(weight_target, first_class, at, barrier);
        if (const int ahead = at + plan.x_lead; ahead > at && ahead < last) x.prefetch(row, ahead);
      }
      pipeline.advance();
    }
  });
  pipeline.close();
}

template <class Epilogue, int kColumns>
__device__ __forceinline__ void tell_tiles(const typename Epilogue::Problem& problem,
                                           const Block<kColumns>& block,
                                           LinearTileScheduler& scheduler) {
  block.for_each_tile(schedule_of<Epilogue>(problem), [&](const LinearWorkTile& tile,
                                                          [[maybe_unused]] bool repeats_classes) {
    scheduler.await_slot();
    if constexpr (Plain<Epilogue>) {
      if (!repeats_classes || scheduler.is_first_lap())
        stage_bias<kColumns>(problem, tile.classes, block.bias(scheduler.slot()));
    }
    scheduler.tell(tile);
  });
  scheduler.tell_end();
}

template <class T, int kColumns>
struct Link {
  Exchange& exchange;
  EpilogueBuffer<T, kColumns> epilogue_buffer;

  [[nodiscard]] __device__ std::byte* scratch() const { return epilogue_buffer.memory(); }
  __device__ __forceinline__ void store(const MatrixView& target,
                                        Accumulator<float, kColumns>& acc) {
    epilogue_buffer.put(target, acc);
  }
};

// The last product is left running, and its stage is returned.
template <gmma::Major kX, gmma::Major kWeight, class T, int kColumns>
__device__ __forceinline__ int start_products(SharedProduct<T, kColumns>& product,
                                              const Block<kColumns>& block, Pipeline& pipeline,
                                              EpilogueBuffer<T, kColumns>& epilogue_buffer,
                                              int steps, int first_row) {
  int running = -1;
  pin(product.acc());  // Or the compiler clears them twice.
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.await_full();
    product.template start<kX, kWeight>(block.x(pipeline.stage()) + first_row * kBoxRowBytes,
                                        block.weight(pipeline.stage(), step));
    cute::warpgroup_wait<1>();
    pipeline.release(running);
    running = pipeline.stage();
    epilogue_buffer.send_some();
  }
  return running;
}

template <class T, int kColumns, gmma::Major kX, gmma::Major kWeight, class Epilogue>
__device__ __forceinline__ void consume(const typename Epilogue::Problem& problem,
                                        const Block<kColumns>& block, Pipeline& pipeline,
                                        LinearTileScheduler& scheduler, Exchange& exchange,
                                        int warp) {
  const LinearPlan& plan = block.plan;
  const int first_row = warp * kWarpRows / kBox * kBox;
  Link<T, kColumns> link{exchange, {block.epilogue_buffer(warp), plan.defers_stores}};
#pragma unroll 1
  for (; scheduler.await_tile(); scheduler.leave()) {
    const auto features = static_cast<unsigned>(scheduler.tile().features.size());
    const int steps = same_in_warp(warp < block.multiplying_warps() ? ceil_div(features, kBox) : 0);
    SharedProduct<T, kColumns> product;
    const int running = start_products<kX, kWeight>(product, block, pipeline, link.epilogue_buffer,
                                                    steps, first_row);
    const Tile tile{
        scheduler.tile(),  block.spare(), warp, kLinearWarps, block.bias(scheduler.slot()),
        plan.hurried_warps};
    Epilogue epilogue(problem, tile);
    link.epilogue_buffer.send_all();
    product.await();
    pipeline.release(running);
    epilogue.take(product.acc(), link);
  }
  link.epilogue_buffer.send_all();
  if constexpr (requires { Epilogue::close(); }) Epilogue::close();
}

template <class T, int kColumns, gmma::Major kX, gmma::Major kWeight,
          template <class, int> class Epilogue>
__global__ __launch_bounds__(kLinearThreads<kColumns>, linear_blocks(kColumns)) void linear_kernel(
    int64_t /*first_block*/, const __grid_constant__ FactorMaps maps,
    const __grid_constant__ typename Epilogue<T, kColumns>::Problem problem,
    const __grid_constant__ LinearPlan plan) {
  __shared__ PipelineBarriers barriers;
  __shared__ Exchange::Barriers arrivals;
  __shared__ LinearTileScheduler::Memory tiles;
  std::byte* memory = dynamic_shared_memory();
  memory += -cute::cast_smem_ptr_to_uint(memory) % kSwizzleBytes;
  const Block<kColumns> block{plan, held_in_register(memory)};
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch_map(maps.x);
    prefetch_map(maps.weight);
  }
  Exchange exchange(arrivals, block.inboxes(), warp, block.rank(), plan.x_sharers());
  LinearTileScheduler scheduler(tiles);
  Pipeline pipeline(*held_in_register(&barriers), plan.stages, 0, block.multiplying_warps(),
                    plan.cluster);
  await_previous_kernel();
  let_next_kernel_start();

  constexpr bool kMovesRegisters = linear_blocks(kColumns) == 1;
  if (warp >= kLinearWarps) {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kLinearWarps)
      produce<kX, kWeight, Epilogue<T, kColumns>>(problem, block, maps, pipeline);
    if (warp == kLinearWarps + 1) tell_tiles<Epilogue<T, kColumns>>(problem, block, scheduler);
  } else {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<224>();
    consume<T, kColumns, kX, kWeight, Epilogue<T, kColumns>>(problem, block, pipeline, scheduler,
                                                             exchange, warp);
  }
}

template <int kColumns, template <class, int> class Epilogue, class Problem>
void launch_form(const Queue& queue, const Problem& problem, const LinearPlan& plan) {
  const Logits& logits = problem.logits;
  const bool is_transposed = logits.weight.is_transposed();
  const bool transposes_x = logits.x.is_transposed();
  const auto kernel_for = [&]<class T>(T /*element*/) {
    using enum gmma::Major;
    // Only a weight's gradient has a transposed x, and then its other operand is too.
    if constexpr (requires { typename Epilogue<T, kColumns>::TransposesX; }) {
      if (transposes_x) return linear_kernel<T, kColumns, MN, MN, Epilogue>;
    }
    return is_transposed ? linear_kernel<T, kColumns, K, MN, Epilogue>
                         : linear_kernel<T, kColumns, K, K, Epilogue>;
  };
  const auto kernel =
      plan.operands == DType::kFloat16 ? kernel_for(Float16{}) : kernel_for(BFloat16{});
  const FactorMaps maps{
      .x = transposes_x ? tensor_map_of({logits.x.transposed()}, {}, kBox)
                        : tensor_map_of({logits.x}, {}, plan.box_rows),
      .weight = is_transposed ? tensor_map_of({logits.weight.transposed()}, {}, kBox)
                              : tensor_map_of({logits.weight}, {},
                                              staged_classes(kColumns) / plan.weight_sharers())};
  Grid grid{.blocks = std::min(std::max(logits.work_tiles(), plan.most_pieces), plan.tiling.slots) *
                      plan.cluster,
            .threads = kLinearThreads<kColumns>,
            .shared_bytes = plan.shared_bytes,
            .static_shared_bytes = kSwizzleBytes,
            .cluster = plan.cluster,
            .dependent = true};
  // Large clusters leave some multiprocessors out, and a late one would start its share at the end.
  if (plan.cluster > 2) grid.blocks = std::min(grid.blocks, resident_blocks(kernel, queue, grid));
  if (plan.evens_turns) {
    const int64_t turns = ceil_div(logits.work_tiles() * plan.cluster, grid.blocks);
    grid.blocks = ceil_div(logits.work_tiles(), turns) * plan.cluster;
  }
  launch(kernel, queue, grid, maps, problem, plan);
}

}  // namespace softfuse::cuda::sm90
