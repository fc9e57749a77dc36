// The gradient of q on Hopper. A warpgroup keeps its rows of q and upstream, and walks along keys.
#include "cuda/sm90/attention/gradient.cuh"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kKeys = 2 * kBox;

template <class T, int kSize>
struct QueryWalk {
  using Keys = BoxTile<kKeys, kSize>;
  static constexpr bool kHasNotes = false;

  const AttentionGradientProblem& problem;
  int64_t index;
  GradientMemory<kSize> memory;
  Ring& ring;
  Ring& kept_ring;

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

  __device__ __forceinline__ void drain(int warp) const {
    const ScoreTile own = strip();
    const int64_t first_row = own.rows.first + warp * kWarpRows;
    const SeenKeys seen(problem, own.matrix, first_row);
    RowTerms<float> terms[2];
    float exponents[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms[half] = problem.terms<float>(SeenKeys::row_index(problem, own.matrix, first_row, half));
      exponents[half] = exponent_of(terms[half]);
    }
    const bool are_usual = all_in_warp(is_usual(terms[0]) && is_usual(terms[1]));
    const float scale = problem.narrow_scorer.scale;
    const int last = same_in_warp(static_cast<int>(own.keys.last));
    Sums<float, kSize> sums;

    kept_ring.take();
#pragma unroll 1
    for (int key = same_in_warp(static_cast<int>(own.keys.first)); key < last; key += kKeys) {
      Sums<float, kKeys> scores;
      Sums<float, kKeys> gradients;
      const int of_values = ring.take();
      const int of_keys = ring.take();
      const Keys keys = Keys::in(memory.stages, of_keys);
      start_dots<T>(scores, memory.kept(warp / kWarpsInGroup, 0), keys);
      start_dots<T>(gradients, memory.kept(warp / kWarpsInGroup, 1),
                    Keys::in(memory.stages, of_values));
      const bool is_quick = are_usual && seen.has_all(key, kKeys);

      await_product<1>(scores);
      if (is_quick) {
        scores.map([&](int half, int /*slot*/, float raw) {
          return two_to_the(fmaf(raw, scale * kLog2E, exponents[half]));
        });
      } else {
        scores.map([&](int half, int /*slot*/, float raw) {
          return probability_of(raw * scale, terms[half]);
        });
        seen.hide_others(scores, key, 0);
      }
      pin(scores);

      await_product<0>(gradients);
      ring.release(of_values);
      if (is_quick) {
        gradients.map([&](int half, int slot, float dot) {
          return scores.at(half, slot) * (dot + terms[half].offset);
        });
      } else {
        gradients.map([&](int half, int slot, float dot) {
          return gradient_of(scores.at(half, slot), dot, terms[half]);
        });
      }
      Weights<T, kKeys>(gradients).start_adding(sums, keys);
      await_product<0>(sums);
      ring.release(of_keys);
    }
    memory.template store<T>(problem.item(opaque(index)).target, sums, scale, warp);
  }
};

}  // namespace

void launch_query_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                           const MatmulPlan& plan) {
  launch_walk<QueryWalk>(queue, problem, plan, kKeys);
}

}  // namespace softfuse::cuda::sm90
