// One step of Hopper's linear kernel on float32. TMA brings kFloatBox features of both operands as
// they are. Four *splitter* warps turn the weight into pieces where it lies, and each consumer
// splits its own rows of x in registers.
//
// A transposed operand comes in square boxes, whose rows are features.
#pragma once

#include "cuda/common/tiles.cuh"
#include "cuda/linear/plan.h"
#include "cuda/sm90/ping_pong.cuh"
#include "cuda/sm90/split.cuh"

namespace softfuse::cuda::sm90 {

// Of an element among such boxes. The offsets of two rows or features that share no bit combine by
// xor.
__device__ inline unsigned transposed_offset(unsigned row, unsigned feature) {
  const unsigned plain =
      (row / kFloatBox * kFloatBox + feature) * kBoxRowBytes + row % kFloatBox * sizeof(float);
  return plain ^ feature % 8 * kVectorBytes;
}

__device__ inline float float_at(const std::byte* memory, unsigned offset) {
  return *reinterpret_cast<const float*>(memory + offset);
}

// One vector, of the words that four calls of split_pair() have made side by side.
__device__ __forceinline__ void store_piece(std::byte* target, const std::uint32_t* words,
                                            FloatPiece piece) {
  const std::uint32_t* own = words + piece * kQuad;
  *reinterpret_cast<uint4*>(target) = {own[0], own[1], own[2], own[3]};
}

// A class's row of the box keeps its high and middle pieces, and the low ones follow the box.
//
// ldmatrix gives the thread at a place in its quad the float at that place of each vector. A sum
// does not care for the order of its terms, so the weight's features take the same order.
template <int kColumns>
class WeightPieces {
 public:
  __device__ explicit WeightPieces(std::byte* memory) : memory_(memory) {}

  // A warp splits the kFloatBox classes from `first`.
  template <bool kExact>
  __device__ __forceinline__ void split(int first, bool is_transposed) const {
    const int row = first + lane_index();
    float values[kFloatBox];
    if (is_transposed) {
#pragma unroll
      for (int i = 0; i < kFloatBox; ++i)
        values[i] = float_at(memory_ + first * kBoxRowBytes, transposed_offset(lane_index(), i));
      __syncwarp();
    } else {
#pragma unroll
      for (int i = 0; i < kLineVectors; ++i)
        load_aligned<kQuad>(reinterpret_cast<const float*>(swizzled(memory_, row, i)),
                            values + kQuad * i);
    }
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const float* own = values + 2 * kQuad * vector;
      std::uint32_t words[kPieces * kQuad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) split_pair<kExact>(own[i], own[kQuad + i], words + i, kQuad);
      store_piece(swizzled(memory_, row, vector), words, kHigh);
      store_piece(swizzled(memory_, row, kVectors + vector), words, kMiddle);
      if constexpr (kExact)
        store_piece(low() + (vector * kColumns + row) * kVectorBytes, words, kLow);
    }
  }

  [[nodiscard]] __device__ __forceinline__ std::uint64_t at(FloatPiece piece, int step) const {
    if (piece == kLow) return core_matrices_at(low(), kColumns, 8) + 2 * step * kColumns;
    return Boxes<gmma::Major::K>::at(memory_) + piece * kVectors + 2 * step;
  }

 private:
  static constexpr int kVectors = kLineVectors / 2;  // Of a piece, in a row.

  [[nodiscard]] __device__ std::byte* low() const { return memory_ + kColumns * kBoxRowBytes; }

  std::byte* memory_;
};

// A warp's rows of x.
class FloatRows {
 public:
  __device__ FloatRows(int first, bool are_transposed)
      : upright_(first),
        transposed_(
            opaque(static_cast<int>(transposed_offset(first + row_in_warp(0), place_in_quad())))),
        are_transposed_(are_transposed) {}

  [[nodiscard]] __device__ __forceinline__ Left<float> read(const std::byte* x) const {
    if (!are_transposed_) return upright_.read(x);
    Left<float> left;
#pragma unroll
    for (int i = 0; i < 2 * kRowSlots<float>; ++i)
      left.words[i % 2][i / 2] =
          float_at(x, transposed_ ^ transposed_offset(i % 2 * 8, i / 2 * kQuad));
    return left;
  }

 private:
  SwizzledRows<float> upright_;
  unsigned transposed_;
  bool are_transposed_;
};

// What SharedProduct is to 16-bit operands, but that each step is awaited and added. The warpgroups
// take turns, or they would fall into step and leave the tensor cores idle together.
template <int kColumns>
class FloatProduct {
 public:
  template <bool kExact>
  __device__ __forceinline__ void add(LeftPieces<kExact, kFloatBox>& x,
                                      const WeightPieces<kColumns>& weight, const PingPong& turns) {
    Accumulator<float, kColumns> part;
    turns.take();
    x.template start_product<gmma::Major::K>(
        part, [&](FloatPiece piece, int step) { return weight.at(piece, step); });
    turns.pass();
    await_and_add(acc_, part);
  }

  __device__ static void await() {}
  __device__ Accumulator<float, kColumns>& acc() { return acc_; }

 private:
  Accumulator<float, kColumns> acc_;
};

}  // namespace softfuse::cuda::sm90
