// Reads a mask for a thread's two rows. Its slots are pairs of keys, too narrow for a boolean load.
// So a quad makes whole words of bits, and shares those.
#pragma once

#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {

__device__ inline bool has_boolean_mask(const ScoreSource& problem) {
  return problem.masking.mask.present() && problem.masking.mask.dtype == DType::kBool;
}

// One of a thread's two rows, among all of the problem's. One past its matrix's end is the last.
__device__ inline int64_t row_index(const MatmulSource& problem, int64_t matrix,
                                    int64_t warps_first, int half) {
  const int64_t row = clamped(warps_first + row_in_warp(half), 0, problem.height() - 1);
  return matrix * problem.height() + row;
}

// An aligned vector of a mask. The one that may pass the end of the array is read byte by byte.
__device__ __forceinline__ uint4 load_mask_vector(const Matrix& mask, const std::byte* at) {
  const std::byte* end = mask.end;
  if (at + kVectorBytes <= end) return __ldg(reinterpret_cast<const uint4*>(at));
  uint4 vector{};
#pragma unroll 1
  for (; end > at; --end) {
    vector = {vector.x << 8 | static_cast<unsigned>(end[-1]),
              __funnelshift_l(vector.x, vector.y, 8), __funnelshift_l(vector.y, vector.z, 8),
              __funnelshift_l(vector.z, vector.w, 8)};
  }
  return vector;
}

// A bit for each byte that is not 0, below those of `later` bytes.
__device__ __forceinline__ unsigned as_bits(uint4 vector, unsigned later = 0) {
#pragma unroll
  for (const unsigned word : {vector.w, vector.z, vector.y, vector.x}) {
    const unsigned tops = ((word & 0x7f7f7f7fU) + 0x7f7f7f7fU | word) & 0x80808080U;
    later = __funnelshift_l(tops * 0x204081U, later, 4);  // The product has them at its top.
  }
  return later;
}

// A bit for each key of a tile, moved down to start at the thread's first slot.
template <int kKeys>
struct KeyBits {
  static constexpr int kWords = kKeys / 32;

  unsigned words[2][kWords];

  [[nodiscard]] __device__ __forceinline__ bool has(int half, int slot) const {
    const int key = slot / 2 * 8 + slot % 2;
    return (words[half][key / 32] & 1U << key % 32) != 0;
  }

  __device__ __forceinline__ void replace_others(Accumulator<float, kKeys>& values,
                                                 float with) const {
    values.map([&](int half, int slot, float value) { return has(half, slot) ? value : with; });
  }
};

// The two rows of a mask that is contiguous along the keys.
template <int kKeys>
class MaskRows {
 public:
  __device__ __forceinline__ MaskRows(const MatmulSource& problem, int64_t matrix,
                                      int64_t warps_first)
      : problem_(problem) {
    const Matrix& mask = problem.masking.mask;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = row_index(problem, matrix, warps_first, half);
      rows_[half] = mask.present()
                        ? mask.data + mask.offset(problem.rows, row) * size_of(mask.dtype)
                        : nullptr;
    }
  }

  // Of a boolean one. Bits past the last key may be anything.
  __device__ __forceinline__ void read(int first, KeyBits<kKeys>& shown) const {
    constexpr int kWords = KeyBits<kKeys>::kWords;
    const int keys = min(static_cast<int>(problem_.length()) - first, kKeys);
    // Rows that start within a vector end in one more.
    const bool spills = kKeys == 2 * kQuad * kVectorBytes &&
                        !all_in_warp((phase_of(rows_[0]) | phase_of(rows_[1])) == 0);
    uint4 vectors[2][3];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int phase = phase_of(rows_[half]);
      const auto load = [&](int vector) {
        const int at = vector * kVectorBytes - phase;
        return at < keys ? load_mask_vector(problem_.masking.mask, rows_[half] + (first + at))
                         : uint4{};
      };
      vectors[half][0] = load(2 * place_in_quad());
      vectors[half][1] = load(2 * place_in_quad() + 1);
      vectors[half][2] = kWords == kQuad ? load(2 * kQuad) : uint4{};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned own = as_bits(vectors[half][0], as_bits(vectors[half][1]));
      const int skip = phase_of(rows_[half]) + column_of(0);
      unsigned next = spills ? as_bits(vectors[half][2]) : 0;
      if constexpr (kWords < kQuad) next = __shfl_sync(~0U, own, kWords, kQuad);
#pragma unroll
      for (int i = kWords - 1; i >= 0; --i) {
        const unsigned word = __shfl_sync(~0U, own, i, kQuad);
        shown.words[half][i] = __funnelshift_r(word, next, skip);
        next = word;
      }
    }
  }

  __device__ __forceinline__ void prefetch(int first) const {
    constexpr int kLine = 128;
    const int each = size_of(problem_.masking.mask.dtype);
    const int bytes = min(static_cast<int>(problem_.length()) - first, kKeys) * each;
    if (place_in_quad() * kLine >= bytes) return;
#pragma unroll
    for (const std::byte* row : rows_)
      prefetch_to_l1(row + int64_t{first} * each + place_in_quad() * kLine);
  }

  // A quad starts to copy its rows of a 16-bit one, which are aligned, to the warp's `stage`.
  __device__ __forceinline__ void stage(int first, std::byte* stage) const {
    const int bytes = 2 * min(static_cast<int>(problem_.length()) - first, kKeys);
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const int vector = i / 2 * kQuad + place_in_quad();
      copy_bytes_or_zeros(staged_at(stage, i % 2, vector),
                          rows_[i % 2] + 2 * first + vector * kVectorBytes,
                          clamped(bytes - vector * kVectorBytes, 0, kVectorBytes));
    }
    commit_staged();
  }

  // Two neighbouring slots of a row, once that copy has ended.
  template <class T>
  __device__ __forceinline__ static void load_staged(int half, int slot, std::byte* stage,
                                                     float* added) {
    load_aligned<2>(reinterpret_cast<const T*>(staged_at(stage, half, slot / 2)) + column_of(0),
                    added);
  }

  // A row's slots from the key `first`, of one that is float32 or has the operands' type.
  template <class T, int kCount>
  __device__ __forceinline__ void load(int half, int first, float* added) const {
    if (problem_.masking.mask.dtype == DType::kFloat32) {
      load_as<float, kCount>(half, first, added);
    } else {
      load_as<T, kCount>(half, first, added);
    }
  }

 private:
  // Padded, so that the quads' rows lie in different banks.
  __device__ static std::byte* staged_at(std::byte* stage, int half, int vector) {
    return stage + row_in_warp(half) * (2 * kKeys + kVectorBytes) + vector * kVectorBytes;
  }

  template <class Element, int kCount>
  __device__ __forceinline__ void load_as(int half, int first, float* added) const {
    const Element* own =
        in_global_memory(reinterpret_cast<const Element*>(rows_[half])) + first + column_of(0);
    const int keys = static_cast<int>(problem_.length()) - first;
    if (all_in_warp(keys >= kCount * kQuad && is_aligned<2>(own))) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) load_aligned<2>(own + i * kQuad, added + i);
      return;
    }
    Element elements[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column_of(i) < keys) elements[i] = own[i / 2 * 8 + i % 2];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) added[i] = widen(elements[i]);
  }

  const MatmulSource& problem_;
  const std::byte* rows_[2];
};

}  // namespace softfuse::cuda
