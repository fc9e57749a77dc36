// What the two forms of q's gradient on Hopper share. A warpgroup keeps its rows of q and upstream,
// and walks along keys.
#pragma once

#include "cuda/attention/gradient_sm90.cuh"
#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda::sm90 {

template <class T, int kSize, bool kPlain>
struct QueryWalk : GradientWalk<kSize> {
  using Base = GradientWalk<kSize>;
  using Base::index, Base::kept_ring, Base::memory, Base::problem, Base::ring;
  static constexpr int kKeys = gradient_keys(kPlain);
  static constexpr int kStages = streamed_tiles(kSize) * kBox / kKeys;
  static constexpr int kOfFiller = kFillerRegisters;
  static constexpr bool kHasNotes = false;
  using Keys = BoxTile<kKeys, kSize>;

  // The item's share of the keys that its rows see. It starts at the edge of a tile.
  [[nodiscard]] __device__ __forceinline__ ScoreTile strip() const {
    const FoldItem item = problem.item(index);
    const int64_t matrix = problem.fold.matrix(item.kept, 0);
    const Span seen = keys_in_warp(problem, matrix, item.rows);
    return {matrix, item.rows,
            overlap({item.visits.first * kKeys, item.visits.last * kKeys},
                    {seen.first & -kKeys, seen.size() > 0 ? seen.last : 0})};
  }

  // v comes first, since its stage is the first to be free again.
  __device__ __forceinline__ void fill(const GradientMaps& maps, int warp) const {
    if (warp > 0) return;
    const ScoreTile own = strip();
    if (lane_index() == 0) {
      memory.copy_kept(kept_ring, BoxSource(maps.q, problem.q, problem.batch, own.matrix),
                       BoxSource(maps.upstream, problem.upstream, problem.batch, own.matrix),
                       static_cast<int>(own.rows.first));
    }
    __syncwarp();
    const KeyStream<T, Keys> k(maps.k, problem.k, problem.batch, own.matrix);
    const KeyStream<T, Keys> v(maps.v, problem.v, problem.batch, own.matrix);
    const auto last = static_cast<int>(own.keys.last);
#pragma unroll 1
    for (auto key = static_cast<int>(own.keys.first); key < last; key += kKeys) {
      v.feed(ring, memory.stages, key);
      k.feed(ring, memory.stages, key, end_within(problem, key + kKeys, last));
    }
  }

  __device__ __forceinline__ void store(Sums<float, kSize>& sums, int warp) const {
    const int64_t own = opaque(index);
    memory.template store<T>(problem.item(own).target, sums, problem.narrow_scorer.scale, warp);
    check_query_gradients(problem, own, warp * kWarpRows, sums);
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
