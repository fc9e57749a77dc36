// The linear operations on Hopper, for aligned operands. A block takes tile after tile. A
// producer warp keeps a pipeline filled, also across tiles, and two consumer warpgroups multiply 64
// rows each.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/common/launch.cuh"
#include "cuda/linear/exchange_sm90.cuh"
#include "cuda/linear/floats_sm90.cuh"
#include "cuda/linear/partial_sums_sm90.cuh"
#include "cuda/linear/plain_scores.cuh"
#include "cuda/linear/scheduler_sm90.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace softfuse::cuda::sm90 {

// A block that has its multiprocessor to itself takes registers from a whole warpgroup.
template <class T, int kColumns>
constexpr int kLinearBlocks = linear_blocks(kColumns, sizeof(T));
template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float>;
// Floats take one more, of splitters.
template <class T, int kColumns>
constexpr int kLinearThreads =
    kLinearWarps * kWarpSize + (kLinearBlocks<T, kColumns> == 1 ? kWarpgroup : 2 * kWarpSize) +
    (kIsFloat<T> ? kWarpgroup : 0);
inline constexpr int kSplitters = kWarpgroup / kWarpSize;

template <class T>
constexpr int kStepFeatures = kBoxRowBytes / sizeof(T);

// Floats are transposed on their way to being pieces, so one form of the kernel serves both ways.
template <class T, gmma::Major kMajor>
__device__ __forceinline__ bool is_transposed(const MatrixView& factor) {
  return kIsFloat<T> ? factor.is_transposed() : kMajor == gmma::Major::MN;
}

struct FactorMaps {
  CUtensorMap x;
  CUtensorMap weight;
};

// Its shared memory has the stages, the weight if that is kept, the epilogues' spare bytes, the
// warps' epilogue buffers, and the inboxes for states or for sums.
template <int kColumns>
struct Block {
  static constexpr int kClasses = staged_classes(kColumns);
  static constexpr bool kMaySplitFeatures = kColumns <= kWidestFloats;

  const LinearPlan& plan;
  std::byte* memory;

  [[nodiscard]] __device__ int rank() const { return static_cast<int>(blockIdx.x % plan.cluster); }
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
    const int own_row = (rank() & (plan.weight_sharers() - 1)) * kLinearRows;
    const int own_class = plan.splits_classes ? rank() * kColumns : 0;
    const int width = kColumns * plan.x_sharers();
    bool repeats_classes = false;
#pragma unroll 1
    for (int64_t index = blockIdx.x / plan.cluster; index < schedule.work_tiles();
         index += gridDim.x / plan.cluster) {
      const LinearWorkTile work_tile = schedule.work_tile(index);
      LinearWorkTile tile = work_tile;
      // TMA counts in 32 bits too.
      const auto narrowed = [](Span whole, int first, int count) {
        const int last = static_cast<int>(whole.last);
        return Span{min(first, last), min(first + count, last)};
      };
      tile.rows =
          narrowed(work_tile.rows, static_cast<int>(work_tile.rows.first) + own_row, kLinearRows);
      if (kMaySplitFeatures && plan.splits_features) {
        const int share =
            round_up(ceil_div(static_cast<int>(work_tile.features.size()), plan.cluster), kBox);
        tile.features = narrowed(
            work_tile.features, static_cast<int>(work_tile.features.first) + rank() * share, share);
      }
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

// Its work tiles' parts are the matrices of a batch.
template <class Epilogue>
concept Batched = requires { typename Epilogue::IsBatched; };

// The problem's own work tiles, unless the epilogue has others.
template <class Epilogue>
__device__ __forceinline__ decltype(auto) schedule_of(const typename Epilogue::Problem& problem) {
  if constexpr (requires { Epilogue::schedule(problem); }) {
    return Epilogue::schedule(problem);
  } else {
    return static_cast<const Logits&>(problem.logits);
  }
}

// Of what a cluster shares, each block fetches a part for all. A transposed operand has square
// boxes, and each block fetches such an x for itself; any other's part is one box.
template <class T, gmma::Major kX, gmma::Major kWeight, class Epilogue, int kColumns>
__device__ __forceinline__ void produce(const typename Epilogue::Problem& problem,
                                        const Block<kColumns>& block, const FactorMaps& maps,
                                        Pipeline& pipeline) {
  constexpr int kStep = kStepFeatures<T>;
  constexpr int kClasses = Block<kColumns>::kClasses;
  const bool transposes_x = is_transposed<T, kX>(problem.logits.x);
  const bool transposes_weight = is_transposed<T, kWeight>(problem.logits.weight);
  const LinearPlan& plan = block.plan;
  const int x_sharers = plan.x_sharers();
  const int weight_sharers = plan.weight_sharers();
  const int classes = kClasses / weight_sharers;
  const int own_row = transposes_x ? 0 : (block.rank() & (x_sharers - 1)) * plan.box_rows;
  const int own_class = (block.rank() & (weight_sharers - 1)) * classes;
  const auto copy_x = [&](const BoxSource& x, std::byte* target, int row, int at,
                          std::uint64_t* barrier) {
    if (!transposes_x) {
      x.copy(target, row, at, barrier, x_sharers, plan.evicts_x);
    } else {
#pragma unroll
      for (int i = 0; i < kLinearRows; i += kStep)
        x.copy(target + i * kBoxRowBytes, at, round_up(row, kBox) + i, barrier, 1);
    }
  };
  const auto copy_weight = [&](const BoxSource& weight, std::byte* target, int first, int at,
                               std::uint64_t* barrier) {
#pragma unroll
    for (int i = 0; i < kClasses; i += kStep) {
      if (i > 0 && (i >= classes || !transposes_weight)) break;
      weight.copy(target + i * kBoxRowBytes, transposes_weight ? at : first,
                  transposes_weight ? first + i : at, barrier, weight_sharers, plan.evicts_weight);
    }
  };
  block.for_each_tile(schedule_of<Epilogue>(problem), [&](const LinearWorkTile& tile,
                                                          bool repeats_classes) {
    const BoxPlace place{{Batched<Epilogue> ? static_cast<int>(tile.part) : 0}};
    const BoxSource x(maps.x, place);
    const BoxSource weight(maps.weight, place);
    const int row = static_cast<int>(tile.rows.first) + own_row;
    // An empty tile starts where the classes end, but a box has to start at a whole vector.
    const int first_class = round_up(static_cast<int>(tile.classes.first), kBox) + own_class;
    const bool has_weight = repeats_classes && plan.kept_bytes > 0;
    const int bytes = (plan.box_rows * x_sharers + (has_weight ? 0 : kClasses)) * kBoxRowBytes;
    const auto last = static_cast<int>(tile.features.last);
#pragma unroll 1
    for (int at = static_cast<int>(tile.features.first), step = 0; at < last; at += kStep, ++step) {
      std::byte* x_target = block.x(pipeline.stage()) + own_row * kBoxRowBytes;
      std::byte* weight_target = block.weight(pipeline.stage(), step) + own_class * kBoxRowBytes;
      pipeline.await_empty();
      if (cute::elect_one_sync() != 0) {
        std::uint64_t* barrier = pipeline.expect(bytes);
        copy_x(x, x_target, row, at, barrier);
        if (!has_weight) copy_weight(weight, weight_target, first_class, at, barrier);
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

// `pieces` has the stages of `pipeline`, and counts one as full once its weight is split.
template <class Epilogue, int kColumns>
__device__ __forceinline__ void split_weights(const typename Epilogue::Problem& problem,
                                              const Block<kColumns>& block, Pipeline& pipeline,
                                              Pipeline& pieces, int splitter) {
  constexpr int kWarps = kColumns / kFloatBox;  // To a stage. If they are not all, they take turns.
  const Logits& logits = problem.logits;
  const int first = splitter % kWarps * kFloatBox;
  unsigned turn = splitter / kWarps;
  block.for_each_tile(
      schedule_of<Epilogue>(problem), [&](const LinearWorkTile& tile, bool /*repeats_classes*/) {
#pragma unroll 1
        for (auto left = static_cast<int>(tile.features.size()); left > 0;
             left -= kFloatBox, pieces.advance()) {
          const WeightPieces<kColumns> weight(block.weight(pipeline.take(), 0));
          if (turn++ % (kSplitters / kWarps) == 0) {
            logits.tf32 ? weight.template split<false>(first, logits.weight.is_transposed())
                        : weight.template split<true>(first, logits.weight.is_transposed());
            cutlass::arch::fence_view_async_shared();
          }
          pieces.count_own_stores();
        }
      });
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

// Floats leave none running.
template <bool kExact, int kColumns>
__device__ __forceinline__ void add_products(FloatProduct<kColumns>& product, const FloatRows& rows,
                                             const Block<kColumns>& block, Pipeline& pipeline,
                                             Pipeline& pieces, const PingPong& turns, int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int stage = pipeline.take();
    LeftPieces<kExact, kFloatBox> left(
        [x = rows.read(block.x(stage))](int half, int slot) { return x.words[half][slot]; });
    left.pin();
    pieces.take();
    product.add(left, WeightPieces<kColumns>(block.weight(stage, 0)), turns);
    pipeline.release(stage);
  }
}

template <class T, int kColumns, gmma::Major kX, gmma::Major kWeight, class Epilogue>
__device__ __forceinline__ void consume(const typename Epilogue::Problem& problem,
                                        const Block<kColumns>& block, Pipeline& pipeline,
                                        Pipeline& pieces, LinearTileScheduler& scheduler,
                                        Exchange& exchange, PartialSums::Barriers& sums, int warp) {
  const LinearPlan& plan = block.plan;
  const int first_row = warp * kWarpRows / kBox * kBox;
  Link<T, kColumns> link{exchange, {block.epilogue_buffer(warp), plan.defers_stores}};
  const PingPong turns(first_row / kBox, kIsFloat<T> && plan.x_rows > kBox ? 2 : 1);
#pragma unroll 1
  for (; scheduler.await_tile(); scheduler.leave()) {
    const auto features = static_cast<unsigned>(scheduler.tile().features.size());
    const int steps =
        same_in_warp(warp < block.multiplying_warps() ? ceil_div(features, kStepFeatures<T>) : 0);
    std::conditional_t<kIsFloat<T>, FloatProduct<kColumns>, SharedProduct<T, kColumns>> product;
    int running = -1;
    if constexpr (kIsFloat<T>) {
      const FloatRows rows(warp * kWarpRows, problem.logits.x.is_transposed());
      problem.logits.tf32
          ? add_products<false>(product, rows, block, pipeline, pieces, turns, steps)
          : add_products<true>(product, rows, block, pipeline, pieces, turns, steps);
    } else {
      running = start_products<kX, kWeight>(product, block, pipeline, link.epilogue_buffer, steps,
                                            first_row);
    }
    const Tile tile{
        scheduler.tile(),  block.spare(), warp, kLinearWarps, block.bias(scheduler.slot()),
        plan.hurried_warps};
    Epilogue epilogue(problem, tile);
    link.epilogue_buffer.send_all();
    product.await();
    pipeline.release(running);
    if (block.kMaySplitFeatures && plan.splits_features && same_in_warp(tile.warps_height()) > 0 &&
        !PartialSums(sums, block.inboxes(), warp, block.rank(), plan.cluster)
             .add_up(product.acc())) {
      continue;
    }
    epilogue.take(product.acc(), link);
  }
  link.epilogue_buffer.send_all();
  turns.close();
  if constexpr (requires { Epilogue::close(); }) Epilogue::close();
}

template <class T, int kColumns, gmma::Major kX, gmma::Major kWeight,
          template <class, int> class Epilogue>
__global__ __launch_bounds__(
    kLinearThreads<T, kColumns>,
    kLinearBlocks<T, kColumns>) void linear_kernel(int64_t /*first_block*/,
                                                   const __grid_constant__ FactorMaps maps,
                                                   const __grid_constant__
                                                   typename Epilogue<T, kColumns>::Problem problem,
                                                   const __grid_constant__ LinearPlan plan) {
  __shared__ PipelineBarriers barriers;
  __shared__ PipelineBarriers split_barriers;
  __shared__ Exchange::Barriers arrivals;
  __shared__ PartialSums::Barriers sums;
  __shared__ LinearTileScheduler::Memory tiles;
  const Block<kColumns> block{plan, memory_for_boxes()};
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch_map(maps.x);
    prefetch_map(maps.weight);
  }
  Exchange exchange(arrivals, block.inboxes(), warp, block.rank(), plan.x_sharers());
  LinearTileScheduler scheduler(tiles);
  const bool splits_features = block.kMaySplitFeatures && plan.splits_features;
  if (splits_features) PartialSums::open(sums);
  Pipeline pipeline(*held_in_register(&barriers), plan.stages, 0, block.multiplying_warps(),
                    splits_features ? 1 : plan.cluster, splits_features ? block.rank() : 0);
  if (splits_features) PartialSums::announce();
  Pipeline pieces = kIsFloat<T>
                        ? Pipeline(split_barriers, plan.stages, kSplitters * kWarpSize - 1, 1, 1)
                        : pipeline;
  await_previous_kernel();
  let_next_kernel_start();

  using Own = Epilogue<T, kColumns>;
  constexpr bool kMovesRegisters = kLinearBlocks<T, kColumns> == 1;
  if (const int splitter = warp - kLinearWarps - kSplitters; kIsFloat<T> && splitter >= 0) {
    if constexpr (kIsFloat<T>) {
      cutlass::arch::warpgroup_reg_dealloc<64>();
      split_weights<Own>(problem, block, pipeline, pieces, splitter);
    }
  } else if (warp >= kLinearWarps) {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kIsFloat<T> ? 48 : 56>();
    if (warp == kLinearWarps) produce<T, kX, kWeight, Own>(problem, block, maps, pipeline);
    if (warp == kLinearWarps + 1) tell_tiles<Own>(problem, block, scheduler);
  } else {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kIsFloat<T> ? 200 : 224>();
    consume<T, kColumns, kX, kWeight, Own>(problem, block, pipeline, pieces, scheduler, exchange,
                                           sums, warp);
  }
}

// `x` and `weight` are the problem's, over a batch of `matrices`.
template <class T, int kColumns, class Kernel, class Problem>
void launch_kernel(Kernel kernel, const Queue& queue, const Problem& problem,
                   const LinearPlan& plan, const BatchedView& x, const BatchedView& weight,
                   int64_t matrices) {
  const Logits& logits = problem.logits;
  const auto map_of = [&](const BatchedView& factor, int box_rows) {
    const Extent batch{.rank = 1, .count = matrices, .size = {matrices}};
    return factor.first.is_transposed()
               ? tensor_map_of({factor.first.transposed(), factor.strides}, batch, kStepFeatures<T>)
               : tensor_map_of(factor, batch, box_rows);
  };
  const FactorMaps maps{map_of(x, plan.box_rows),
                        map_of(weight, staged_classes(kColumns) / plan.weight_sharers())};
  const int64_t work_tiles = matrices * logits.work_tiles();
  const int64_t clusters =
      plan.splits_features ? work_tiles
                           : std::min(std::max(work_tiles, plan.most_pieces), plan.tiling.slots);
  Grid grid{.blocks = clusters * plan.cluster,
            .threads = kLinearThreads<T, kColumns>,
            .shared_bytes = plan.shared_bytes,
            .static_shared_bytes = kSwizzleBytes,
            .cluster = plan.cluster,
            .dependent = true};
  // Large clusters leave some multiprocessors out, and a late one would start its share at the end.
  if (plan.cluster > 2 && plan.splits_classes)
    grid.blocks = std::min(grid.blocks, resident_blocks(kernel, queue, grid));
  if (plan.evens_turns) {
    const int64_t turns = ceil_div(work_tiles * plan.cluster, grid.blocks);
    grid.blocks = ceil_div(work_tiles, turns) * plan.cluster;
  }
  launch(kernel, queue, grid, maps, problem, plan);
}

template <int kColumns, template <class, int> class Epilogue, class Problem>
void launch_float_form(const Queue& queue, const Problem& problem, const LinearPlan& plan) {
  launch_kernel<float, kColumns>(
      linear_kernel<float, kColumns, gmma::Major::K, gmma::Major::K, Epilogue>, queue, problem,
      plan, {problem.logits.x}, {problem.logits.weight}, 1);
}

// For 16-bit operands.
template <int kColumns, template <class, int> class Epilogue, class Problem>
void launch_form(const Queue& queue, const Problem& problem, const LinearPlan& plan) {
  const Logits& logits = problem.logits;
  const auto kernel_for = [&]<class T>(T /*element*/) {
    using enum gmma::Major;
    // A weight's gradient has both operands transposed. For a softmax, see suits_transposed_x().
    if constexpr (requires { typename Epilogue<T, kColumns>::TransposesX; }) {
      if (logits.x.is_transposed()) return linear_kernel<T, kColumns, MN, MN, Epilogue>;
    } else if constexpr (std::is_same_v<Problem, LinearProblem> && kColumns == kWidestLinear) {
      if (logits.x.is_transposed()) return linear_kernel<T, kColumns, MN, K, Epilogue>;
    }
    return logits.weight.is_transposed() ? linear_kernel<T, kColumns, K, MN, Epilogue>
                                         : linear_kernel<T, kColumns, K, K, Epilogue>;
  };
  const auto kernel =
      plan.operands == DType::kFloat16 ? kernel_for(Float16{}) : kernel_for(BFloat16{});
  launch_kernel<BFloat16, kColumns>(kernel, queue, problem, plan, {logits.x}, {logits.weight}, 1);
}

}  // namespace softfuse::cuda::sm90
