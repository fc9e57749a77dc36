// Writes a warp's accumulator to global memory.
#pragma once

#include "cuda/common/tiles.cuh"

namespace softfuse::cuda {

// Word i of thread t changes places with word t of thread i.
__device__ __forceinline__ void transpose_in_quad(std::uint32_t* words) {
#pragma unroll
  for (int distance = 1; distance < kQuad; distance *= 2) {
    const bool is_upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if ((i & distance) != 0) continue;
      const std::uint32_t other =
          __shfl_xor_sync(~0U, is_upper ? words[i] : words[i + distance], distance);
      words[i] = is_upper ? other : words[i];
      words[i + distance] = is_upper ? words[i + distance] : other;
    }
  }
}

template <class T, bool kInterleaved, int kColumns>
__device__ __forceinline__ void store_vectors(const MatrixView& target,
                                              Accumulator<float, kColumns>& acc) {
  constexpr bool kInFragments = kInterleaved || sizeof(T) == 2;
  constexpr int kWidth = kInFragments ? kFragmentSize : 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_in_warp(half);
    const int first = kWidth * place_in_quad();
    T* own = in_global_memory(reinterpret_cast<T*>(target.data)) + (row * target.row_step + first);
    const int columns = row < static_cast<int>(target.rows) ? static_cast<int>(target.columns) : 0;
#pragma unroll
    for (int slot = 0; slot < kColumns / kQuad; slot += kWidth) {
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = acc.at(half, slot + i);
      auto packed = Packed<T, kWidth>::pack(values);
      if constexpr (kInFragments && !kInterleaved) transpose_in_quad(packed.words);
      if (first + kQuad * slot < columns) store_packed(own + kQuad * slot, packed);
    }
  }
}

// A lane writes its column of a warp's rows.
template <class Real>
__device__ __noinline__ void store_column(std::byte* first, DType dtype, int64_t step, int rows,
                                          const Real* values) {
  visit_dtype<double>(dtype, [&]<class Out>(Out /*element*/) {
    Out* own = in_global_memory(reinterpret_cast<Out*>(first));
    __builtin_assume(__isShared(values));
#pragma unroll 4
    for (int row = 0; row < rows; ++row, own += step) {
      *own = narrow<Out>(values[row * SharedTile<Real, kSpareColumns>::kPitch]);
    }
  });
}

// For any type and layout, through the warp's `spare` shared memory.
template <bool kInterleaved, class Real, int kColumns>
__device__ __forceinline__ void store_elements(const MatrixView& target,
                                               Accumulator<Real, kColumns>& acc, std::byte* spare) {
  const auto tile = SharedTile<Real, kSpareColumns>::in(spare);
#pragma unroll
  for (int first = 0; first < kColumns; first += kSpareColumns) {
    if (first >= static_cast<int>(target.columns)) break;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kFragmentSize; ++i) {
      const int slot = i % kFragmentSize;
      const int column = kInterleaved ? kFragmentSize * place_in_quad() + slot : column_of(slot);
      *tile.at(row_in_warp(i / kFragmentSize), column) =
          acc.at(i / kFragmentSize, first / kQuad + slot);
    }
    __syncwarp();
    if (const int column = first + lane_index(); column < static_cast<int>(target.columns)) {
      store_column(target.columns_from(column, 1).data, target.dtype, target.row_step,
                   static_cast<int>(target.rows), tile.at(0, lane_index()));
    }
  }
}

template <class T>
__device__ bool stores_vectors(const MatrixView& target) {
  return has_vectors<T>(target) && target.columns % kFragmentSize == 0;
}

// A warp writes what `target` has of its accumulator, usually as aligned vectors of T.
template <class T, bool kInterleaved, class Real, int kColumns>
__device__ __forceinline__ void store_accumulator(const MatrixView& target,
                                                  Accumulator<Real, kColumns>& acc,
                                                  std::byte* spare) {
  if constexpr (!std::is_same_v<T, double>) {
    if (stores_vectors<T>(target)) {
      store_vectors<T, kInterleaved>(target, acc);
      return;
    }
  }
  store_elements<kInterleaved>(target, acc, spare);
}

// The same, but that short rows which follow each other in memory leave as one long row.
template <class T, int kColumns>
__device__ __forceinline__ void store_rows(const MatrixView& target,
                                           Accumulator<float, kColumns>& acc, std::byte* spare) {
  const auto columns = static_cast<int>(target.columns);
  if (kColumns > kSpareColumns || target.row_step != columns || target.column_step != 1) {
    store_accumulator<T, false>(target, acc, spare);
    return;
  }
  auto* joined = reinterpret_cast<float*>(spare);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    if (const int column = column_of(i / 4 * 2 + i % 2); column < columns)
      joined[row_in_warp(i / 2 % 2) * columns + column] = acc.values[i];
  }
  __syncwarp();
  const int count = static_cast<int>(target.rows) * columns;
  visit_narrow_dtype(target.dtype, [&]<class Out>(Out /*element*/) {
    Out* out = in_global_memory(reinterpret_cast<Out*>(target.data));
    const int in_vectors = phase_of(out) == 0 ? count & -kVector<Out> : 0;
#pragma unroll 1
    for (int at = lane_index() * kVector<Out>; at < in_vectors; at += kWarpSize * kVector<Out>) {
      float values[kVector<Out>];
      load_aligned<kVector<Out>>(joined + at, values);
      store_vector(out + at, values);
    }
#pragma unroll 1
    for (int at = in_vectors + lane_index(); at < count; at += kWarpSize)
      out[at] = narrow<Out>(joined[at]);
  });
}

}  // namespace softfuse::cuda
