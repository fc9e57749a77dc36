// Attention's operands pass through shared memory in panels of columns, so any head size fits.
#pragma once

#include "cuda/attention/kernels.h"
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {

// A second form of each kernel has panels of only so many columns.
template <class T>
inline constexpr int kSmallPanel = small_head_panel({sizeof(T), false});

template <class T>
__device__ int panels_of(int64_t columns) {
  return max(static_cast<int>(ceil_div(columns, kPanel<T>)), 1);
}

// What a panel has of so many columns, with zeros up to a whole step of a product.
template <class T>
__device__ int padded_columns(int64_t columns, int panel) {
  const auto own = static_cast<int>(clamped(columns - int64_t{panel} * kPanel<T>, 1, kPanel<T>));
  return round_up(own, kDepth<T>);
}

// The block starts to fill a tile from kRows of a matrix.
template <int kThreads, int kRows, bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_panel(SharedTile<T, kColumns> tile, const MatrixView& matrix,
                                            int64_t first_row, int panel) {
  stage_tile<kThreads, kRows, kInterleaves>(
      tile, matrix.cut({first_row, first_row + kRows}, tile_span(panel, kPanel<T>)), kRows,
      padded_columns<T>(matrix.columns, panel));
}

// acc += a warp's rows times the transpose of `keys`. The forward and backward passes must get the
// same bits from it, since the last place of a large score decides its weight.
template <class T, int kColumns>
__device__ __forceinline__ void add_dots(Accumulator<Arithmetic<T>, kDepth<T>>& acc,
                                         SharedTile<T, kColumns> rows, SharedTile<T, kColumns> keys,
                                         int columns, bool tf32) {
#pragma unroll 1
  for (int at = 0; at < columns; at += kDepth<T>) {
    multiply_add<true, Range::kAny>(acc, Left<T>::template load<false>(rows.from(0, at)),
                                    keys.from(0, at), kDepth<T>, tf32);
  }
}

}  // namespace softfuse::cuda
