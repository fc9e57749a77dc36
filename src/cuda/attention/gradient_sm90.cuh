// What Hopper's two backward kernels share. In each, two warpgroups keep a pair of tiles apiece,
// and those of the other two operands stream past. Gradients take the scale at the end.
#pragma once

#include "cuda/attention/options_sm90.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kUsualProducerRegisters = 40;
inline constexpr int kRegistersOfThree = 504;  // Threads, one of each warpgroup.

inline constexpr int kGradientWarps = 2 * kWarpsInGroup;

struct GradientMaps {
  CUtensorMap q;
  CUtensorMap upstream;
  CUtensorMap k;
  CUtensorMap v;

  static GradientMaps of(const AttentionGradientProblem& problem, int box_keys) {
    return {.q = tensor_map_of(problem.q, problem.batch, kBox),
            .upstream = tensor_map_of(problem.upstream, problem.batch, kBox),
            .k = tensor_map_of(problem.k, problem.batch, box_keys),
            .v = tensor_map_of(problem.v, problem.batch, box_keys)};
  }
};

// The pipeline's stages are followed by the tiles that stay, and the warps' spare memory.
template <int kSize>
struct GradientMemory {
  using Tile = BoxTile<kBox, kSize>;

  std::byte* stages;

  [[nodiscard]] __device__ Tile kept(int warpgroup, int operand) const {
    return Tile::in(stages, streamed_tiles(kSize) + 2 * warpgroup + operand);
  }
  [[nodiscard]] __device__ std::byte* spare(int warp) const {
    return kept(2, 0).data + warp * kSpareBytes;
  }

  // For one thread.
  __device__ __forceinline__ void copy_kept(const Pipeline& pipeline, const BoxSource& first,
                                            const BoxSource& second, int row) const {
    std::uint64_t* barrier = pipeline.expect(4 * Tile::kBytes);
#pragma unroll
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      kept(warpgroup, 0).copy(first, row + warpgroup * kBox, barrier);
      kept(warpgroup, 1).copy(second, row + warpgroup * kBox, barrier);
    }
  }

  // A warp writes its rows of a work tile's target.
  template <class T>
  __device__ __forceinline__ void store(const MatrixView& target, Accumulator<float, kSize>& acc,
                                        float factor, int warp) const {
    acc.scale_row(0, factor);
    acc.scale_row(1, factor);
    store_accumulator<T, false>(target.cut(tile_span(warp, kWarpRows), {0, kSize}), acc,
                                spare(warp));
  }
};

// What a block works with, whether it loops over rows or keys.
template <int kSize>
struct GradientMainloop {
  const AttentionGradientProblem& problem;
  int64_t index;
  GradientMemory<kSize> memory;
  Pipeline& pipeline;
  Pipeline& kept_pipeline;
};

// Where usual rows see a whole tile, a probability is two_to_the(raw * scale * kLog2E + exponent).
__device__ inline bool is_usual(const RowTerms<float>& row) {
  return !row.is_silent() && fabsf(row.max) < kModerateScore;
}
__device__ inline float exponent_of(const RowTerms<float>& row) {
  return fmaf(row.max, -kLog2E, log2f(row.inverse_sum));
}

// The steps of MatmulGradientSource::differentiate, for other tiles.
__device__ inline float probability_of(float score, const RowTerms<float>& row) {
  return exp_below(score, row.max) * row.inverse_sum;
}
__device__ inline float gradient_of(float probability, float dot, const RowTerms<float>& row) {
  return weighted(probability, probability == 1 ? row.of_state : dot + row.offset);
}

// Turns raw values into scores. A call has a softcap or an `added` mask, and never both. Returns
// what take_slopes() needs.
template <int kColumns>
__device__ __forceinline__ Accumulator<float, kColumns> score_tile(
    const ScoreSource& problem, Accumulator<float, kColumns>& values,
    Accumulator<float, kColumns> added) {
  const Scorer<float>& scorer = problem.narrow_scorer;
  if (scorer.caps()) {
    values.map([&](int half, int slot, float raw) {
      const float tanh = tanh_of(raw, scorer);
      added.at(half, slot) = fmaf(-tanh, tanh, 1);
      return tanh * scorer.softcap;
    });
  } else {
    values.map([&](int /*half*/, int /*slot*/, float raw) { return raw * scorer.scale; });
    if (problem.masking.adds()) scorer.mask_all(values.values, added.values, kColumns / 2);
  }
  return added;
}

// Turns scores into probabilities. Each function of (half, slot) describes that score's row.
template <int kColumns, class ExponentAt, class TermsAt>
__device__ __forceinline__ void exponentiate_tile(Accumulator<float, kColumns>& scores,
                                                  bool are_usual, const ExponentAt& exponent_at,
                                                  const TermsAt& terms_at) {
  if (are_usual) {
    scores.map([&](int half, int slot, float score) {
      return two_to_the(fmaf(score, kLog2E, exponent_at(half, slot)));
    });
  } else {
    scores.map([&](int half, int slot, float score) {
      return score == -kInfinity<float> ? 0 : probability_of(score, terms_at(half, slot));
    });
  }
}

template <int kColumns>
__device__ __forceinline__ void take_slopes(const ScoreSource& problem,
                                            Accumulator<float, kColumns>& probabilities,
                                            const Accumulator<float, kColumns>& slopes) {
  if (!problem.narrow_scorer.caps()) return;
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    probabilities.values[i] = weighted(probabilities.values[i], slopes.values[i]);
  }
}

// Gives the first two warpgroups the third one's registers.
template <class Mainloop>
__device__ __forceinline__ void take_roles(int64_t index, const GradientMaps& maps,
                                           const AttentionGradientProblem& problem) {
  __shared__ PipelineBarriers barriers[2];
  PipelineBarriers* held = held_in_register(barriers);
  constexpr int kLanes = Mainloop::kHasNotes ? kWarpSize : 1;  // Of each warp, that signal.
  Pipeline pipeline(held[0], Mainloop::kStages, Mainloop::kHasNotes ? kLanes : 0,
                    kGradientWarps * kLanes, 1);
  Pipeline kept_pipeline(held[1], 1, 0, kGradientWarps, 1);
  const Mainloop mainloop{{{problem, index, {memory_for_boxes()}, pipeline, kept_pipeline}}};
  if (const int warp = warp_index(); warp >= kGradientWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Mainloop::kProducerRegisters>();
    mainloop.produce(maps, warp - kGradientWarps);
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kRegistersOfThree - Mainloop::kProducerRegisters) / 2>();
    mainloop.consume(warp);
  }
}

template <class Mainloop>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void hopper_gradient_kernel(
    int64_t first_block, const __grid_constant__ GradientMaps maps,
    const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ MatmulPlan /*plan*/) {
  take_roles<Mainloop>(first_block + blockIdx.x, maps, problem);
}

template <template <class, int> class Mainloop, int kLargestSize>
void launch_mainloop(const Queue& queue, const AttentionGradientProblem& problem,
                     const MatmulPlan& plan, int box_keys) {
  launch_sized<kLargestSize>(queue, GradientMaps::of(problem, box_keys), problem, plan,
                             []<class T, class Size>(T, Size) {
                               return hopper_gradient_kernel<Mainloop<T, Size::value>>;
                             });
}

}  // namespace softfuse::cuda::sm90
