// Widens a cache's elements to the type of q. Both 16-bit types hold every float8 number exactly.
#pragma once

#include <cuda_fp8.h>

#include "core/attention/cache.h"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {

// Two elements become a word of T.
template <class T, class Float8>
__device__ __forceinline__ std::uint32_t widen_pair(std::uint16_t pair) {
  std::uint32_t halves = __byte_perm(pair, 0, 0x1404);
  if constexpr (std::is_same_v<Float8, Float8E4M3>) {
    const __half2_raw raw = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
    halves = with_bits<std::uint32_t>(raw);
  }
  if constexpr (std::is_same_v<T, Float16>) return halves;
  float values[2];
  Packed<Float16, 2>{halves}.unpack(values);
  return __byte_perm(__float_as_uint(values[0]), __float_as_uint(values[1]), 0x7632);
}

// A word's four elements become two words.
template <class T, class Float8>
__device__ __forceinline__ void widen_word(std::uint32_t word, std::uint32_t* pairs) {
  std::uint16_t low = 0;
  std::uint16_t high = 0;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  pairs[0] = widen_pair<T, Float8>(low);
  pairs[1] = widen_pair<T, Float8>(high);
}

// As many elements as a vector of T has.
template <class T, class Stored>
struct alignas(kVector<T> * sizeof(Stored)) NarrowVector {
  std::uint32_t words[kVector<T> * sizeof(Stored) / 4];

  [[nodiscard]] __device__ __forceinline__ Packed<T, kVector<T>> widened() const {
    Packed<T, kVector<T>> result;
#pragma unroll
    for (int i = 0; i < result.kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        if (i % 2 == 0) widen_word<T, Stored>(words[i / 2], result.words + i);
      } else {
        constexpr int kInWord = 4 / sizeof(Stored);
        const auto bits = words[i / kInWord] >> 32 / kInWord * (i % kInWord);
        result.words[i] = __float_as_uint(widen(Stored{static_cast<decltype(Stored::bits)>(bits)}));
      }
    }
    return result;
  }
};

}  // namespace softfuse::cuda
