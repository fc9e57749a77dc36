// 16-bit attention on Hopper. Two scheduler warps find the work tiles, and a producer warp keeps a
// pipeline filled with their tiles of k and v. Each of up to three consumer warpgroups has kBox
// rows, and exponentiates a tile while wgmma takes the one before to v.
#include "cuda/attention/dropout_sm90.cuh"
#include "cuda/attention/pages_sm90.cuh"
#include "cuda/attention/scheduler_sm90.cuh"
#include "cuda/matmul/grid_sm90.cuh"
#include "cuda/sm90/ping_pong.cuh"

namespace softfuse::cuda::sm90 {
namespace {

struct AttentionFeed {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  ClaimCount* claimed;
  bool stages_bias;
  UsualRows usual;
};

// Unlike a BoxSource, it leaves its place in shared memory. The producer has few registers.
struct Mapped {
  const CUtensorMap& map;
  const BoxPlace& place;
};

// Pages take many copies, so k and v each get a producer warp.
enum class Loads : std::uint8_t { kKeys, kValues, kBoth };

// The pipeline's stages are followed by those of q, with a tile for each warpgroup, then by the
// warps' spare memory, the assignments, and dropout's stages.
template <class Problem, class T, int kSize, CompiledOptions kOptions>
struct Attention {
  static constexpr int kKeys = attention_keys(kSize);
  static constexpr bool kMayMask = kOptions != CompiledOptions::kNone;
  static constexpr bool kMayScale = kIsPaged<Problem> && kMayMask;
  static constexpr int kWidest = (kOptions == CompiledOptions::kAll ? 2 : 4) * kBox;
  using Queries = BoxTile<kBox, kSize>;
  using Keys = BoxTile<kKeys, kSize>;
  using Rows = SoftmaxRows<T, kKeys, kOptions>;
  using Work = Assignment<kKeys>;
  static_assert(sizeof(Work) <= kAssignmentBytes);

  const Problem& problem;
  const MatmulPlan& plan;
  std::byte* memory;
  Pipeline& pipeline;
  Pipeline& query_pipeline;
  Pipeline& work_pipeline;  // From the scheduler to the producer.
  Pipeline& kept_pipeline;
  int place = 0;

  __device__ __forceinline__ void schedule(ClaimCount* claimed, bool leads) {
    // Without these arrays, the first work tile can be found while the kernel before still runs.
    if (problem.has_padding() || masks()) await_previous_kernel();
#pragma unroll 1
    for (int64_t index = blockIdx.x;; index = next_work_tile(index, claimed, leads)) {
      Work& work = next_work();
      const bool ends = !work.template find<kMayMask>(problem, index, leads);
      if (ends && leads) work.end();
      work_pipeline.count_own_stores();
      work_pipeline.advance();
      if (ends) return;
      work_pipeline.await_empty();
    }
  }

  __device__ __forceinline__ void produce(const AttentionFeed& feed, Loads loads) {
    // An earlier claim would leave the blocks less evenly loaded at the end.
    constexpr int kLead = 4 * kKeys;
    await_previous_kernel();  // The other warps hear of all work from this one.
    // The decoding kernel takes the multiprocessors that this one leaves.
    if (kIsPaged<Problem>) let_next_kernel_start();
#pragma unroll 1
    for (;;) {
      work_pipeline.take();
      const Work& work = next_work();
      const KeyRange keys = work.keys[0].in_warp();
      const int first = keys.first;
      const int last = keys.last;
      const bool has_keys = !keys.is_end() && first < last;
      bool has_asked = false;
      const auto ask_for_next = [&](int key) {
        if (has_asked || key < last - kLead) return;
        work_pipeline.release_own_reads(0);
        has_asked = true;
      };
      ask_for_next(has_keys ? first : last);
      // Each tile of k comes before the previous one of v, as the products take them.
      const auto sources = sources_of(problem, feed, work, has_keys, loads);
      if (has_keys) load(sources, Loads::kKeys, first);
      if (loads != Loads::kValues) announce(work, feed.q, has_keys);
      if (keys.is_end()) break;
#pragma unroll 1
      for (KeyTile next = first_tile(work, keys); next.key < last;) {
        const int key = next.key;
        next = after(work, next);
        ask_for_next(next.key);
        if (next.key < last) load(sources, Loads::kKeys, next.key);
        if (!kIsPaged<Problem> &&
            work.padding < min(key + kKeys, static_cast<int>(problem.length()))) {
          load_values_before_padding(work, key);
        } else {
          load(sources, Loads::kValues, key);
        }
      }
    }
    let_next_kernel_start();
    if constexpr (kIsPaged<Problem>) pipeline.close();
  }

  // A thread has a row.
  __device__ __forceinline__ void draw_dropout() {
    const auto row = static_cast<int>(threadIdx.x % kWarpgroup);
    await_previous_kernel();
    RowDropout dropout = warps_dropout(problem);
#pragma unroll 1
    for (;;) {
      query_pipeline.release_own_reads(query_pipeline.take());
      const Work& work = next_work();
      const KeyRange keys = work.keys[0].in_warp();
      if (keys.is_end()) return;
      dropout.row = work.work_tile.matrix * problem.height() + work.work_tile.rows.first + row;
#pragma unroll 1
      for (KeyTile tile = first_tile(work, keys); tile.key < keys.last; tile = after(work, tile)) {
        const uint4 words = KeptByRow::draw<kKeys>(dropout, tile.key);
        kept_pipeline.await_empty();
        kept(kept_pipeline.stage()).rows[row] = words;
        kept_pipeline.count_own_stores();
        kept_pipeline.advance();
      }
    }
  }

  __device__ __forceinline__ void consume(const AttentionFeed& feed, int warp) {
    const int warpgroup = warp / kWarpsInGroup;
    const PingPong ping_pong(warpgroup, warpgroups());
#pragma unroll 1
    for (;;) {
      const int stage = query_pipeline.take();
      const Work& work = next_work();
      const KeyRange keys = work.keys[warpgroup].in_warp();
      if (keys.is_end()) break;
      Rows rows(problem, work.work_tile.matrix, work.work_tile.rows.first + warp * kWarpRows,
                feed.stages_bias ? spare(warp) : nullptr);
      Accumulator<float, kSize> acc;
      KeyTile tile = first_tile(work, keys);
      if (tile.key < keys.own_last) {
        add(work, keys, stage, warp, ping_pong, tile, rows, acc);
      } else {
        query_pipeline.release_own_reads(stage);
        if (tile.key < keys.last) pass_stage();
      }
      // Only other warpgroups see the rest.
#pragma unroll 1
      while (tile.key < keys.last) {
        tile = after(work, tile);
        take_kept(warp);
        if (tile.key < keys.last) pass_stage();
        pass_stage();
      }
      finish_strip<T>(problem, feed.usual, work.work_tile, work.targets, warp, rows, acc,
                      spare(warp));
      cute::warpgroup_wait<0>();  // It proves to the assembler that the warp has converged again.
    }
    ping_pong.close();
  }

 private:
  [[nodiscard]] __device__ int warpgroups() const { return plan.tiling.rows / kBox; }
  [[nodiscard]] __device__ Keys keys_in(int stage) const { return Keys::in(memory, stage); }
  [[nodiscard]] __device__ Queries queries(int stage, int warpgroup) const {
    return Queries::in(keys_in(plan.stages).data, stage * warpgroups() + warpgroup);
  }
  [[nodiscard]] __device__ std::byte* spare(int warp) const {
    return queries(query_stages(kSize), 0).data +
           warp * spare_bytes(kSize, kOptions == CompiledOptions::kAll);
  }

  [[nodiscard]] __device__ Work* works() const {
    return reinterpret_cast<Work*>(spare(warpgroups() * kWarpsInGroup));
  }
  [[nodiscard]] __device__ KeptByRow& kept(int stage) const {
    return reinterpret_cast<KeptByRow*>(works() + assignments(kSize))[stage];
  }

  __device__ Work& next_work() {
    place = place + 1 == assignments(kSize) ? 0 : place + 1;
    return works()[place];
  }

  __device__ __forceinline__ SlotBits take_kept(int warp) const {
    if (kOptions != CompiledOptions::kAll || !problem.dropout.active) return {};
    const int stage = kept_pipeline.take();
    const SlotBits own = kept(stage).own(warp * kWarpRows);
    kept_pipeline.release_own_reads(stage);
    return own;
  }

  [[nodiscard]] __device__ bool masks() const { return kMayMask && problem.masking.mask.present(); }
  [[nodiscard]] __device__ KeyTile first_tile(const Work& work, const KeyRange& keys) const {
    return masks() && keys.first < keys.last ? work.masked.from(keys.first) : KeyTile{keys.first};
  }
  [[nodiscard]] __device__ KeyTile after(const Work& work, KeyTile tile) const {
    return masks() ? work.masked.after(tile) : KeyTile{tile.key + kKeys};
  }

  __device__ static KeysAndValues<Mapped> sources_of(const AttentionProblem& /*dense*/,
                                                     const AttentionFeed& feed, const Work& work,
                                                     bool /*has_keys*/, Loads /*both*/) {
    return {{feed.k, work.places[1]}, {feed.v, work.places[2]}};
  }

  __device__ static PagedSource sources_of(const PagedProblem& paged, const AttentionFeed& feed,
                                           const Work& work, bool has_keys, Loads loads) {
    if (!has_keys) return {};
    const bool of_values = loads == Loads::kValues;
    const auto [k, v] = pages_in_sight(paged, work.work_tile, {work.first_seen, work.padding});
    PagedSource own{of_values ? v : k, of_values ? &feed.v : &feed.k,
                    work.places[of_values ? 2 : 1], of_values};
    // Of the batch's axes, only the heads' moves through a pool.
    if (paged.has_table()) own.place = {{own.place.at[0] + own.place.at[1] + own.place.at[2]}};
    return own;
  }

  __device__ __forceinline__ void load(const KeysAndValues<Mapped>& sources, Loads which,
                                       int key) const {
    const Mapped& source = which == Loads::kKeys ? sources.k : sources.v;
    pipeline.await_empty();
    if (lane_index() == 0)
      keys_in(pipeline.stage())
          .copy({source.map, source.place}, key, pipeline.expect(Keys::kBytes));
    __syncwarp();
    pipeline.advance();
  }

  __device__ __forceinline__ void load(const PagedSource& source, Loads which, int key) const {
    if (source.are_values == (which == Loads::kValues))
      source.load<T>(keys_in(pipeline.stage()), key, pipeline);
    pipeline.advance();
  }

  __device__ __forceinline__ void load_values_before_padding(const Work& work, int key) const {
    const MatrixView values = operand<T>(problem.v, problem.batch, work.work_tile.matrix);
    pipeline.await_empty();
    keys_in(pipeline.stage()).copy_only(values.rows_from(key, work.padding - key));
    if (lane_index() == 0) pipeline.expect(0);
    __syncwarp();
    pipeline.advance();
  }

  // An assignment reaches the consumers with its queries.
  __device__ __forceinline__ void announce(const Work& work, const CUtensorMap& map,
                                           bool has_keys) const {
    query_pipeline.await_empty();
    if (lane_index() == 0) {
      const int tiles = has_keys ? ceil_div(static_cast<int>(work.work_tile.rows.size()), kBox) : 0;
      std::uint64_t* barrier = query_pipeline.expect(tiles * Queries::kBytes);
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) {
        queries(query_pipeline.stage(), i)
            .copy({map, work.places[0]}, static_cast<int>(work.work_tile.rows.first) + i * kBox,
                  barrier);
      }
    }
    __syncwarp();
    query_pipeline.advance();
  }

  __device__ void pass_stage() const { pipeline.release_in_block(pipeline.take()); }

  // Adds the warpgroup's own tiles from `next`, and leaves `next` at the one after.
  __device__ __forceinline__ void add(const Work& work, const KeyRange& keys, int of_queries,
                                      int warp, const PingPong& ping_pong, KeyTile& next,
                                      Rows& rows, Accumulator<float, kSize>& acc) const {
    const Queries q = queries(of_queries, warp / kWarpsInGroup);
    const int own_last = keys.own_last;
    Accumulator<float, kKeys> scores;
    float rescales[2];
    [[maybe_unused]] const bool scales_keys = kMayScale && !all_in_warp(work.k_scale == 1);
    int key = next.key;
    const auto fetch_next_mask = [&] {
      if (kMayMask && next.key < own_last && next.is_partial()) rows.fetch_mask(next.key);
    };
    const auto prepare = [&] {
      rows.prepare(key, kMayMask && next.is_partial(), take_kept(warp));
      next = after(work, next);
    };
    const auto exponentiate = [&](int of_keys) {
      pipeline.release_in_block(of_keys);
      query_pipeline.release_own_reads(next.key >= own_last ? of_queries : -1);
      if constexpr (kMayScale) {
        if (scales_keys) scores.map([&](int, int, float raw) { return raw * work.k_scale; });
      }
      return rows.exponentiate(scores, rescales, fetch_next_mask);
    };
    fetch_next_mask();
    int of_keys = pipeline.take();
    start_dots<T>(scores, q, keys_in(of_keys));
    rows.see([&](int row) { return work.visible[warp * kWarpRows + row]; });
    prepare();
    await_product<0>(scores);
    exponentiate(of_keys);
    Weights<T, kKeys> weights(scores);

#pragma unroll 1
    for (key = next.key; key < own_last; key = next.key) {
      of_keys = pipeline.take();
      if (key < keys.common_last) ping_pong.take();
      start_dots<T>(scores, q, keys_in(of_keys));
      const int of_values = pipeline.take();
      start_adding<kWidest>(acc, weights, keys_in(of_values));
      if (key < keys.common_last) ping_pong.pass();
      prepare();
      await_product<1>(scores);
      const bool moves = exponentiate(of_keys);
      pin(scores);
      // The branch comes first, or the assembler would move the wait ahead of the softmax.
      if (moves) {
        await_product<0>(acc);
        acc.scale_row(0, rescales[0]);
        acc.scale_row(1, rescales[1]);
      }
      await_product<0>(acc);
      pipeline.release_in_block(of_values);
      weights = Weights<T, kKeys>(scores);
    }
    if (key < keys.last) pass_stage();
    const int of_values = pipeline.take();
    start_adding<kWidest>(acc, weights, keys_in(of_values));
    rows.close();
    await_product<0>(acc);
    pipeline.release_in_block(of_values);
  }
};

template <class Problem, class T, int kSize, CompiledOptions kOptions, int kMostGroups = 2>
__global__ __launch_bounds__(block_threads(kOptions, kMostGroups), 1) void hopper_attention_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionFeed feed,
    const __grid_constant__ Problem problem, const __grid_constant__ MatmulPlan plan) {
  constexpr bool kMayDrop = kOptions == CompiledOptions::kAll;
  __shared__ PipelineBarriers barriers[4];
  PipelineBarriers* held = held_in_register(barriers);
  const int consumer_warps = plan.tiling.rows / kWarpRows;
  const int consumers = consumer_warps * kWarpSize;
  const bool drops = kMayDrop && problem.dropout.active;
  Pipeline pipeline(held[0], plan.stages, kIsPaged<Problem> ? kWarpSize - 1 : 0, consumer_warps, 1);
  Pipeline query_pipeline(held[1], query_stages(kSize), 0, consumers + (drops ? kWarpgroup : 0), 1);
  Pipeline work_pipeline(held[2], 1, 2 * kWarpSize - 1, (kIsPaged<Problem> ? 2 : 1) * kWarpSize, 1);
  Pipeline kept_pipeline(held[3], kKeptStages, kWarpgroup - 1, consumers, 1);
  Attention<Problem, T, kSize, kOptions> attention{
      problem, plan, memory_for_boxes(), pipeline, query_pipeline, work_pipeline, kept_pipeline};

  // The scheduler wants many registers. Beside three warpgroups it has to spill, or their products
  // could not overlap the softmax.
  constexpr int kGivenToDropout = kMayDrop ? 8 : 0;
  constexpr int kProducerRegisters = kMostGroups == 3 ? 32 : 56 - kGivenToDropout;
  constexpr int kConsumerRegisters = kMostGroups == 3 ? 160 : 224 - kGivenToDropout;
  if (const int warp = warp_index(); kMayDrop && warp >= consumer_warps + kWarpsInGroup) {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    if (drops) attention.draw_dropout();
  } else if (warp >= consumer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    const bool is_spare = warp == consumer_warps + 3;
    if (is_spare && lane_index() == 0) {
      for (const CUtensorMap* map : {&feed.k, &feed.q, &feed.v}) prefetch_map(*map);
    }
    __syncwarp();
    if (warp == consumer_warps || (kIsPaged<Problem> && is_spare)) {
      const Loads of_pages = is_spare ? Loads::kValues : Loads::kKeys;
      attention.produce(feed, kIsPaged<Problem> ? of_pages : Loads::kBoth);
    } else if (!is_spare) {
      attention.schedule(feed.claimed, warp == consumer_warps + 1);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    attention.consume(feed, warp);
  }
}

template <class T, int kSize, class Problem>
auto kernel_for(const Problem& problem, const MatmulPlan& plan) {
  if constexpr (!kIsPaged<Problem>) {
    if (plan.tiling.rows == 3 * kBox)
      return hopper_attention_kernel<Problem, T, kBox, CompiledOptions::kNone, 3>;
    if (needs_all_options(problem))
      return hopper_attention_kernel<Problem, T, kSize, CompiledOptions::kAll>;
  }
  return plan.plain
             ? hopper_attention_kernel<Problem, T, kSize, CompiledOptions::kNone>
             : hopper_attention_kernel<Problem, T, kSize, CompiledOptions::kCapAndBooleanMask>;
}

// Unlike a memset, it lets the next kernel's start overlap the end of the one before.
__global__ void zero_kernel(int64_t /*first_block*/, ClaimCount* count) {
  let_next_kernel_start();
  await_previous_kernel();
  *count = 0;
}

ClaimCount* zeroed_count(const Queue& queue, std::byte* workspace) {
  auto* count = reinterpret_cast<ClaimCount*>(workspace);
  launch(zero_kernel, queue, {.blocks = 1, .threads = 1, .dependent = true}, count);
  return count;
}

template <class Problem>
void launch_forward(const Queue& queue, const Problem& problem, const MatmulPlan& plan,
                    const KeysAndValues<CUtensorMap>& maps, std::byte* workspace) {
  const AttentionFeed feed{
      .q = tensor_map_of(problem.q, problem.batch, kBox),
      .k = maps.k,
      .v = maps.v,
      .claimed = claims_work_tiles(problem, plan) ? zeroed_count(queue, workspace) : nullptr,
      .stages_bias = problem.masking.mask.dtype == problem.x.dtype && has_aligned_mask(problem),
      .usual = UsualRows(problem)};
  Grid grid = swizzled_grid(plan, problem.work_tiles());
  grid.dependent = true;
  visit_type_and_size(plan, [&]<class T, class Size>(T, Size) {
    launch(kernel_for<T, Size::value>(problem, plan), queue, grid, feed, problem, plan);
  });
}

}  // namespace

void launch_attention(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan,
                      std::byte* workspace) {
  const auto map_of = [&](const BatchedView& keys) {
    return tensor_map_of(keys, problem.batch, plan.tiling.keys);
  };
  launch_forward(queue, problem, plan, {map_of(problem.k), map_of(problem.v)}, workspace);
}

void launch_attention(const Queue& queue, const PagedProblem& problem, const MatmulPlan& plan,
                      std::byte* workspace) {
  const auto map_of = [&](const BatchedView& keys, const PagePool& pool) {
    if (is_float8(keys.first.dtype)) return CUtensorMap{};
    return problem.has_table() ? tensor_map_of(keys, problem.batch, pool, plan.tiling.keys)
                               : tensor_map_of(keys, problem.batch, plan.tiling.keys);
  };
  launch_forward(queue, problem, plan,
                 {map_of(problem.k, problem.key_pool), map_of(problem.v, problem.value_pool)},
                 workspace);
}

}  // namespace softfuse::cuda::sm90
