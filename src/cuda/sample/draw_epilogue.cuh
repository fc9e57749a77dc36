// The epilogue of Hopper's linear kernel for a draw. A tile is a chunk, and its logits stay in
// registers.
#pragma once

#include <climits>

#include "core/sample/linear.h"
#include "cuda/linear/mainloop_sm90.cuh"
#include "cuda/sample/kernels.h"
#include "cuda/topk/ranking.cuh"

namespace softfuse::cuda::sm90 {

// Inverts the running sum of the weights at `share`, which becomes the share within the chosen one.
template <int kCount>
__device__ __forceinline__ int choose(const float (&weights)[kCount], double& share) {
  double total = 0;
#pragma unroll
  for (const float weight : weights) total += weight;
  double left = share * total;
  double within = 0;
  float size = 1;
  int chosen = 0;
#pragma unroll
  for (int i = 0; i < kCount; left -= weights[i++]) {
    if (!(left >= 0 && weights[i] > 0)) continue;
    chosen = i;
    within = left;
    size = weights[i];
  }
  share = within / size;
  return chosen;
}

// A call would make the products wait for each other.
struct InlineValue : OneEntry {
  template <class Fragment>
  __device__ __forceinline__ static void scale_and_cap(const Scorer<float>& scorer,
                                                       const Fragment& fragment, float* values) {
#pragma unroll
    for (int i = 0; i < fragment.count(); ++i) {
      const float scaled = fmaxf(values[i] * scorer.scale, -FLT_MAX);
      values[i] = values[i] > -kInfinity<float> ? scorer.capped(scaled) : values[i];
    }
  }
};

template <class T, int kColumns>
class DrawEpilogue {
 public:
  using Problem = LinearSampleProblem;
  static constexpr bool kIsPlain = true;
  static_assert(kColumns == kRankedChunk);

  __device__ __forceinline__ DrawEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile), rows_{Row(problem, tile, 0), Row(problem, tile, 1)} {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& /*link*/) const {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    add_any_bias(problem_.logits, tile_, acc);
    const PlainScores<kColumns> scores(acc);
    const float tops[] = {scores.max_of_row(0), scores.max_of_row(1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half * kFragmentSize >= same_in_warp(tile_.warps_height())) break;
      const Row& row = rows_[half];
      float values[kSlots];
      acc.get_row(half, values);
      const int best = all_in_warp(!row.is_greedy) ? 0 : first_column_of(tops[half], values);
      row.weigher.below(tops[half]).weigh(Slots{}, values, values);
      float sum = 0;
      const int drawn = draw(values, row.share, sum);
      if (place_in_quad() > 0 || row_in_warp(half) >= tile_.warps_height()) continue;
      const int64_t index = row_or_any(tile_, half);
      problem_.summaries_of<float>(index)[tile_.chunk] = {Rank<float>::of(tops[half], 1), sum};
      problem_.picks[index * problem_.chunks() + tile_.chunk] = row.is_greedy ? best : drawn;
    }
  }

 private:
  static constexpr int kSlots = kColumns / kQuad;
  static constexpr int kGroup = 8;  // Slots, which across a quad are 32 neighbouring columns.

  struct Row {
    Weigher<float, InlineValue> weigher;
    double share;
    bool is_greedy;

    __device__ __forceinline__ Row(const Problem& problem, const Tile& tile, int half)
        : weigher(problem.weigher<float>(row_or_any(tile, half), InlineValue{})),
          share(random_share(problem.stream_of(row_or_any(tile, half)).draws(0).high)),
          is_greedy(problem.is_row_greedy(row_or_any(tile, half))) {}
  };

  struct Slots {
    __device__ static constexpr int count() { return kSlots; }
    __device__ __forceinline__ static void exp(const float* logs, float shift, float* weights) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) weights[i] = exp_below(logs[i], shift);
    }
  };

  __device__ __forceinline__ static int first_column_of(float value, const float* values) {
    int first = INT_MAX;
#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot)
      first = values[slot] == value ? column_of(slot) : first;
    return LaneScope(kQuad).reduce<0>(first, [](int a, int b) { return min(a, b); });
  }

  // In the order of the columns, as draw_entry() goes: 32 of them, then 8 of those, 2, and 1.
  __device__ __forceinline__ static int draw(const float* weights, double share, float& sum) {
    const LaneScope quad(kQuad);
    float groups[kSlots / kGroup];
#pragma unroll
    for (int i = 0; i < kSlots / kGroup; ++i)
      groups[i] = quad.sum(ClassFragment<kGroup>::sum(weights + i * kGroup));
    sum = ClassFragment<kSlots / kGroup>::sum(groups);
    const int group = choose(groups, share);

    float own[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) own[i] = pick<kSlots / kGroup, kGroup>(weights + i, group);
    float eights[kGroup / 2];
#pragma unroll
    for (int i = 0; i < kGroup / 2; ++i) eights[i] = quad.sum(own[2 * i] + own[2 * i + 1]);
    const int eight = choose(eights, share);

    const float pair[] = {pick<kGroup / 2, 2>(own, eight), pick<kGroup / 2, 2>(own + 1, eight)};
    float entries[2 * kQuad];
#pragma unroll
    for (int i = 0; i < 2 * kQuad; ++i) entries[i] = __shfl_sync(~0U, pair[i % 2], i / 2, kQuad);
    return group * kGroup * kQuad + eight * 2 * kQuad + choose(entries, share);
  }

  const Problem& problem_;
  const Tile& tile_;
  Row rows_[2];  // NOLINT(modernize-use-default-member-init): from an argument.
};

}  // namespace softfuse::cuda::sm90
