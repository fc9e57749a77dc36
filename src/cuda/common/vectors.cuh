// Moves fragments of elements between memory and arithmetic registers, in the widest accesses.
#pragma once

#include <cstdint>

#include "core/numbers.h"
#include "cuda/common/limits.h"

namespace softfuse::cuda {

template <class T>
inline constexpr int kVector = kVectorBytes / sizeof(T);

// Bytes past the last 16-byte boundary.
__device__ inline int phase_of(const void* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) % kVectorBytes);
}

// Tells the compiler that stores through `pointer` cannot change shared memory.
template <class T>
__device__ T* in_global_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Rounds to nearest.
template <class T, class Real>
__device__ T narrow(Real value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    T result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(static_cast<float>(value)));
    return result;
  } else if constexpr (std::is_same_v<T, Float16>) {
    T result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(static_cast<float>(value)));
    return result;
  } else {
    return static_cast<T>(value);
  }
}

// kCount elements as 32-bit words. Converting word by word takes half the instructions.
template <class T, int kCount>
struct alignas(kCount * sizeof(T) < kVectorBytes ? kCount * sizeof(T) : kVectorBytes) Packed {
  static_assert(sizeof(T) <= 4 && kCount * sizeof(T) % 4 == 0);
  static constexpr int kWords = kCount * sizeof(T) / 4;

  std::uint32_t words[kWords];

  __device__ void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        values[i] = __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<T, Keep>) {
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          values[4 * i + at] = (words[i] & 0xffU << 8 * at) != 0 ? 0 : -kInfinity<float>;
        }
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        values[2 * i] = __uint_as_float(words[i] << 16U);
        values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000U);
      } else {
        asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
            "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(values[2 * i]), "=f"(values[2 * i + 1])
            : "r"(words[i]));
      }
    }
  }

  __device__ static Packed pack(const float* values) {
    Packed result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      std::uint32_t& word = result.words[i];
      if constexpr (std::is_same_v<T, float>) {
        word = __float_as_uint(values[i]);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(word)
            : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;"
            : "=r"(word)
            : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      }
    }
    return result;
  }
};

template <int kCount, class T>
__device__ bool is_aligned(const T* pointer) {
  return kCount == 1 || phase_of(pointer) % alignof(Packed < T, kCount == 1 ? 2 : kCount >) == 0;
}

// `source` passes is_aligned<kCount>.
template <int kCount, class T>
__device__ void load_aligned(const T* source, float* values) {
  if constexpr (kCount == 1) {
    values[0] = widen(*source);
  } else {
    const auto packed = *reinterpret_cast<const Packed<T, kCount>*>(source);
    packed.unpack(values);
  }
}

template <int kCount, class T>
__device__ void store_aligned(T* target, const float* values) {
  if constexpr (kCount == 1) {
    *target = narrow<T>(values[0]);
  } else {
    *reinterpret_cast<Packed<T, kCount>*>(target) = Packed<T, kCount>::pack(values);
  }
}

// To global memory. Left to itself, the compiler sometimes splits a vector's store into words,
// which costs a third of the kernel's speed.
template <class T, int kCount>
__device__ void store_packed(T* target, const Packed<T, kCount>& packed) {
  if constexpr (kCount < kVector<T>) {
    *reinterpret_cast<Packed<T, kCount>*>(target) = packed;
  } else {
#pragma unroll
    for (int i = 0; i < Packed<T, kCount>::kWords; i += 4) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(
                       __cvta_generic_to_global(target + i / 4 * kVector<T>)),
                   "r"(packed.words[i]), "r"(packed.words[i + 1]), "r"(packed.words[i + 2]),
                   "r"(packed.words[i + 3]));
    }
  }
}

template <class T>
__device__ void store_vector(T* target, const float* values) {
  store_packed(target, Packed<T, kVector<T>>::pack(values));
}

// Reads fragments of kCount from shared memory at any element address, word by word. The fragments
// start a whole number of words after `first`, and up to 4 bytes past each may be read.
template <int kCount, class T>
class ShiftedReader {
 public:
  __device__ explicit ShiftedReader(const T* first)
      : skipped_(sizeof(T) == 4 ? 0 : static_cast<int>(__cvta_generic_to_shared(first) % 4)),
        words_(reinterpret_cast<const std::uint32_t*>(reinterpret_cast<const std::byte*>(first) -
                                                      skipped_)) {}

  __device__ void operator()(int at, float* values) const {
    const std::uint32_t* words = words_ + at / int{4 / sizeof(T)};
    Packed<T, kCount> packed;
#pragma unroll
    for (int i = 0; i < packed.kWords; ++i) {
      packed.words[i] =
          sizeof(T) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * skipped_);
    }
    packed.unpack(values);
  }

 private:
  int skipped_;
  const std::uint32_t* words_;
};

// The same, where `first` and every fragment pass is_aligned<kCount>.
template <int kCount, class T>
struct AlignedReader {
  const T* first;

  __device__ void operator()(int at, float* values) const {
    load_aligned<kCount>(first + at, values);
  }
};

// The same for whole vectors that start kSkip elements past a boundary. Two aligned loads take
// fewer turns of shared memory than single words, whose lanes meet in the same banks.
template <int kSkip, class T>
struct PhasedReader {
  const T* first;

  __device__ void operator()(int at, float* values) const {
    float both[2 * kVector<T>];
    load_aligned<2 * kVector<T>>(first + at - kSkip, both);
#pragma unroll
    for (int i = 0; i < kVector<T>; ++i) values[i] = both[kSkip + i];
  }
};

// Calls `visit` with the PhasedReader for `first`, which is `skip` elements past a boundary.
template <class T, int kLow = 0, int kHigh = kVector<T>, class Visit>
__device__ __forceinline__ void with_phased_reader(const T* first, int skip, const Visit& visit) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kMiddle == kLow) {
    visit(PhasedReader<kLow, T>{first});
  } else if (skip < kMiddle) {
    with_phased_reader<T, kLow, kMiddle>(first, skip, visit);
  } else {
    with_phased_reader<T, kMiddle, kHigh>(first, skip, visit);
  }
}

// A stretch of `count` elements as a head up to the first boundary of a memory sector, vectors that
// fill whole sectors, and a tail. Head and tail together are fewer than a warp's lanes, unless
// the sectors are made wider.
template <class T, int kSectorBytes = 32>
struct AlignedSplit {
  int head;
  int vectors;

  __device__ AlignedSplit(const T* start, int count)
      : head(min(count, static_cast<int>(-reinterpret_cast<std::uintptr_t>(start) % kSectorBytes /
                                         sizeof(T)))),
        vectors(static_cast<unsigned>(count - head) / (kSectorBytes / sizeof(T)) *
                (kSectorBytes / kVectorBytes)) {}

  // The position of the `i`th element of the head and tail together; past the stretch if there is
  // none.
  [[nodiscard]] __device__ int edge(int i) const { return i < head ? i : i + vectors * kVector<T>; }
};

}  // namespace softfuse::cuda
