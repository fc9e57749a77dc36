// What the options do to a tile of scores in 16-bit attention, forward and backward. The two
// passes must agree on every bit, since the last place of a large score decides its weight.
#pragma once

#include <numbers>

#include "cuda/attention/kernels.h"
#include "cuda/common/fast_tanh.cuh"
#include "cuda/common/strips.cuh"
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
// Up to here, a weight may take a single multiply-add before its exp: the rounding of that one's
// operands moves it by under 2^-14.
inline constexpr float kModerateScore = 256;

__device__ inline float two_to_the(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// The options that a kernel has code and registers for, beside those that hide a range.
enum class CompiledOptions : std::uint8_t { kNone, kCapAndBooleanMask, kAllButDropout, kAll };

// A bit for each slot of a thread's two rows. Bits become predicates several at a time.
struct SlotBits {
  unsigned words[2];

  [[nodiscard]] __device__ __forceinline__ bool has(int half, int slot) const {
    return (words[half] & 1U << slot) != 0;
  }

  // For kCount columns from `first`.
  template <int kColumns, int kCount = kColumns>
  __device__ __forceinline__ void replace_others(Accumulator<float, kColumns>& values, float with,
                                                 int first = 0) const {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int half = i / (kCount / kQuad);
      const int slot = first / kQuad + i % (kCount / kQuad);
      values.at(half, slot) = has(half, slot) ? values.at(half, slot) : with;
    }
  }

  template <class T, int kCount>
  __device__ __forceinline__ void zero_others(Weights<T, kCount>& weights, int first) const {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int half = i / (kCount / kQuad);
      const int slot = i % (kCount / kQuad);
      std::uint32_t& pair = weights.words[slot / 2 * 2 + half];
      if (!has(half, first / kQuad + slot)) pair &= slot % 2 == 0 ? 0xffff0000U : 0xffffU;
    }
  }
};

// The score functor. It leaves values that are the scores but for a positive factor, which the
// exponential takes for free. How a bias and a mask reach a thread depends on the pass.
template <CompiledOptions kOptions>
class TileScorer {
 public:
  __device__ explicit TileScorer(const ScoreSource& problem) : scorer_(problem.narrow_scorer) {}

  [[nodiscard]] __device__ bool caps() const {
    return kOptions != CompiledOptions::kNone && scorer_.caps();
  }

  // Returns the factor. If the `tile` has a bias, its `add_bias()` hands each stretch of it to the
  // function that it is given.
  template <int kColumns, class Tile>
  __device__ __forceinline__ float operator()(Accumulator<float, kColumns>& values,
                                              const Tile& tile) const {
    float factor = scorer_.scale;
    if (caps()) {
      values.map([&](int /*half*/, int /*slot*/, float raw) { return fast_tanh(scorer_, raw); });
      factor = scorer_.softcap;
    }
    if (kOptions > CompiledOptions::kCapAndBooleanMask && tile.adds()) {
      tile.add_bias(values, Biaser{scorer_, factor});
      factor = 1;
    }
    tile.hide(values);
    return factor;
  }

 private:
  struct Biaser {
    const Scorer<float>& scorer;
    float factor;

    __device__ __forceinline__ float operator()(float value, float bias) const {
      return scorer.masked(value * factor, bias);
    }
    template <int kCount>
    __device__ __forceinline__ void operator()(float* values, const float (&bias)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= factor;
      scorer.mask_all(values, bias, kCount);
    }

    // Whether all of the warp's values may take the next function.
    template <int kColumns>
    [[nodiscard]] __device__ __forceinline__ bool are_harmless(
        const Accumulator<float, kColumns>& values) const {
      constexpr int kChains = 4;
      float sizes[kChains] = {};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) sizes[i % kChains] += fabsf(values.values[i]);
      return all_in_warp(pairwise_sum<kChains>(sizes) * factor < Scorer<float>::kHarmless);
    }
    [[nodiscard]] __device__ __forceinline__ float to_harmless(float value, float bias) const {
      return value * factor + bias;
    }

    // For a row whose state is moderate, so that a NaN here is a hidden one.
    [[nodiscard]] __device__ __forceinline__ float in_usual_row(float value, float bias) const {
      return fmaxf(value * factor + bias, -kInfinity<float>);
    }
  };

  const Scorer<float>& scorer_;
};

}  // namespace softfuse::cuda
