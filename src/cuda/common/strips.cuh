// A warp's 16-bit GEMMs of several *strips* of 16 rows, by mma.sync. The strips share each load of
// the right operand. With only one, shared memory could not keep up with the tensor cores.
#pragma once

#include "cuda/common/mma.cuh"

namespace softfuse::cuda {

// Loads a tile's first 16 x 16, as four matrices that go down first, or else across.
template <bool kTransposes, bool kDown, class Tile>
class BlockLoader {
 public:
  __device__ __forceinline__ BlockLoader() {
    const int lane = lane_index();
    const int row = kDown ? lane % 16 : lane / 16 * 8 + lane % 8;
    const int column = (kDown ? lane / 16 : lane / 8 % 2) * 8;
    // Opaque, or each block's address would take a register for the whole of a mainloop.
    offset_ = opaque(Tile::offset_of(row, column));
  }

  __device__ __forceinline__ void operator()(Tile tile, std::uint32_t* words) const {
    load_matrices<kTransposes>(tile.at_offset(offset_), words[0], words[1], words[2], words[3]);
  }

 private:
  int offset_;
};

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

  [[nodiscard]] __device__ __forceinline__ Left<T> by_rows() const {
    Left<T> left;
#pragma unroll
    for (int i = 0; i < kTerms / 4; ++i) left.words[i % 2][i / 2] = words[i];
    return left;
  }

  template <class Tile>
  __device__ __forceinline__ static Weights load(Tile tile) {
    const BlockLoader<false, true, Tile> load_block;
    Weights own;
#pragma unroll
    for (int term = 0; term < kTerms; term += 16)
      load_block(tile.from(0, term), own.words + term / 4);
    return own;
  }

  // What one instruction takes.
  [[nodiscard]] __device__ __forceinline__ Weights<T, 16> from(int term) const {
    Weights<T, 16> step;
    memcpy(step.words, words + term / 4, sizeof step);
    return step;
  }
};

// The strips of a left operand that stays in shared memory, where it may be transposed.
template <bool kTransposed = false, template <class, int> class Tile, class T, int kColumns>
__device__ __forceinline__ auto strips_in(Tile<T, kColumns> tile) {
  const BlockLoader<kTransposed, !kTransposed, Tile<T, kColumns>> load_block;
  return [=](int strip, int term) {
    const int first = strip * kWarpRows;
    Weights<T, 16> step;
    load_block(kTransposed ? tile.from(term, first) : tile.from(first, term), step.words);
    return step;
  };
}

// acc += left * right, or its transpose. `left_at(strip, term)` gives 16 of the kTerms.
template <int kTerms, bool kTransposed, class T, int kStrips, int kColumns, class LeftAt,
          template <class, int> class Tile, int kTileColumns>
__device__ __forceinline__ void multiply_strips(Accumulator<float, kColumns> (&acc)[kStrips],
                                                const LeftAt& left_at,
                                                Tile<T, kTileColumns> right) {
  const BlockLoader<!kTransposed, !kTransposed, Tile<T, kTileColumns>> load_block;
#pragma unroll
  for (int term = 0; term < kTerms; term += 16) {
    Weights<T, 16> lefts[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) lefts[strip] = left_at(strip, term);
#pragma unroll
    for (int first = 0; first < kColumns; first += 16) {
      std::uint32_t words[4];
      load_block(kTransposed ? right.from(first, term) : right.from(term, first), words);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const std::uint32_t* left = lefts[i / 2].words;
        float* own = acc[i / 2].values + first / 2 + i % 2 * 4;
        HalfMma<T>::fma(own[0], own[1], own[2], own[3], left[0], left[1], left[2], left[3],
                        words[i % 2 * 2], words[i % 2 * 2 + 1], own[0], own[1], own[2], own[3]);
      }
    }
  }
}

// For a left operand that is already in registers.
template <bool kTransposed, class T, int kStrips, int kTerms, int kColumns, class Tile>
__device__ __forceinline__ void multiply_strips(Accumulator<float, kColumns> (&acc)[kStrips],
                                                const Weights<T, kTerms> (&left)[kStrips],
                                                Tile right) {
  multiply_strips<kTerms, kTransposed>(
      acc, [&](int strip, int term) { return left[strip].from(term); }, right);
}

}  // namespace softfuse::cuda
