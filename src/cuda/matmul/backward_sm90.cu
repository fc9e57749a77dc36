// Both gradients of softmax(a) times v on Hopper, where nothing is hidden. A warpgroup keeps its
// keys of v, and loops over the rows. It reads each tile of a transposed, so that the probabilities
// are the next product's left operand, and the tile's gradient goes back out from the same place.
#include "cuda/common/results.cuh"
#include "cuda/matmul/grid_sm90.cuh"
#include "cuda/matmul/kernels.h"
#include "cuda/sm90/box_tile.cuh"

namespace softfuse::cuda::sm90 {
namespace {

struct JointMaps {
  CUtensorMap a;
  CUtensorMap v;
  CUtensorMap upstream;
  CUtensorMap a_gradient;
};

// A warp's 16 columns of a box, as rows.
template <class T>
class TransposedStrip {
 public:
  __device__ TransposedStrip(std::byte* box, int warp) {
    const int lane = lane_index();
    const int vector = 2 * warp + lane / 8 % 2;
    first_ = box + (lane / 16 * 8 + lane % 8) * kBoxRowBytes + (vector ^ lane % 8) * kVectorBytes;
  }

  __device__ __forceinline__ void read(Accumulator<float, kBox>& tile) const {
#pragma unroll
    for (int i = 0; i < kBox / 16; ++i) {
      Vector vector;
      auto& [a, b, c, d] = vector.words;
      load_matrices<true>(at(i), a, b, c, d);
      vector.unpack(tile.values + i * kVector<T>);
    }
  }

  __device__ __forceinline__ void write(const Accumulator<float, kBox>& tile) const {
#pragma unroll
    for (int i = 0; i < kBox / 16; ++i) {
      const auto [words] = Vector::pack(tile.values + i * kVector<T>);
      cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3], *at(i));
    }
  }

 private:
  using Vector = Packed<T, kVector<T>>;

  [[nodiscard]] __device__ cute::uint128_t* at(int sixteens) const {
    return reinterpret_cast<cute::uint128_t*>(first_ + sixteens * 16 * kBoxRowBytes);
  }

  std::byte* first_;
};

// A stage has a tile of a, one of upstream, and the rows' terms. After the stages come the tiles of
// v, and the warps' spare memory.
template <class T, int kWidth>
struct JointMainloop {
  using Scores = BoxTile<kBox, kJointKeys>;
  using Rows = BoxTile<kBox, kWidth>;
  static constexpr int kTermBytes = sizeof(RowTerms<float>);

  const ValueGradientProblem& problem;
  const MatmulPlan& plan;
  int64_t index;
  std::byte* memory;
  Pipeline& pipeline;
  Pipeline& kept_pipeline;

  [[nodiscard]] __device__ Scores scores_in(int stage) const {
    return {memory + stage * plan.stage_bytes};
  }
  [[nodiscard]] __device__ Rows upstream_in(int stage) const {
    return {scores_in(stage).data + Scores::kBytes};
  }
  [[nodiscard]] __device__ std::byte* terms_in(int stage) const {
    return upstream_in(stage).data + Rows::kBytes;
  }
  [[nodiscard]] __device__ Rows values_of(int warpgroup) const {
    return Rows::in(scores_in(plan.stages).data, warpgroup);
  }

  // A stage is sent off before it is filled again. Waiting for that would hold up the next load, so
  // four warps take turns. With fewer stages than that, one could mistake a lap for the next.
  __device__ __forceinline__ void produce(const JointMaps& maps, int warp) const {
    const FoldWorkTile work_tile = problem.work_tile(index);
    const auto first_key = static_cast<int>(work_tile.rows.first);
    if (warp == 0 && lane_index() == 0) {
      const BoxSource v(maps.v, problem.v, problem.batch, problem.fold.matrix(work_tile.kept, 0));
      std::uint64_t* barrier = kept_pipeline.expect(2 * Rows::kBytes);
      values_of(0).copy(v, first_key, barrier);
      values_of(1).copy(v, first_key + kBox, barrier);
    }
#pragma unroll 1
    for (int64_t visit = work_tile.visits.first; visit < work_tile.visits.last + plan.stages;
         ++visit, pipeline.advance()) {
      if ((visit & (kWarpsInGroup - 1)) != warp) continue;
      pipeline.await_empty();
      if (const int64_t done = visit - plan.stages; done >= work_tile.visits.first)
        send(maps, problem.tile(work_tile, done));
      if (visit < work_tile.visits.last) fetch(maps, problem.tile(work_tile, visit));
    }
    // It must stay while its copies land.
    commit_staged();
    await_staged();
  }

  __device__ __forceinline__ void consume(int warp) const {
    const int warpgroup = warp / kWarpsInGroup;
    Accumulator<float, kWidth> acc;
    kept_pipeline.take();
#pragma unroll 1
    for (int64_t left = problem.work_tile(index).visits.size(); left > 0; --left) {
      const int stage = pipeline.take();
      Accumulator<float, kBox> gradients;
      start_dots<T>(gradients, values_of(warpgroup), upstream_in(stage));
      const TransposedStrip<T> strip(scores_in(stage).data + warpgroup * kBoxBytes,
                                     warp % kWarpsInGroup);
      Accumulator<float, kBox> scores;
      strip.read(scores);
      await_product<0>(gradients);

      const auto* terms = reinterpret_cast<const RowTerms<float>*>(terms_in(stage));
#pragma unroll
      for (int slot = 0; slot < kBox / kQuad; ++slot) {
        const RowTerms<float> row = terms[column_of(slot)];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          row.differentiate_plainly(problem.narrow_scorer.scale, scores.at(half, slot),
                                    gradients.at(half, slot));
        }
      }
      Weights<T, kBox> probabilities(scores);
      start_adding(acc, probabilities, upstream_in(stage));
      strip.write(gradients);
      cutlass::arch::fence_view_async_shared();
      await_product<0>(acc);
      pipeline.release_own_reads(stage);
    }
    // Found anew, so that it takes no registers on the way.
    const MatrixView target = problem.work_tile(opaque(index)).target;
    store_accumulator<T, false>(target.cut(tile_span(warp, kWarpRows), {0, kWidth}), acc,
                                values_of(2).data + warp * kSpareBytes);
  }

 private:
  // Rows past the end arrive as zeros, terms too, and so add nothing.
  __device__ __forceinline__ void fetch(const JointMaps& maps, const ScoreTile& tile) const {
    const auto row = static_cast<int>(tile.rows.first);
    const int stage = pipeline.stage();
    if (lane_index() == 0) {
      std::uint64_t* barrier = pipeline.expect(Scores::kBytes + Rows::kBytes);
      scores_in(stage).copy(BoxSource(maps.a, problem.a, problem.batch, tile.matrix), row, barrier,
                            static_cast<int>(tile.keys.first));
      upstream_in(stage).copy(
          BoxSource(maps.upstream, problem.upstream, problem.batch, tile.matrix), row, barrier);
    }
#pragma unroll
    for (int own = lane_index(); own < kBox; own += kWarpSize) {
      const bool exists = row + own < problem.height();
      const int64_t index = tile.matrix * problem.height() + (exists ? row + own : 0);
      copy_vector_or_zeros(terms_in(stage) + own * kTermBytes, &problem.terms<float>(index),
                           exists);
    }
    pipeline.count_own_copies();
  }

  __device__ __forceinline__ void send(const JointMaps& maps, const ScoreTile& tile) const {
    if (lane_index() == 0) {
      const BoxSource target(maps.a_gradient, problem.a_gradient, problem.batch, tile.matrix);
      for (int box = 0; box < kJointKeys / kBox; ++box) {
        target.start_storing(scores_in(pipeline.stage()).data + box * kBoxBytes,
                             static_cast<int>(tile.rows.first),
                             static_cast<int>(tile.keys.first) + box * kBox);
      }
      cute::tma_store_arrive();
      cute::tma_store_wait<0>();
    }
    __syncwarp();
  }
};

template <class T, int kWidth>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void joint_gradient_kernel(
    int64_t first_block, const __grid_constant__ JointMaps maps,
    const __grid_constant__ ValueGradientProblem problem, const __grid_constant__ MatmulPlan plan) {
  __shared__ PipelineBarriers barriers[2];
  PipelineBarriers* held = held_in_register(barriers);
  Pipeline pipeline(held[0], plan.stages, kWarpSize, kJointWarps * kWarpSize, 1);
  Pipeline kept_pipeline(held[1], 1, 0, 1, 1);
  const JointMainloop<T, kWidth> mainloop{
      problem, plan, first_block + blockIdx.x, memory_for_boxes(), pipeline, kept_pipeline};
  if (const int warp = warp_index(); warp >= kJointWarps) {
    mainloop.produce(maps, warp - kJointWarps);
  } else {
    mainloop.consume(warp);
  }
}

}  // namespace

void launch_matmul(const Queue& queue, const ValueGradientProblem& problem,
                   const MatmulPlan& plan) {
  const auto map_of = [&](const BatchedView& batched) {
    return tensor_map_of(batched, problem.batch, kBox);
  };
  const JointMaps maps{map_of(problem.a), map_of(problem.v), map_of(problem.upstream),
                       map_of(problem.a_gradient)};
  const auto of_type = [&]<class T>(T /*element*/) {
    return plan.tiling.columns == kBox ? joint_gradient_kernel<T, kBox>
                                       : joint_gradient_kernel<T, 2 * kBox>;
  };
  launch(plan.operands == DType::kFloat16 ? of_type(Float16{}) : of_type(BFloat16{}), queue,
         swizzled_grid(plan, problem.work_tiles()), maps, problem, plan);
}

}  // namespace softfuse::cuda::sm90
