// 16-bit attention on Hopper. A producer warp keeps a pipeline filled with tiles of k and v. Each
// of up to three consumer warpgroups has kBox rows, and exponentiates a tile while wgmma takes the
// one before to v.
#include "cuda/attention/online_softmax_sm90.cuh"
#include "cuda/attention/scheduler_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

struct AttentionFeed {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  ClaimCount* claimed;
};

// The pipeline's stages are followed by a tile of q for each warpgroup, and the warps' spare
// memory.
template <class T, int kSize, Options kOptions>
struct Attention {
  static constexpr int kKeys = attention_keys(kSize);
  using Queries = BoxTile<kBox, kSize>;
  using Keys = BoxTile<kKeys, kSize>;
  using Rows = SoftmaxRows<T, kKeys, kOptions>;

  const AttentionProblem& problem;
  const MatmulPlan& plan;
  std::byte* memory;
  Pipeline& pipeline;
  Pipeline& query_pipeline;
  AttentionTileScheduler scheduler;

  [[nodiscard]] __device__ int warpgroups() const { return plan.tiling.rows / kBox; }
  [[nodiscard]] __device__ Keys keys_in(int stage) const { return Keys::in(memory, stage); }
  [[nodiscard]] __device__ Queries queries(int warpgroup) const {
    return Queries::in(keys_in(plan.stages).data, warpgroup);
  }

  __device__ __forceinline__ void produce(const AttentionFeed& feed) {
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < problem.work_tiles();
         index = next_work_tile(index, feed.claimed)) {
      const Assignment next = Assignment::of(problem, index, kKeys);
      const KeyStream<T, Keys> k(feed.k, problem.k, problem.batch, next.work_tile.matrix);
      const KeyStream<T, Keys> v(feed.v, problem.v, problem.batch, next.work_tile.matrix);
      // Each tile of k comes before the previous one of v, as the products take them.
      if (next.has_keys()) k.feed(pipeline, memory, next.first);
      announce(next, feed.q);
#pragma unroll 1
      for (int key = next.first + kKeys; key < next.last + kKeys; key += kKeys) {
        if (key < next.last) k.feed(pipeline, memory, key);
        v.feed(pipeline, memory, key - kKeys, end_within(problem, key, next.last));
      }
    }
    announce(Assignment::end(), feed.q);
  }

  __device__ __forceinline__ void consume(int warp) {
    const int first_row = warp * kWarpRows;
    const PingPong ping_pong(warp / kWarpsInGroup, warpgroups());
#pragma unroll 1
    for (;;) {
      query_pipeline.take();
      const Assignment& own = scheduler.next();
      const int first = same_in_warp(own.first);
      const int last = same_in_warp(own.last);
      if (Assignment::is_end(last)) break;
      Rows rows(problem, own.work_tile.matrix, own.work_tile.rows.first + first_row);
      Accumulator<float, kSize> acc;
      if (first < last) {
        add(queries(warp / kWarpsInGroup), ping_pong, first, last, rows, acc);
      } else {
        query_pipeline.release_own_reads(0);
      }
      if (problem.parts > 1) let_next_kernel_start();
      rows.finish(own.work_tile, first_row, acc, queries(warpgroups()).data + warp * kSpareBytes);
    }
    ping_pong.close();
  }

 private:
  // An assignment arrives with its queries.
  __device__ __forceinline__ void announce(const Assignment& next, const CUtensorMap& map) {
    const BoxSource q(map, problem.q, problem.batch, next.work_tile.matrix);
    const int tiles = next.has_keys() ? warpgroups() : 0;
    Assignment& place = scheduler.next();
    query_pipeline.await_empty();
    if (lane_index() == 0) {
      place = next;
      std::uint64_t* barrier = query_pipeline.expect(tiles * Queries::kBytes);
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) {
        queries(i).copy(q, static_cast<int>(next.work_tile.rows.first) + i * kBox, barrier);
      }
    }
    __syncwarp();
    query_pipeline.advance();
  }

  __device__ __forceinline__ void add(Queries own, const PingPong& ping_pong, int first, int last,
                                      Rows& rows, Accumulator<float, kSize>& acc) const {
    Accumulator<float, kKeys> scores;
    float rescales[2];
    int of_keys = pipeline.take();
    start_dots<T>(scores, own, keys_in(of_keys));
    rows.prepare(first);
    await_product<0>(scores);
    release_keys(of_keys, first + kKeys >= last);
    rows.exponentiate(scores, first, rescales);
    Weights<T, kKeys> weights(scores);

#pragma unroll 1
    for (int key = first + kKeys; key < last; key += kKeys) {
      of_keys = pipeline.take();
      ping_pong.take();
      start_dots<T>(scores, own, keys_in(of_keys));
      const int of_values = pipeline.take();
      weights.start_adding(acc, keys_in(of_values));
      ping_pong.pass();
      rows.prepare(key);
      await_product<1>(scores);
      release_keys(of_keys, key + kKeys >= last);
      rows.exponentiate(scores, key, rescales);
      pin(scores);
      // The branch comes first, or the assembler would move the wait ahead of the softmax.
      if (!all_in_warp(rescales[0] == 1 && rescales[1] == 1)) {
        await_product<0>(acc);
        acc.scale_row(0, rescales[0]);
        acc.scale_row(1, rescales[1]);
      }
      await_product<0>(acc);
      pipeline.release(of_values);
      weights = Weights<T, kKeys>(scores);
    }
    const int of_values = pipeline.take();
    weights.start_adding(acc, keys_in(of_values));
    await_product<0>(acc);
    pipeline.release(of_values);
  }

  __device__ void release_keys(int stage, bool are_last) const {
    pipeline.release(stage);
    query_pipeline.release_own_reads(are_last ? 0 : -1);
  }
};

template <class T, int kSize, Options kOptions, int kMostGroups = 2>
__global__ __launch_bounds__((kMostGroups + 1) * kWarpgroup, 1) void hopper_attention_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionFeed feed,
    const __grid_constant__ AttentionProblem problem, const __grid_constant__ MatmulPlan plan) {
  __shared__ PipelineBarriers barriers[2];
  __shared__ Assignment assignments[AttentionTileScheduler::kPlaces];
  PipelineBarriers* held = held_in_register(barriers);
  const int consumer_warps = plan.tiling.rows / kWarpRows;
  Pipeline pipeline(held[0], plan.stages, 0, consumer_warps, 1);
  Pipeline query_pipeline(held[1], 1, 0, consumer_warps * kWarpSize, 1);
  Attention<T, kSize, kOptions> attention{
      problem,  plan,           memory_for_boxes(),
      pipeline, query_pipeline, AttentionTileScheduler(held_in_register(assignments))};

  // The producer warp wants more registers than elsewhere, to work out its work tiles. Beside three
  // warpgroups it has to spill, or their products could not overlap the softmax.
  constexpr int kProducerRegisters = kMostGroups == 2 ? 56 : 32;
  constexpr int kConsumerRegisters = kMostGroups == 2 ? 224 : 160;
  if (const int warp = warp_index(); warp >= consumer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == consumer_warps) attention.produce(feed);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    attention.consume(warp);
  }
}

ClaimCount* zeroed_count(const Queue& queue, std::byte* workspace) {
  check(
      cudaMemsetAsync(workspace, 0, sizeof(ClaimCount), static_cast<cudaStream_t>(queue.stream())),
      "clear the workspace");
  return reinterpret_cast<ClaimCount*>(workspace);
}

}  // namespace

void launch_attention(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan,
                      std::byte* workspace) {
  const AttentionFeed feed{
      .q = tensor_map_of(problem.q, problem.batch, kBox),
      .k = tensor_map_of(problem.k, problem.batch, plan.tiling.keys),
      .v = tensor_map_of(problem.v, problem.batch, plan.tiling.keys),
      .claimed = claims_work_tiles(problem, plan) ? zeroed_count(queue, workspace) : nullptr};
  launch_sized<4 * kBox>(queue, feed, problem, plan, [&]<class T, class Size>(T, Size) {
    if (plan.tiling.rows == 3 * kBox) return hopper_attention_kernel<T, kBox, Options::kNone, 3>;
    if (plan.plain) return hopper_attention_kernel<T, Size::value, Options::kNone>;
    return problem.masking.adds() || problem.dropout.active
               ? hopper_attention_kernel<T, Size::value, Options::kAll>
               : hopper_attention_kernel<T, Size::value, Options::kCapAndBooleanMask>;
  });
}

}  // namespace softfuse::cuda::sm90
