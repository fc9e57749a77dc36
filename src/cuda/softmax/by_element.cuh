// Moves packed elements one by one, where a wider access would be misaligned or reach too far.
#pragma once

#include <type_traits>

#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {

template <class T>
using Vector = Packed<T, kVector<T>>;

template <class T>
using ElementBits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;

// `held` has a bit for each element that is wanted. The others are 0.
template <class T, int kCount = kVector<T>>
__device__ __forceinline__ Packed<T, kCount> fetch_by_element(const T* source, unsigned held) {
  Packed<T, kCount> packed{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const std::uint32_t bits =
        (held >> i & 1U) != 0 ? reinterpret_cast<const ElementBits<T>*>(source)[i] : 0;
    packed.words[i * sizeof(T) / 4] |= bits << (i * sizeof(T) % 4 * 8);
  }
  return packed;
}

template <class T, int kCount>
__device__ __forceinline__ void store_by_element(T* target, const Packed<T, kCount>& packed,
                                                 unsigned held) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((held >> i & 1U) == 0) continue;
    reinterpret_cast<ElementBits<T>*>(target)[i] =
        static_cast<ElementBits<T>>(packed.words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
  }
}

}  // namespace softfuse::cuda
