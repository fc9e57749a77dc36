// A bit for each entry that a thread has of a tile of 64 keys: two rows, and a pair of every 8
// keys.
#pragma once

#include "cuda/common/mma.cuh"

namespace softfuse::cuda::sm90 {

struct TileBits {
  static constexpr int kKeys = 16;  // That a thread looks at for its whole quad.

  unsigned word;

  // Loads and draws come in runs of neighbouring keys. So each thread asks `is_set(half, key)` of
  // its kKeys, makes a byte for each thread of the quad, and they trade those.
  template <class IsSet>
  __device__ __forceinline__ static TileBits deal(const IsSet& is_set) {
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < 2 * kKeys; ++i) {
      const int key = i % kKeys;
      const int bit = key % 8 / 2 * 8 + place_of(i / kKeys, key / 8 * 2 + key % 2);
      if (is_set(i / kKeys, key)) word |= 1U << bit;
    }
    const int lane = lane_index();
    word = __byte_perm(word, __shfl_xor_sync(~0U, word, 1), (lane & 1) == 0 ? 0x6240 : 0x3715);
    word = __byte_perm(word, __shfl_xor_sync(~0U, word, 2), (lane & 2) == 0 ? 0x5410 : 0x3276);
    return {word};
  }

  [[nodiscard]] __device__ bool has(int half, int slot) const {
    return (word >> place_of(half, slot) & 1U) != 0;
  }

  // All ones in each half of a word of 16-bit elements that has its bit.
  [[nodiscard]] __device__ unsigned spread(int half, int pair) const {
    const int place = place_of(half, 2 * pair);
    const unsigned low = 8 + place / 8;  // The selector of that byte's sign.
    unsigned result;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(result)
        : "r"(word << (7 - place % 8)), "r"(word << (6 - place % 8)), "r"(low * 0x1111 + 0x4400));
    return result;
  }

 private:
  __device__ static constexpr int place_of(int half, int slot) {
    return slot / 4 * 8 + 4 * half + slot % 4;
  }
};

}  // namespace softfuse::cuda::sm90
