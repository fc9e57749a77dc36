// A warp's 16-bit GEMMs of several *strips* of 16 rows, by mma.sync. The strips share each load of
// the right operand. With only one, shared memory could not keep up with the tensor cores.
#pragma once

#include "cuda/common/mma.cuh"

namespace softfuse::cuda {

// A strip of a left operand, in the order of the instructions' registers. That is also an
// accumulator's, so the result of one GEMM is rounded where it lies to be an operand of the next.
template <class T, int kTerms>
struct Weights {
  std::uint32_t words[kTerms / 4];

  Weights() = default;
  __device__ __forceinline__ explicit Weights(const Accumulator<float, kTerms>& acc) {
#pragma unroll
    for (int i = 0; i < kTerms / 4; ++i) words[i] = Left<T>::word_of(acc.values + 2 * i);
  }

  __device__ __forceinline__ explicit Weights(const Left<T>& left) {
    static_assert(kTerms == kDepth<T>);
#pragma unroll
    for (int i = 0; i < kTerms / 4; ++i) words[i] = left.words[i % 2][i / 2];
  }

  template <bool kTransposed = false, int kColumns>
  __device__ __forceinline__ static Weights load(SharedTile<T, kColumns> tile) {
    Weights own;
    const int lane = lane_index();
#pragma unroll
    for (int term = 0; term < kTerms; term += 16) {
      const T* row = kTransposed ? tile.at(term + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8)
                                 : tile.at(lane % 16, term + lane / 16 * 8);
      std::uint32_t* four = own.words + term / 4;
      load_matrices<kTransposed>(row, four[0], four[1], four[2], four[3]);
    }
    return own;
  }

  // What one instruction takes.
  [[nodiscard]] __device__ __forceinline__ Weights<T, 16> from(int term) const {
    Weights<T, 16> step;
    memcpy(step.words, words + term / 4, sizeof step);
    return step;
  }
};

// acc += left * right, or its transpose. `left_at(strip, term)` gives 16 of the kTerms.
template <int kTerms, bool kTransposed, class T, int kStrips, int kColumns, int kTileColumns,
          class LeftAt>
__device__ __forceinline__ void multiply_strips(Accumulator<float, kColumns> (&acc)[kStrips],
                                                const LeftAt& left_at,
                                                SharedTile<T, kTileColumns> tile) {
  const Right<T, kTileColumns, kTransposed> right{tile};
#pragma unroll
  for (int term = 0; term < kTerms; term += 16) {
    Weights<T, 16> lefts[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) lefts[strip] = left_at(strip, term);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      std::uint32_t words[4];
      right.load(term, column, words);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const std::uint32_t* left = lefts[i / 2].words;
        float* own = acc[i / 2].values + column / 2 + i % 2 * 4;
        HalfMma<T>::fma(own[0], own[1], own[2], own[3], left[0], left[1], left[2], left[3],
                        words[i % 2 * 2], words[i % 2 * 2 + 1], own[0], own[1], own[2], own[3]);
      }
    }
  }
}

// For a left operand that is already in registers.
template <bool kTransposed, class T, int kStrips, int kTerms, int kColumns, int kTileColumns>
__device__ __forceinline__ void multiply_strips(Accumulator<float, kColumns> (&acc)[kStrips],
                                                const Weights<T, kTerms> (&left)[kStrips],
                                                SharedTile<T, kTileColumns> tile) {
  multiply_strips<kTerms, kTransposed>(
      acc, [&](int strip, int term) { return left[strip].from(term); }, tile);
}

}  // namespace softfuse::cuda
