// A 16-bit tile in shared memory without padding. ldmatrix still meets every bank, since each row
// permutes its vectors. And lines stay whole, which cp.async needs: into a SharedTile's staggered
// rows, it takes over twice the cycles of shared memory.
#pragma once

#include "cuda/common/tiles.cuh"

namespace softfuse::cuda {

template <class T, int kColumns>
struct SwizzledTile {
  static constexpr int kRowBytes = kColumns * sizeof(T);
  static constexpr int kLine = kLineVectors * kVector<T>;
  static_assert(sizeof(T) == 2 && kColumns % kLine == 0);

  std::byte* data;
  int first_column = 0;

  __device__ static SwizzledTile in(std::byte* memory) { return {memory}; }
  // At a multiple of 8 rows and 16 columns.
  [[nodiscard]] __device__ SwizzledTile from(int row, int column) const {
    return {end(row), first_column + column};
  }
  [[nodiscard]] __device__ std::byte* end(int rows) const { return data + rows * kRowBytes; }

  // In a tile that starts at its first column.
  [[nodiscard]] __device__ T* at(int row, int column) const {
    return reinterpret_cast<T*>(data + offset_of(row, column));
  }

  __device__ static int offset_of(int row, int column) {
    return row * kRowBytes + 2 * (column ^ (row & 7) * kVector<T>);
  }
  // In any tile, for the offset of a column under 16.
  [[nodiscard]] __device__ const std::byte* at_offset(int offset) const {
    return data + (offset ^ 2 * (first_column % kLine)) + 2 * (first_column / kLine * kLine);
  }
};

// A block of kThreads starts to fill a tile with kRows of a matrix that has_near_rows(),
// and with zeros where that has nothing. The caller may know that it `is_whole`.
template <int kThreads, int kRows, class T, int kColumns>
__device__ __forceinline__ void stage_rows(SwizzledTile<T, kColumns> tile, const MatrixView& matrix,
                                           int first_row, bool is_whole = false) {
  constexpr int kAtOnce = kThreads / kLineVectors;
  constexpr int kLine = SwizzledTile<T, kColumns>::kLine;
  static_assert(kRows % kAtOnce == 0);
  const auto row = static_cast<int>(threadIdx.x / kLineVectors);
  const int column = static_cast<int>(threadIdx.x % kLineVectors) * kVector<T>;
  const int rows = static_cast<int>(matrix.rows) - first_row;
  const auto columns = static_cast<int>(matrix.columns);
  // Opaque, or its multiples would take registers for the whole of a mainloop.
  const int step = opaque(2 * static_cast<int>(matrix.row_step));
  const std::byte* from = matrix.data + 2 * (row * matrix.row_step + column);
  const auto for_each_vector = [&](const auto& copy) {
#pragma unroll
    for (int done = 0; done < kRows; done += kAtOnce) {
      const auto* own = reinterpret_cast<const T*>(from + int64_t{first_row + done} * step);
#pragma unroll
      for (int at = 0; at < kColumns; at += kLine)
        copy(tile.at(row, column) + (done * kColumns + at), own + at, done, at);
    }
  };
  if (is_whole || (rows >= kRows && columns == kColumns)) {
    for_each_vector([](const T* to, const T* own, int, int) { copy_vector(to, own); });
    return;
  }
  for_each_vector([&](const T* to, const T* own, int done, int at) {
    const int bytes = clamped(2 * (columns - column - at), 0, kVectorBytes);
    copy_bytes_or_zeros(to, own, row + done < rows ? bytes : 0);
  });
}

}  // namespace softfuse::cuda
