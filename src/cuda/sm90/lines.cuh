// Writes a warp's accumulator as whole lines of 16-bit elements. Passing through shared memory
// takes a fifth of the instructions that shuffles do, which shows where work tiles are short.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/results.cuh"
#include "cuda/sm90/sizes.h"

namespace softfuse::cuda::sm90 {

inline constexpr int kLineBytes = kWarpRows * kBoxRowBytes;  // Of a warp's shared memory.

// For a `target` that stores_vectors().
template <class T, int kColumns>
__device__ __forceinline__ void store_lines(const MatrixView& target,
                                            const Accumulator<float, kColumns>& acc,
                                            std::byte* spare) {
  using Vector = Packed<T, kVector<T>>;
  constexpr int kRowsAtOnce = kWarpSize / kLineVectors;
  const auto vector_at = [&](int row, int vector) {
    return reinterpret_cast<Vector*>(spare) + (row * kLineVectors + (vector ^ row % 8));
  };
  const int lane = lane_index();
  const int first_row = lane / kLineVectors;
  const int column = lane % kLineVectors * kVector<T>;
  T* own =
      in_global_memory(reinterpret_cast<T*>(target.data)) + (first_row * target.row_step + column);
#pragma unroll
  for (int first = 0; first < kColumns; first += kBox) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLineVectors; i += 2) {
      const auto [words] = Vector::pack(acc.values + first / 2 + kQuad * i);
      cute::SM90_U32x4_STSM_N::copy(
          words[0], words[1], words[2], words[3],
          *reinterpret_cast<cute::uint128_t*>(vector_at(lane % kWarpRows, i + lane / kWarpRows)));
    }
    __syncwarp();
    const int rows =
        first + column < static_cast<int>(target.columns) ? static_cast<int>(target.rows) : 0;
#pragma unroll
    for (int done = 0; done < kWarpRows; done += kRowsAtOnce) {
      const Vector vector = *vector_at(first_row + done, lane % kLineVectors);
      if (first_row + done < rows) store_packed(own + done * target.row_step + first, vector);
    }
  }
}

// For any target, with kSpareBytes.
template <class T, int kColumns>
__device__ __forceinline__ void store_by_lines(const MatrixView& target,
                                               Accumulator<float, kColumns>& acc,
                                               std::byte* spare) {
  static_assert(kLineBytes <= kSpareBytes);
  if (stores_vectors<T>(target)) [[likely]] {
    store_lines<T>(target, acc, spare);
  } else {
    store_elements<false>(target, acc, spare);
  }
}

}  // namespace softfuse::cuda::sm90
