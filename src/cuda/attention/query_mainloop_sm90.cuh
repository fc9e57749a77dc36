// What the two forms of q's gradient on Hopper share. A warpgroup keeps its rows of q and upstream,
// and loops over keys.
#pragma once

#include "cuda/attention/gradient_sm90.cuh"
#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda::sm90 {

template <class T, int kSize, bool kPlain>
struct QueryMainloop : GradientMainloop<kSize> {
  using Base = GradientMainloop<kSize>;
  using Base::index, Base::kept_pipeline, Base::memory, Base::problem, Base::pipeline;
  static constexpr int kKeys = gradient_keys(kPlain);
  static constexpr int kStages = streamed_tiles(kSize) * kBox / kKeys;
  static constexpr int kProducerRegisters = kUsualProducerRegisters;
  static constexpr bool kHasNotes = false;
  using Keys = BoxTile<kKeys, kSize>;

  // The work tile's share of the keys that its rows see. It starts at the edge of a tile.
  [[nodiscard]] __device__ __forceinline__ ScoreTile strip() const {
    const FoldWorkTile work_tile = problem.work_tile(index);
    const int64_t matrix = problem.fold.matrix(work_tile.kept, 0);
    const Span seen = keys_in_warp(problem, matrix, work_tile.rows);
    return {matrix, work_tile.rows,
            overlap({work_tile.visits.first * kKeys, work_tile.visits.last * kKeys},
                    {seen.first & -kKeys, seen.size() > 0 ? seen.last : 0})};
  }

  // v comes first, since its stage is the first to be free again.
  __device__ __forceinline__ void produce(const GradientMaps& maps, int warp) const {
    if (warp > 0) return;
    const ScoreTile own = strip();
    if (lane_index() == 0) {
      memory.copy_kept(kept_pipeline, BoxSource(maps.q, problem.q, problem.batch, own.matrix),
                       BoxSource(maps.upstream, problem.upstream, problem.batch, own.matrix),
                       static_cast<int>(own.rows.first));
    }
    __syncwarp();
    const KeyStream<T, Keys> k(maps.k, problem.k, problem.batch, own.matrix);
    const KeyStream<T, Keys> v(maps.v, problem.v, problem.batch, own.matrix);
    const auto last = static_cast<int>(own.keys.last);
#pragma unroll 1
    for (auto key = static_cast<int>(own.keys.first); key < last; key += kKeys) {
      v.feed(pipeline, memory.stages, key);
      k.feed(pipeline, memory.stages, key, end_within(problem, key + kKeys, last));
    }
  }

  __device__ __forceinline__ void store(Accumulator<float, kSize>& acc, int warp) const {
    const int64_t own = opaque(index);
    memory.template store<T>(problem.work_tile(own).target, acc, problem.narrow_scorer.scale, warp);
    check_query_gradients(problem, own, warp * kWarpRows, acc);
  }
};

// The terms of a thread's two rows.
struct OwnTerms {
  RowTerms<float> terms[2];
  float exponents[2];
  bool are_usual;

  __device__ __forceinline__ OwnTerms(const AttentionGradientProblem& problem, int64_t matrix,
                                      int64_t warps_first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms[half] = problem.terms<float>(SeenKeys::row_index(problem, matrix, warps_first, half));
      exponents[half] = exponent_of(terms[half]);
    }
    are_usual = all_in_warp(is_usual(terms[0]) && is_usual(terms[1]));
  }
};

}  // namespace softfuse::cuda::sm90
