// Moves 16-bit rows that start at aligned addresses to shared memory, in few registers.
#pragma once

#include "cuda/common/tiles.cuh"

namespace softfuse::cuda {

// A block of kThreads starts to fill a tile with kRows of a matrix, and with zeros where that has
// nothing.
template <int kThreads, int kRows, class T, int kColumns>
__device__ __forceinline__ void stage_rows(SharedTile<T, kColumns> tile, const MatrixView& matrix,
                                           int first_row) {
  constexpr int kVectors = kColumns / kVector<T>;
  constexpr int kAtOnce = kThreads / kVectors;
  static_assert(kRows % kAtOnce == 0);
  const auto row = static_cast<int>(threadIdx.x / kVectors);
  const int column = static_cast<int>(threadIdx.x % kVectors) * kVector<T>;
  const int rows = static_cast<int>(matrix.rows) - first_row;
  const auto columns = static_cast<int>(matrix.columns);
  const T* from = reinterpret_cast<const T*>(matrix.data) + (first_row + row) * matrix.row_step;
  const auto for_each_vector = [&](const auto& copy) {
#pragma unroll
    for (int done = 0; done < kRows; done += kAtOnce, from += kAtOnce * matrix.row_step)
      copy(tile.at(row + done, column), from + column, row + done);
  };
  if (rows >= kRows && columns == kColumns) {
    for_each_vector([](const T* to, const T* own, int /*row*/) { copy_vector(to, own); });
    return;
  }
  const int bytes = clamped(2 * (columns - column), 0, kVectorBytes);
  for_each_vector([&](const T* to, const T* own, int own_row) {
    copy_bytes_or_zeros(to, own, own_row < rows ? bytes : 0);
  });
}

}  // namespace softfuse::cuda
