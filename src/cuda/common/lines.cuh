// Writes a warp's accumulator as whole lines of 16-bit elements. Passing through shared memory
// takes a fifth of the instructions that shuffles do, which shows where work tiles are short.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/results.cuh"

namespace softfuse::cuda {

inline constexpr int kLineBytes =
    kWarpRows * kLineVectors * kVectorBytes;  // Of a warp's shared memory.

// For a `target` that stores_vectors(). Only Hopper's kernels may have stmatrix.
template <class T, bool kHasStmatrix = true, int kColumns>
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
  T* own[kWarpRows / kRowsAtOnce] = {in_global_memory(reinterpret_cast<T*>(target.data)) +
                                     (first_row * target.row_step + column)};
#pragma unroll
  for (int i = 1; i < kWarpRows / kRowsAtOnce; ++i)
    own[i] = own[i - 1] + kRowsAtOnce * target.row_step;
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kColumns; first += kLineVectors * kVector<T>) {
#pragma unroll
    for (int i = 0; i < kLineVectors; i += 2) {
      const auto [words] = Vector::pack(acc.values + first / 2 + kQuad * i);
      if constexpr (kHasStmatrix) {
        cute::SM90_U32x4_STSM_N::copy(
            words[0], words[1], words[2], words[3],
            *reinterpret_cast<cute::uint128_t*>(vector_at(lane % kWarpRows, i + lane / kWarpRows)));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          vector_at(row_in_warp(j % 2), i + j / 2)->words[place_in_quad()] = words[j];
      }
    }
    __syncwarp();
    const int rows =
        first + column < static_cast<int>(target.columns) ? static_cast<int>(target.rows) : 0;
    // All loads come first, since each may wait for hundreds of cycles beside wgmma.
    Vector vectors[kWarpRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i)
      vectors[i] = *vector_at(first_row + i * kRowsAtOnce, lane % kLineVectors);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i) {
      if (first_row + i * kRowsAtOnce < rows) store_packed(own[i] + first, vectors[i]);
    }
  }
}

// For any target, with kSpareBytes.
template <class T, bool kHasStmatrix = true, int kColumns>
__device__ __forceinline__ void store_by_lines(const MatrixView& target,
                                               Accumulator<float, kColumns>& acc,
                                               std::byte* spare) {
  static_assert(kLineBytes <= kSpareBytes);
  if (all_in_warp(stores_vectors<T>(target))) [[likely]] {
    store_lines<T, kHasStmatrix>(target, acc, spare);
  } else {
    store_elements<false>(target, acc, spare);
  }
}

}  // namespace softfuse::cuda
