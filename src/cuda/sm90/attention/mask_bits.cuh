// A boolean mask for a thread's two rows. Its slots are pairs of keys, too narrow to load. So a
// quad reads each row's tile in whole aligned vectors, packs them into bits, and shares those.
#pragma once

#include "cuda/sm90/attention/tiles.cuh"

namespace softfuse::cuda::sm90 {

template <int kKeys>
class MaskBits {
 public:
  __device__ __forceinline__ MaskBits(const MatmulSource& problem, int64_t matrix,
                                      int64_t warps_first)
      : problem_(problem) {
    const Matrix& mask = problem.masking.mask;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = SeenKeys::row_index(problem, matrix, warps_first, half);
      rows_[half] = mask.present() ? mask.data + mask.offset(problem.rows, row) : nullptr;
    }
  }

  __device__ __forceinline__ void read(int first) {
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
        return at < keys ? load_vector(rows_[half] + (first + at)) : uint4{};
      };
      vectors[half][0] = load(2 * place_in_quad());
      vectors[half][1] = load(2 * place_in_quad() + 1);
      vectors[half][2] = load(2 * kQuad);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned own = packed(vectors[half][0], packed(vectors[half][1], 0));
      const int skip = phase_of(rows_[half]) + column_of(0);
      unsigned next = spills ? packed(vectors[half][2], 0) : 0;
      if constexpr (kWords < kQuad) next = __shfl_sync(~0U, own, kWords, kQuad);
#pragma unroll
      for (int i = kWords - 1; i >= 0; --i) {
        const unsigned word = __shfl_sync(~0U, own, i, kQuad);
        words_[half][i] = __funnelshift_r(word, next, skip);
        next = word;
      }
    }
  }

  __device__ __forceinline__ void hide(Sums<float, kKeys>& values) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kKeys / kQuad; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if ((words_[half][key / 32] & 1U << key % 32) == 0) values.at(half, i) = -kInfinity<float>;
      }
    }
  }

 private:
  static constexpr int kWords = kKeys / 32;

  // The one vector that may pass the end of the array is read byte by byte.
  [[nodiscard]] __device__ __forceinline__ uint4 load_vector(const std::byte* at) const {
    const std::byte* end = problem_.masking.mask.end;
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
  __device__ __forceinline__ static unsigned packed(uint4 vector, unsigned later) {
#pragma unroll
    for (const unsigned word : {vector.w, vector.z, vector.y, vector.x}) {
      const unsigned tops = ((word & 0x7f7f7f7fU) + 0x7f7f7f7fU | word) & 0x80808080U;
      later = __funnelshift_l(tops * 0x204081U, later, 4);  // The product has them at its top.
    }
    return later;
  }

  const MatmulSource& problem_;
  const std::byte* rows_[2];
  unsigned words_[2][kWords];
};

}  // namespace softfuse::cuda::sm90
