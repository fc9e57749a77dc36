// Moves keys and values from their pages to shared memory, row by row.
#pragma once

#include "core/attention/pages.h"
#include "cuda/attention/panels.cuh"

namespace softfuse::cuda {

template <class Source>
struct KeysAndValues {
  Source k;
  Source v;
};

// What a work tile may read of a paged matrix. All else may hold anything, in the table too.
struct PagesInSight {
  PagedMatrix matrix;
  int first;
  int last;
  int64_t columns;

  [[nodiscard]] __device__ bool sees(int key) const { return key >= first && key < last; }

  template <class T>
  [[nodiscard]] __device__ bool has_vectors() const {
    const int64_t steps = matrix.pool.page_step | matrix.pool.slot_step | columns;
    return cuda::has_vectors<T>(matrix.first_slot) && steps % kVector<T> == 0;
  }
};

template <class T>
__device__ KeysAndValues<PagesInSight> pages_in_sight(const PagedProblem& problem,
                                                      const MatmulWorkTile& work_tile, Span sight) {
  const auto of = [&](PagedMatrix matrix, Span columns) {
    if constexpr (!std::is_same_v<T, double>) matrix.first_slot.dtype = dtype_of<T>();
    matrix = matrix.with_columns(columns);
    return PagesInSight{matrix, static_cast<int>(sight.first), static_cast<int>(sight.last),
                        matrix.first_slot.columns};
  };
  return {of(problem.k_of(work_tile.matrix), {0, problem.depth()}),
          of(problem.v_of(work_tile.matrix), work_tile.columns)};
}

// For any strides. A row whose page is bad becomes NaN, and so spoils the queries that see it.
template <class T>
__device__ __forceinline__ void stage_row(T* target, int columns, const PagedMatrix& matrix,
                                          int key, bool is_seen) {
  const MatrixView row = is_seen ? matrix.row(key) : MatrixView{};
  const double missing = is_seen && row.rows == 0 ? kNaN<double> : 0;
#pragma unroll 1
  for (auto at = static_cast<int>(threadIdx.x % kLineVectors); at < columns; at += kLineVectors) {
    target[at] =
        narrow<T>(at < row.columns ? row.as_matrix().number_at(at * row.column_step) : missing);
  }
}

// As the stage_panel() of a dense matrix, with zeros for the keys that are out of sight. A line of
// threads shares some rows, and each of its threads looks up one of them.
template <int kThreads, int kRows, bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_panel(SharedTile<T, kColumns> tile,
                                            const PagesInSight& source, int64_t first_key,
                                            int panel) {
  constexpr int kPitch = kThreads / kLineVectors;
  constexpr int kLineRows = kRows / kPitch;
  static_assert(kInterleaves && kRows % kPitch == 0 && kLineRows <= kLineVectors);
  const PagedMatrix matrix = source.matrix.with_columns(tile_span(panel, kPanel<T>));
  const int columns = padded_columns<T>(source.columns, panel);
  const auto place = static_cast<int>(threadIdx.x % kLineVectors);
  const auto first_row = static_cast<int>(threadIdx.x / kLineVectors);
  const auto key_of = [&](int i) { return static_cast<int>(first_key) + first_row + i * kPitch; };
  const auto target = [&](int i) { return tile.at(interleaved(first_row + i * kPitch), 0); };

  const MatrixView own =
      matrix.row(clamped(key_of(place % kLineRows), source.first, source.last - 1));
  if (!all_in_warp(own.rows > 0 && source.has_vectors<T>())) [[unlikely]] {
#pragma unroll 1
    for (int i = 0; i < kLineRows; ++i)
      stage_row(target(i), columns, matrix, key_of(i), source.sees(key_of(i)));
    return;
  }
#pragma unroll
  for (int i = 0; i < kLineRows; ++i) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer.
    const auto* from = reinterpret_cast<const T*>(
        __shfl_sync(~0U, reinterpret_cast<std::uintptr_t>(own.data), i, kLineVectors));
    const int filled = source.sees(key_of(i)) ? static_cast<int>(own.columns) : 0;
#pragma unroll
    for (int done = 0; done < kColumns; done += kLineVectors * kVector<T>) {
      if (const int at = done + place * kVector<T>; at < columns)
        copy_vector_or_zeros(target(i) + at, from + at, at < filled);
    }
  }
}

}  // namespace softfuse::cuda
