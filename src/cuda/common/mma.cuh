// A warp's GEMM of 16 rows in registers and a tile in shared memory, by mma.sync.
//
// A thread has two rows, 8 apart, which it shares with the other threads of its *quad*. In both the
// left operand and the accumulator, its slots 2j and 2j + 1 of a row are neighbours in the jth 8
// columns.
#pragma once

#include <cfloat>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "core/product.h"
#include "cuda/common/threads.cuh"
#include "cuda/common/tile_shape.h"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {

inline constexpr int kQuad = 4;

template <class T>
using Arithmetic = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T>
inline constexpr int kDepth = TileShape{sizeof(T), false}.depth();
template <class T>
inline constexpr int kPanel = TileShape{sizeof(T), false}.panel();
template <class T>
inline constexpr int kRowSlots = kDepth<T> / kQuad;

// The same value, which the compiler can no longer tell: it neither finds this one anew, nor keeps
// what followed from the old one.
__device__ inline int64_t opaque(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}
__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Proves it to the compiler, which can then use the warp's own registers.
__device__ inline int same_in_warp(int value) { return __shfl_sync(~0U, value, 0); }

__device__ inline bool all_in_warp(bool holds) {
  return __all_sync(~0U, static_cast<int>(holds)) != 0;
}

__device__ inline int place_in_quad() { return lane_index() % kQuad; }
__device__ inline int row_in_warp(int half) { return lane_index() / kQuad + 8 * half; }
__device__ inline int column_of(int slot) { return slot / 2 * 8 + 2 * place_in_quad() + slot % 2; }

// A matrix in shared memory.
template <class T, int kColumns>
struct SharedTile {
  static constexpr int kPitch = kColumns + kVector<T>;

  T* data;

  __device__ static SharedTile in(std::byte* memory) { return {reinterpret_cast<T*>(memory)}; }
  [[nodiscard]] __device__ T* at(int row, int column) const {
    return data + offset_of(row, column);
  }
  template <bool kTransposed>
  [[nodiscard]] __device__ T element(int i, int j) const {
    return *(kTransposed ? at(j, i) : at(i, j));
  }
  [[nodiscard]] __device__ SharedTile from(int row, int column) const { return {at(row, column)}; }
  [[nodiscard]] __device__ std::byte* end(int rows) const {
    return reinterpret_cast<std::byte*>(at(rows, 0));
  }

  // at() in two steps, of which a mainloop takes the first once.
  __device__ static int offset_of(int row, int column) { return row * kPitch + column; }
  [[nodiscard]] __device__ const T* at_offset(int offset) const { return data + offset; }
};

// In the order of the instructions' registers.
template <class Real, int kColumns>
struct Accumulator {
  Real values[kColumns / 2] = {};

  __device__ Real& at(int half, int slot) { return values[slot / 2 * 4 + 2 * half + slot % 2]; }

  __device__ __forceinline__ void get_row(int half, Real* row) {
#pragma unroll
    for (int i = 0; i < kColumns / kQuad; ++i) row[i] = at(half, i);
  }

  __device__ __forceinline__ void set_row(int half, const Real* row) {
#pragma unroll
    for (int i = 0; i < kColumns / kQuad; ++i) at(half, i) = row[i];
  }

  // Each becomes `function(half, slot, value)`.
  template <class Function>
  __device__ __forceinline__ void map(const Function& function) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      values[i] = function(i / 2 % 2, i / 4 * 2 + i % 2, values[i]);
  }

  __device__ __forceinline__ void scale_row(int half, Real factor) {
#pragma unroll
    for (int i = 0; i < kColumns / kQuad; ++i) at(half, i) *= factor;
  }
};

// Four 8 x 8 matrices of 16-bit elements. Each lane names one of their rows.
template <bool kTransposes>
__device__ __forceinline__ void load_matrices(const void* row, std::uint32_t& a, std::uint32_t& b,
                                              std::uint32_t& c, std::uint32_t& d) {
  using Load = std::conditional_t<kTransposes, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Load::copy(*static_cast<const cute::uint128_t*>(row), a, b, c, d);
}

// The left operand: 16 x kDepth.
template <class T>
struct Left {
  static constexpr int kWords = 8;
  static constexpr int kPerWord = kRowSlots<T> / kWords;
  using Word = std::conditional_t<kPerWord == 2, std::uint32_t, T>;

  Word words[2][kWords];

  __device__ __forceinline__ static Word word_of(const Arithmetic<T>* values) {
    if constexpr (kPerWord == 2) {
      return Packed<T, 2>::pack(values).words[0];
    } else {
      return values[0];
    }
  }

  __device__ __forceinline__ static void values_of(Word word, Arithmetic<T>* values) {
    if constexpr (kPerWord == 2) {
      Packed<T, 2>{word}.unpack(values);
    } else {
      values[0] = word;
    }
  }

  __device__ __forceinline__ void set_row(int half, const Arithmetic<T>* values) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[half][i] = word_of(values + kPerWord * i);
  }

  __device__ __forceinline__ void get_row(int half, Arithmetic<T>* values) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) values_of(words[half][i], values + kPerWord * i);
  }

  template <bool kTransposed, int kColumns>
  __device__ __forceinline__ static Left load(SharedTile<T, kColumns> tile) {
    Left left;
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kWords; i += 2) {
      if constexpr (sizeof(T) == 2) {
        const T* row = kTransposed ? tile.at(8 * i + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8)
                                   : tile.at(lane % 16, 8 * i + lane / 16 * 8);
        load_matrices<kTransposed>(row, left.words[0][i], left.words[1][i], left.words[0][i + 1],
                                   left.words[1][i + 1]);
      } else {
#pragma unroll
        for (int each = 0; each < 4; ++each) {
          const int row = row_in_warp(each / 2);
          const int depth = 4 * i + 2 * place_in_quad() + each % 2;
          left.words[each / 2][i + each % 2] = tile.template element<kTransposed>(row, depth);
        }
      }
    }
    return left;
  }
};

// The right operand: kDepth x kColumns, or its transpose.
template <class T, int kTileColumns, bool kTransposed>
struct Right {
  SharedTile<T, kTileColumns> tile;

  // What meets a slot of the left operand, for this thread's column among 8.
  [[nodiscard]] __device__ T element(int slot, int first_column) const {
    const int depth = column_of(slot);
    const int column = first_column + lane_index() / kQuad;
    return tile.template element<kTransposed>(depth, column);
  }

  // 16 x 16.
  __device__ __forceinline__ void load(int depth, int column, std::uint32_t* words) const {
    const int lane = lane_index();
    const T* row = kTransposed
                       ? tile.at(column + lane / 16 * 8 + lane % 8, depth + lane / 8 % 2 * 8)
                       : tile.at(depth + lane % 16, column + lane / 16 * 8);
    load_matrices<!kTransposed>(row, words[0], words[1], words[2], words[3]);
  }
};

template <class T>
using HalfMma =
    std::conditional_t<std::is_same_v<T, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                       cute::SM80_16x8x16_F32F16F16F32_TN>;

template <class Mma>
__device__ __forceinline__ void multiply_block(float* acc, const std::uint32_t (&left)[2][8],
                                               int at, const std::uint32_t* right) {
  Mma::fma(acc[0], acc[1], acc[2], acc[3], left[0][at], left[1][at], left[0][at + 1],
           left[1][at + 1], right[0], right[1], acc[0], acc[1], acc[2], acc[3]);
}

// Each of these adds 16 columns to `acc`; or kCount, whose products overlap better.
template <int kCount, class T, class AnyRight>
__device__ __forceinline__ void multiply_halves(float* acc, const Left<T>& left,
                                                const AnyRight& right, int column) {
  using Mma = HalfMma<T>;
#pragma unroll
  for (int i = 0; i < Left<T>::kWords; i += 2) {
#pragma unroll
    for (int at = 0; at < kCount; at += 16) {
      std::uint32_t words[4];
      right.load(8 * i, column + at, words);
      multiply_block<Mma>(acc + at / 2, left.words, i, words);
      multiply_block<Mma>(acc + at / 2 + 4, left.words, i, words + 2);
    }
  }
}

template <class AnyRight>
__device__ __forceinline__ void multiply_doubles(double* acc, const Left<double>& left,
                                                 const AnyRight& right, int column) {
#pragma unroll
  for (int slot = 0; slot < Left<double>::kWords; ++slot) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      cute::SM80_8x8x4_F64F64F64F64_TN::fma(acc[i], acc[i + 1], left.words[i / 2 % 2][slot],
                                            right.element(slot, column + i / 4 * 8), acc[i],
                                            acc[i + 1]);
    }
  }
}

__device__ inline std::uint32_t round_to_tf32(float value) {
  std::uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

__device__ inline float truncate_to_tf32(float value) {
  return __uint_as_float(__float_as_uint(value) & 0xffffe000U);
}

// To about the nearest, which leaves a rest that TF32 holds better. A finite value stays finite.
__device__ inline float nearly_round_to_tf32(float value) {
  return truncate_to_tf32(__fmul_rz(value, 1 + 0x1.6p-12F));
}

// Of a left operand's values: weights, or anything, where the results may go on to be exponents.
enum class Range : std::uint8_t { kModerate, kAny };

// A float is a TF32 number and a rest. Three of the four products are as exact as float32.
template <Range kRange>
struct SplitLeft {
  std::uint32_t high[2][8];
  std::uint32_t rest[2][8];

  __device__ __forceinline__ explicit SplitLeft(const Left<float>& left) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float value = left.words[i / 8][i % 8];
      float rounded = fmaf(value, -0x1p13F, value * (0x1p13F + 1));  // Veltkamp's split.
      if (kRange == Range::kAny && fabsf(value) > 0x1p100F) rounded = truncate_to_tf32(value);
      high[i / 8][i % 8] = __float_as_uint(rounded);
      rest[i / 8][i % 8] = __float_as_uint(value - rounded);
    }
  }
};

// The tensor cores round their sums toward zero, so those start afresh and are added outside.
template <bool kExact, Range kRange, class AnyRight>
__device__ __forceinline__ void multiply_floats(float* acc, const SplitLeft<kRange>& left,
                                                const AnyRight& right, int column) {
  using Mma = cute::SM80_16x8x8_F32TF32TF32F32_TN;
  float large[8] = {};
  float small[8] = {};
#pragma unroll
  for (int slot = 0; slot < 8; slot += 2) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      std::uint32_t high[2];
      std::uint32_t rest[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float value = right.element(slot + i, column + 8 * block);
        const float part =
            kRange == Range::kAny ? nearly_round_to_tf32(value) : truncate_to_tf32(value);
        high[i] = kExact ? __float_as_uint(part) : round_to_tf32(value);
        rest[i] = __float_as_uint(value - __uint_as_float(high[i]));
      }
      multiply_block<Mma>(large + 4 * block, left.high, slot, high);
      if constexpr (kExact) {
        multiply_block<Mma>(small + 4 * block, left.rest, slot, high);
        multiply_block<Mma>(small + 4 * block, left.high, slot, rest);
      }
    }
  }
  // Rounding toward zero has still taken about 2^-23 of each sum, which a mean of many losses would
  // show. This is the most that can be given back without moving a sum that was exact.
  constexpr float kLost = 0x1.fp-25F;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float rest = fmaxf(small[i], -FLT_MAX);  // That of an infinity is NaN.
    if (kRange == Range::kAny) rest = fmaf(large[i], kLost, rest);
    acc[i] += kExact ? large[i] + rest : large[i];
  }
}

// acc += left * right, as far as `columns`, a multiple of 16.
template <bool kTransposed, Range kRange = Range::kModerate, class T, int kColumns,
          int kTileColumns>
__device__ __forceinline__ void multiply_add(Accumulator<Arithmetic<T>, kColumns>& acc,
                                             const Left<T>& left, SharedTile<T, kTileColumns> tile,
                                             int columns, bool tf32) {
  const Right<T, kTileColumns, kTransposed> right{tile};
  const auto for_each_group = [&](const auto& multiply) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      if (column >= columns) break;
      multiply(acc.values + column / 2, column);
    }
  };
  if constexpr (sizeof(T) == 2) {
    constexpr int kMany = 64;
#pragma unroll
    for (int first = 0; first < kColumns; first += kMany) {
      if (first + kMany <= columns) {
        multiply_halves<kMany>(acc.values + first / 2, left, right, first);
      } else if (first < columns) {
#pragma unroll
        for (int column = first; column < first + kMany - 16; column += 16) {
          if (column < columns) multiply_halves<16>(acc.values + column / 2, left, right, column);
        }
      }
    }
  } else if constexpr (sizeof(T) == 8) {
    for_each_group([&](double* own, int column) { multiply_doubles(own, left, right, column); });
  } else if (const SplitLeft<kRange> split(left); tf32) {
    for_each_group([&](float* own, int at) { multiply_floats<false>(own, split, right, at); });
  } else {
    for_each_group([&](float* own, int at) { multiply_floats<true>(own, split, right, at); });
  }
}

}  // namespace softfuse::cuda
