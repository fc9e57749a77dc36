// wgmma: a warpgroup's GEMMs of 64 rows and swizzled boxes in shared memory. A warp's accumulator
// is laid out as in cuda/common/mma.cuh.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <tuple>
#include <utility>

#include "cuda/common/mma.cuh"
#include "cuda/sm90/sizes.h"

namespace softfuse::cuda::sm90 {

namespace gmma = cute::SM90::GMMA;

inline constexpr int kBoxBytes = kBox * kBoxRowBytes;

// Where TMA puts a row's `vector`th 16 bytes.
template <class Byte>
__device__ Byte* swizzled(Byte* box, int row, int vector) {
  return box + row * kBoxRowBytes + ((vector ^ row) & 7) * kVectorBytes;
}

// A warp's 16 rows of a box. A thread gets a word of each vector.
template <class T>
class SwizzledRows {
 public:
  __device__ explicit SwizzledRows(int first_row) {
    const int lane = lane_index();
    start_ = opaque((first_row + lane % 16) * kBoxRowBytes + (lane / 16 ^ lane % 8) * kVectorBytes);
  }

  [[nodiscard]] __device__ __forceinline__ Left<T> read(const std::byte* box) const {
    std::uint32_t words[2][Left<T>::kWords];
#pragma unroll
    for (int i = 0; i < Left<T>::kWords; i += 2) {
      load_matrices<false>(box + (start_ ^ i * kVectorBytes), words[0][i], words[1][i],
                           words[0][i + 1], words[1][i + 1]);
    }
    Left<T> left;
    memcpy(left.words, words, sizeof words);
    return left;
  }

 private:
  int start_;
};

__device__ __forceinline__ std::uint64_t descriptor_of(const cute::GmmaDescriptor& layout,
                                                       const std::byte* first) {
  constexpr unsigned kOwnBlock = 0x3ffff;  // Higher bits name a block of the cluster.
  return layout.desc_ + (cute::cast_smem_ptr_to_uint(first) & kOwnBlock) / kVectorBytes;
}

// Of an operand that is not swizzled, but made of *core matrices*: 8 vectors in a line. Those lie
// so many vectors apart along the sum, and across it.
__device__ __forceinline__ std::uint64_t core_matrices_at(const std::byte* first, int along,
                                                          int across) {
  cute::GmmaDescriptor layout;
  layout.bitfield.leading_byte_offset_ = along;
  layout.bitfield.stride_byte_offset_ = across;
  return descriptor_of(layout, first);
}

// Describes boxes to wgmma, in vectors. A box's rows run along the sum if it is K-major;
// otherwise they are the sum's terms, and each kBox columns have a box.
template <gmma::Major kMajor>
struct Boxes {
  // From the terms of one product to those of the next.
  static constexpr int kStep = kMajor == gmma::Major::K ? 2 : 2 * kSwizzleBytes / kVectorBytes;

  __device__ __forceinline__ static std::uint64_t at(const std::byte* first,
                                                     int box_bytes = kBoxBytes) {
    cute::GmmaDescriptor layout;
    layout.bitfield.leading_byte_offset_ = kMajor == gmma::Major::K ? 1 : box_bytes / kVectorBytes;
    layout.bitfield.stride_byte_offset_ = kSwizzleBytes / kVectorBytes;
    layout.bitfield.layout_type_ = static_cast<std::uint8_t>(gmma::LayoutType::B128);
    return descriptor_of(layout, first);
  }
};

// Keeps the compiler from moving its own uses of the accumulator past the start or end of a wgmma.
template <int kColumns>
__device__ __forceinline__ void pin(Accumulator<float, kColumns>& acc) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) cute::warpgroup_fence_operand(acc.values[i]);
}

// Tells the compiler that the old values are dead, so that it does not zero them.
template <int kColumns>
__device__ __forceinline__ void forget(Accumulator<float, kColumns>& acc) {
#pragma unroll
  for (float& value : acc.values) asm volatile("" : "=f"(value)::"memory");
}

// For a left operand in registers.
template <class T, int kColumns, gmma::Major kRight = gmma::Major::MN>
constexpr __device__ auto instruction_for() {
  constexpr gmma::Major kLeft = gmma::Major::K;
  constexpr bool kIsHalf = std::is_same_v<T, Float16>;
  if constexpr (std::is_same_v<T, float>) {
    return std::conditional_t<kColumns == 64, gmma::MMA_64x64x8_F32TF32TF32_RS_TN<>,
                              gmma::MMA_64x128x8_F32TF32TF32_RS_TN<>>{};
  } else if constexpr (kColumns == 64) {
    return std::conditional_t<kIsHalf, gmma::MMA_64x64x16_F32F16F16_RS<kLeft, kRight>,
                              gmma::MMA_64x64x16_F32BF16BF16_RS<kLeft, kRight>>{};
  } else if constexpr (kColumns == 128) {
    return std::conditional_t<kIsHalf, gmma::MMA_64x128x16_F32F16F16_RS<kLeft, kRight>,
                              gmma::MMA_64x128x16_F32BF16BF16_RS<kLeft, kRight>>{};
  } else {
    return std::conditional_t<kIsHalf, gmma::MMA_64x256x16_F32F16F16_RS<kLeft, kRight>,
                              gmma::MMA_64x256x16_F32BF16BF16_RS<kLeft, kRight>>{};
  }
}

// For 16-bit operands that are both in shared memory.
template <class T, int kColumns, gmma::Major kRight, gmma::Major kLeft = gmma::Major::K>
using SharedInstruction = std::tuple_element_t<
    kColumns == 48 ? 4 : std::countr_zero(kColumns / 32U),
    std::conditional_t<std::is_same_v<T, Float16>,
                       std::tuple<gmma::MMA_64x32x16_F32F16F16_SS<kLeft, kRight>,
                                  gmma::MMA_64x64x16_F32F16F16_SS<kLeft, kRight>,
                                  gmma::MMA_64x128x16_F32F16F16_SS<kLeft, kRight>,
                                  gmma::MMA_64x256x16_F32F16F16_SS<kLeft, kRight>,
                                  gmma::MMA_64x48x16_F32F16F16_SS<kLeft, kRight>>,
                       std::tuple<gmma::MMA_64x32x16_F32BF16BF16_SS<kLeft, kRight>,
                                  gmma::MMA_64x64x16_F32BF16BF16_SS<kLeft, kRight>,
                                  gmma::MMA_64x128x16_F32BF16BF16_SS<kLeft, kRight>,
                                  gmma::MMA_64x256x16_F32BF16BF16_SS<kLeft, kRight>,
                                  gmma::MMA_64x48x16_F32BF16BF16_SS<kLeft, kRight>>>>;

// An accumulator of wgmma products that run while the warpgroup works on. The left operands are in
// registers, and not negative.
//
// A 16-bit right operand is a box of keys for each kBox columns. The tensor cores take floats only
// transposed: theirs is a box of columns for their TF32 parts, and one for their rests.
template <class T, int kColumns, bool kExact>
class Product {
 public:
  __device__ __forceinline__ void start(const float (&left)[2][kRowSlots<T>],
                                        const std::byte* right) {
    Words high;
    Words rest;
#pragma unroll
    for (int i = 0; i < 2 * Left<T>::kWords; ++i) {
      const float* values = left[i % 2] + i / 2 * Left<T>::kPerWord;
      if constexpr (sizeof(T) == 2) {
        high[i % 2][i / 2] = Left<T>::word_of(values);
      } else if constexpr (kExact) {
        // From just below, so that the rest is positive too, and an infinite value stays so.
        const float part = truncate_to_tf32(*values * (1 - FLT_EPSILON));
        high[i % 2][i / 2] = __float_as_uint(part);
        rest[i % 2][i / 2] = __float_as_uint(*values - part);
      } else {
        high[i % 2][i / 2] = round_to_tf32(*values);
      }
    }
    pin(running_);
    cute::warpgroup_arrive();
    if constexpr (kSplits) {
      multiply(rest, right, gmma::ScaleOut::Zero);
      multiply(high, right + kColumns * kBoxRowBytes, gmma::ScaleOut::One);
    }
    multiply(high, right, gmma::ScaleOut::One);
    cute::warpgroup_commit_batch();
  }

  // Once before each start(), and once at the end.
  __device__ __forceinline__ void await() {
    cute::warpgroup_wait<0>();
    pin(running_);
#pragma unroll
    for (int i = 0; i < kColumns / 2 && kSplits; ++i) earlier_.values[i] += running_.values[i];
  }

  __device__ Accumulator<float, kColumns>& acc() { return kSplits ? earlier_ : running_; }

 private:
  using Words = std::uint32_t[2][Left<T>::kWords];
  // The tensor cores round their sums toward zero, so exact ones start afresh for each tile.
  static constexpr bool kSplits = kExact && sizeof(T) == 4;

  __device__ __forceinline__ void multiply(const Words& left, const std::byte* right,
                                           gmma::ScaleOut keeps) {
    using Right = Boxes<sizeof(T) == 2 ? gmma::Major::MN : gmma::Major::K>;
    const std::uint64_t first = Right::at(right);
#pragma unroll
    for (int i = 0; i < Left<T>::kWords; i += 2) {
      issue(left, i, first + i / 2 * Right::kStep, i == 0 ? keeps : gmma::ScaleOut::One,
            std::make_index_sequence<kColumns / 2>());
    }
  }

  template <std::size_t... kSums>
  __device__ __forceinline__ void issue(const Words& left, int at, std::uint64_t right,
                                        gmma::ScaleOut keeps,
                                        std::index_sequence<kSums...> /*all*/) {
    using Mma = decltype(instruction_for<T, kColumns>());
    Mma::fma(left[0][at], left[1][at], left[0][at + 1], left[1][at + 1], right,
             running_.values[kSums]..., keeps);
  }

  Accumulator<float, kColumns> running_;
  Accumulator<float, kColumns> earlier_;
};

// The same for 16-bit operands that are both in shared memory.
template <class T, int kColumns>
class SharedProduct {
 public:
  template <gmma::Major kLeft, gmma::Major kRight>
  __device__ __forceinline__ void start(const std::byte* left, const std::byte* right) {
    using LeftBox = Boxes<kLeft>;
    pin(acc_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kBox / 16; ++i) {
      issue<kLeft, kRight>(LeftBox::at(left) + i * LeftBox::kStep,
                           Boxes<kRight>::at(right) + i * Boxes<kRight>::kStep,
                           std::make_index_sequence<kColumns / 2>());
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void await() {
    cute::warpgroup_wait<0>();
    pin(acc_);
  }

  __device__ Accumulator<float, kColumns>& acc() { return acc_; }

 private:
  template <gmma::Major kLeft, gmma::Major kRight, std::size_t... kSums>
  __device__ __forceinline__ void issue(std::uint64_t left, std::uint64_t right,
                                        std::index_sequence<kSums...> /*all*/) {
    SharedInstruction<T, kColumns, kRight, kLeft>::fma(left, right, acc_.values[kSums]...,
                                                       gmma::ScaleOut::One);
  }

  Accumulator<float, kColumns> acc_;
};

}  // namespace softfuse::cuda::sm90
