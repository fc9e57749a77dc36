// 16-bit attention on Hopper. One warp keeps a ring filled with tiles of k and v. Each of up to
// three warpgroups has kBox rows, and weighs a tile while the tensor cores take the one before to
// v.
#include "cuda/attention/schedule_sm90.cuh"
#include "cuda/attention/weighing_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

struct AttentionFeed {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  ClaimCount* claimed;
};

// The ring's stages are followed by a tile of q for each warpgroup, and the warps' spare memory.
template <class T, int kSize, Options kOptions>
struct Attention {
  static constexpr int kKeys = attention_keys(kSize);
  using Queries = BoxTile<kBox, kSize>;
  using Keys = BoxTile<kKeys, kSize>;
  using Rows = WeighedRows<T, kKeys, kOptions>;

  const AttentionProblem& problem;
  const MatmulPlan& plan;
  std::byte* memory;
  Ring& ring;
  Ring& query_ring;
  Agenda agenda;

  [[nodiscard]] __device__ int warpgroups() const { return plan.tiling.rows / kBox; }
  [[nodiscard]] __device__ Keys keys_in(int stage) const { return Keys::in(memory, stage); }
  [[nodiscard]] __device__ Queries queries(int warpgroup) const {
    return Queries::in(keys_in(plan.stages).data, warpgroup);
  }

  __device__ __forceinline__ void fill(const AttentionFeed& feed) {
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < problem.items();
         index = next_item(index, feed.claimed)) {
      const Assignment next = Assignment::of(problem, index, kKeys);
      const KeyStream<T, Keys> k(feed.k, problem.k, problem.batch, next.item.matrix);
      const KeyStream<T, Keys> v(feed.v, problem.v, problem.batch, next.item.matrix);
      // Each tile of k comes before the previous one of v, as the products take them.
      if (next.has_keys()) k.feed(ring, memory, next.first);
      announce(next, feed.q);
#pragma unroll 1
      for (int key = next.first + kKeys; key < next.last + kKeys; key += kKeys) {
        if (key < next.last) k.feed(ring, memory, key);
        v.feed(ring, memory, key - kKeys, end_within(problem, key, next.last));
      }
    }
    announce(Assignment::end(), feed.q);
  }

  __device__ __forceinline__ void drain(int warp) {
    const int first_row = warp * kWarpRows;
    const Turns turns(warp / kWarpsInGroup, warpgroups());
#pragma unroll 1
    for (;;) {
      query_ring.take();
      const Assignment& own = agenda.next();
      const int first = same_in_warp(own.first);
      const int last = same_in_warp(own.last);
      if (Assignment::is_end(last)) break;
      Rows rows(problem, own.item.matrix, own.item.rows.first + first_row);
      Sums<float, kSize> sums;
      if (first < last) {
        add(queries(warp / kWarpsInGroup), turns, first, last, rows, sums);
      } else {
        query_ring.release_own_reads(0);
      }
      if (problem.parts > 1) let_next_kernel_start();
      rows.finish(own.item, first_row, sums, queries(warpgroups()).data + warp * kSpareBytes);
    }
    turns.close();
  }

 private:
  // An assignment arrives with its queries.
  __device__ __forceinline__ void announce(const Assignment& next, const CUtensorMap& map) {
    const BoxSource q(map, problem.q, problem.batch, next.item.matrix);
    const int tiles = next.has_keys() ? warpgroups() : 0;
    Assignment& place = agenda.next();
    query_ring.await_drained();
    if (lane_index() == 0) {
      place = next;
      std::uint64_t* barrier = query_ring.expect(tiles * Queries::kBytes);
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) {
        queries(i).copy(q, static_cast<int>(next.item.rows.first) + i * kBox, barrier);
      }
    }
    __syncwarp();
    query_ring.advance();
  }

  __device__ __forceinline__ void add(Queries own, const Turns& turns, int first, int last,
                                      Rows& rows, Sums<float, kSize>& sums) const {
    Sums<float, kKeys> scores;
    float decays[2];
    int of_keys = ring.take();
    start_dots<T>(scores, own, keys_in(of_keys));
    rows.prepare(first);
    await_product<0>(scores);
    release_keys(of_keys, first + kKeys >= last);
    rows.weigh(scores, first, decays);
    Weights<T, kKeys> weights(scores);

#pragma unroll 1
    for (int key = first + kKeys; key < last; key += kKeys) {
      of_keys = ring.take();
      turns.take();
      start_dots<T>(scores, own, keys_in(of_keys));
      const int of_values = ring.take();
      weights.start_adding(sums, keys_in(of_values));
      turns.pass();
      rows.prepare(key);
      await_product<1>(scores);
      release_keys(of_keys, key + kKeys >= last);
      rows.weigh(scores, key, decays);
      pin(scores);
      // The branch comes first, or the assembler would move the wait ahead of the weighing.
      if (!all_in_warp(decays[0] == 1 && decays[1] == 1)) {
        await_product<0>(sums);
        sums.scale_row(0, decays[0]);
        sums.scale_row(1, decays[1]);
      }
      await_product<0>(sums);
      ring.release(of_values);
      weights = Weights<T, kKeys>(scores);
    }
    const int of_values = ring.take();
    weights.start_adding(sums, keys_in(of_values));
    await_product<0>(sums);
    ring.release(of_values);
  }

  __device__ void release_keys(int stage, bool are_last) const {
    ring.release(stage);
    query_ring.release_own_reads(are_last ? 0 : -1);
  }
};

template <class T, int kSize, Options kOptions, int kMostGroups = 2>
__global__ __launch_bounds__((kMostGroups + 1) * kWarpgroup, 1) void hopper_attention_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionFeed feed,
    const __grid_constant__ AttentionProblem problem, const __grid_constant__ MatmulPlan plan) {
  __shared__ RingBarriers barriers[2];
  __shared__ Assignment assignments[Agenda::kPlaces];
  RingBarriers* held = held_in_register(barriers);
  const int draining_warps = plan.tiling.rows / kWarpRows;
  Ring ring(held[0], plan.stages, 0, draining_warps, 1);
  Ring query_ring(held[1], 1, 0, draining_warps * kWarpSize, 1);
  Attention<T, kSize, kOptions> attention{
      problem, plan, memory_for_boxes(), ring, query_ring, Agenda(held_in_register(assignments))};

  // The filling warp wants more registers than elsewhere, to work out its items. Beside three
  // warpgroups it has to spill, or their products could not overlap the weighing.
  constexpr int kOfFiller = kMostGroups == 2 ? 56 : 32;
  constexpr int kOfDrainer = kMostGroups == 2 ? 224 : 160;
  if (const int warp = warp_index(); warp >= draining_warps) {
    cutlass::arch::warpgroup_reg_dealloc<kOfFiller>();
    if (warp == draining_warps) attention.fill(feed);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kOfDrainer>();
    attention.drain(warp);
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
      .claimed = claims_items(problem, plan) ? zeroed_count(queue, workspace) : nullptr};
  launch_sized<4 * kBox>(queue, feed, problem, plan, [&]<class T, class Size>(T, Size) {
    if (plan.tiling.rows == 3 * kBox) return hopper_attention_kernel<T, kBox, Options::kNone, 3>;
    if (plan.plain) return hopper_attention_kernel<T, Size::value, Options::kNone>;
    return problem.masking.adds() || problem.dropout.active
               ? hopper_attention_kernel<T, Size::value, Options::kAll>
               : hopper_attention_kernel<T, Size::value, Options::kCapAndBooleanMask>;
  });
}

}  // namespace softfuse::cuda::sm90
