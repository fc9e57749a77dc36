// 16-bit attention on Hopper. One warp keeps a ring filled with tiles of k and v. Each of one or
// two warpgroups has kBox rows, and weighs a tile while the tensor cores take the one before to v.
#include "cuda/sm90/attention/weighing.cuh"
#include "cuda/sm90/matmul_stages.cuh"

namespace softfuse::cuda::sm90 {

// Two warpgroups start their products in turn, so that one weighs while the other multiplies.
class Turns {
 public:
  __device__ Turns(int warpgroup, bool are_taken) : own_(warpgroup), are_taken_(are_taken) {
    if (own_ == 1) pass();
  }

  __device__ void take() const {
    if (are_taken_) asm volatile("bar.sync %0, 256;" ::"r"(kFirstBarrier + own_) : "memory");
  }
  __device__ void pass() const {
    if (are_taken_) asm volatile("bar.arrive %0, 256;" ::"r"(kFirstBarrier + 1 - own_) : "memory");
  }
  __device__ void close() const {
    if (own_ == 0) take();
  }

 private:
  static constexpr int kFirstBarrier = 2;

  int own_;
  bool are_taken_;
};

namespace {

struct AttentionMaps {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
};

// The ring's stages are followed by a tile of q for each warpgroup, and the warps' spare memory.
template <class T, int kSize, bool kPlain>
struct Attention {
  static constexpr int kKeys = attention_keys(kSize);
  using Queries = BoxTile<kBox, kSize>;
  using Keys = BoxTile<kKeys, kSize>;

  const AttentionProblem& problem;
  const Block& block;
  Ring& ring;
  Ring& query_ring;

  [[nodiscard]] __device__ int warpgroups() const { return block.rows() / kBox; }
  [[nodiscard]] __device__ Keys keys_in(int stage) const { return Keys::in(block.memory, stage); }
  [[nodiscard]] __device__ Queries queries(int warpgroup) const {
    return Queries::in(keys_in(block.plan.stages).data, warpgroup);
  }

  // Each tile of k comes before the previous one of v, as the products take them.
  __device__ __forceinline__ void fill(const AttentionMaps& maps) const {
    block.for_each_item<kKeys>([&](const MatmulItem& item, int first, int last) {
      if (first == last) return;
      query_ring.await_drained();
      if (lane_index() == 0) {
        const BoxSource q(maps.q, problem.q, problem.batch, item.matrix);
        std::uint64_t* barrier = query_ring.expect(warpgroups() * Queries::kBytes);
#pragma unroll 1
        for (int i = 0; i < warpgroups(); ++i) {
          queries(i).copy(q, static_cast<int>(item.rows.first) + i * kBox, barrier);
        }
      }
      __syncwarp();
      query_ring.advance();
      const KeyStream<T, Keys> k(maps.k, problem.k, problem.batch, item.matrix);
      const KeyStream<T, Keys> v(maps.v, problem.v, problem.batch, item.matrix);
#pragma unroll 1
      for (int key = first; key < last + kKeys; key += kKeys) {
        if (key < last) k.feed(ring, block.memory, key);
        if (key > first) v.feed(ring, block.memory, key - kKeys, end_within(problem, key, last));
      }
    });
  }

  __device__ __forceinline__ void drain(int warp) const {
    const int first_row = warp * kWarpRows;
    const Turns turns(warp / kWarpsInGroup, warpgroups() == 2 && block.plan.takes_turns);
    block.for_each_item<kKeys>([&](const MatmulItem& item, int first, int last) {
      WeighedRows<kKeys, kPlain> rows(problem, item.matrix, item.rows.first + first_row);
      Sums<float, kSize> sums;
      if (first < last) add(queries(warp / kWarpsInGroup), turns, first, last, rows, sums);
      if (problem.parts > 1) let_next_kernel_start();
      rows.template finish<T>(item, first_row, sums,
                              queries(warpgroups()).data + warp * kSpareBytes);
    });
    turns.close();
  }

 private:
  __device__ __forceinline__ void add(Queries own, const Turns& turns, int first, int last,
                                      WeighedRows<kKeys, kPlain>& rows,
                                      Sums<float, kSize>& sums) const {
    Sums<float, kKeys> scores;
    float decays[2];
    query_ring.take();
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
    query_ring.release(are_last ? 0 : -1);
  }
};

template <class T, int kSize, bool kPlain>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void hopper_attention_kernel(
    int64_t first_block, const __grid_constant__ AttentionMaps maps,
    const __grid_constant__ AttentionProblem problem, const __grid_constant__ MatmulPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ RingBarriers barriers[2];
  RingBarriers* held = held_in_register(barriers);
  const Block block{problem, plan, first_block + blockIdx.x, memory_for_boxes()};
  const int draining_warps = block.rows() / kWarpRows;
  Ring ring(held[0], plan.stages, 0, draining_warps, 1);
  Ring query_ring(held[1], 1, 0, draining_warps, 1);
  const Attention<T, kSize, kPlain> attention{problem, block, ring, query_ring};

  if (const int warp = warp_index(); warp >= draining_warps) {
    cutlass::arch::warpgroup_reg_dealloc<kFillerRegisters>();
    if (warp == draining_warps) attention.fill(maps);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kDrainerRegisters>();
    attention.drain(warp);
  }
#endif
}

}  // namespace

void launch_attention(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan) {
  const AttentionMaps maps{.q = tensor_map_of(problem.q, problem.batch, kBox),
                           .k = tensor_map_of(problem.k, problem.batch, plan.tiling.keys),
                           .v = tensor_map_of(problem.v, problem.batch, plan.tiling.keys)};
  launch_sized<4 * kBox>(queue, maps, problem, plan, [&]<class T, class Size>(T, Size) {
    return plan.plain ? hopper_attention_kernel<T, Size::value, true>
                      : hopper_attention_kernel<T, Size::value, false>;
  });
}

}  // namespace softfuse::cuda::sm90
