// Moves keys and values from their pages to shared memory, row by row.
#pragma once

#include "core/attention/pages.h"
#include "cuda/attention/decode_plan.h"
#include "cuda/attention/float8.cuh"
#include "cuda/attention/panels.cuh"
#include "cuda/common/swizzled_tile.cuh"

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
};

__device__ inline KeysAndValues<PagesInSight> pages_in_sight(const PagedProblem& problem,
                                                             const MatmulWorkTile& work_tile,
                                                             Span sight) {
  const auto of = [&](const PagedMatrix& whole, Span columns) {
    const PagedMatrix matrix = whole.with_columns(columns);
    return PagesInSight{matrix, static_cast<int>(sight.first), static_cast<int>(sight.last),
                        matrix.first_slot.columns};
  };
  return {of(problem.k_of(work_tile), {0, problem.depth()}),
          of(problem.v_of(work_tile), work_tile.columns)};
}

// What a work tile reads of k and v: its `own` keys, among which its rows see those in `sight`.
template <class T>
__device__ KeysAndValues<MatrixView> keys_and_values(const AttentionProblem& problem,
                                                     const MatmulWorkTile& work_tile, Span own,
                                                     Span /*sight*/) {
  return {
      operand<T>(problem.k, problem.batch, work_tile.matrix)
          .cut({0, own.last}, {0, problem.depth()}),
      operand<T>(problem.v, problem.batch, work_tile.matrix).cut({0, own.last}, work_tile.columns)};
}

template <class T>
__device__ KeysAndValues<PagesInSight> keys_and_values(const PagedProblem& problem,
                                                       const MatmulWorkTile& work_tile,
                                                       Span /*own*/, Span sight) {
  return pages_in_sight(problem, work_tile, sight);
}

// What is copied for a bad page, and so spoils the queries that see it. All ones are NaN in every
// type.
struct alignas(kVectorBytes) RowOfNaN {
  std::uint8_t bytes[kLongestRowBytes]{};

  constexpr RowOfNaN() noexcept {
    for (std::uint8_t& each : bytes) each = 0xFF;
  }
};
static __device__ const RowOfNaN kRowOfNaN;

__device__ inline const std::byte* row_of_nan() {
  return reinterpret_cast<const std::byte*>(&kRowOfNaN);
}

// That of another lane, among so many.
__device__ inline const std::byte* pointer_from(const std::byte* own, int lane, int lanes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer.
  return reinterpret_cast<const std::byte*>(
      __shfl_sync(~0U, reinterpret_cast<std::uintptr_t>(own), lane, lanes));
}

// For any strides and types. A line of threads shares the row.
template <class T, class Target>
__device__ __forceinline__ void stage_row(const Target& target, int columns,
                                          const PagedMatrix& matrix, int key, bool is_seen) {
  const MatrixView row = is_seen ? matrix.row(key) : MatrixView{};
  const auto missing = narrow<T>(is_seen && row.rows == 0 ? kNaN<float> : 0);
  visit_stored_dtype<Arithmetic<T>>(row.dtype, [&]<class Stored>(Stored /*element*/) {
    const auto* first = reinterpret_cast<const Stored*>(row.data);
#pragma unroll 1
    for (auto at = static_cast<int>(threadIdx.x % kLineVectors); at < columns; at += kLineVectors)
      *target(at) = at < row.columns ? narrow<T>(widen(first[at * row.column_step])) : missing;
  });
}

// Whether a row moves in pieces that each become a vector of T.
template <class T>
__device__ bool has_whole_vectors(const MatrixView& row) {
  const bool is_widened = row.dtype != dtype_of<T>();
  return row.column_step == 1 && row.rows > 0 && row.columns % kVector<T> == 0 &&
         (phase_of(row.data) & (kVector<T> * size_of(row.dtype) - 1)) == 0 &&
         !(is_widened && std::is_same_v<T, double>);
}

// Fills so many `columns` of a tile from a `matrix` of the source, with zeros for the keys that are
// out of sight. A line of threads shares some rows, and each of its threads looks up one of them.
template <int kThreads, int kRows, bool kInterleaves, template <class, int> class Tile, class T,
          int kColumns>
__device__ __forceinline__ void stage_pages(Tile<T, kColumns> tile, const PagesInSight& source,
                                            const PagedMatrix& matrix, int64_t first_key,
                                            int columns) {
  constexpr int kPitch = kThreads / kLineVectors;
  constexpr int kLineRows = kRows / kPitch;
  static_assert(kRows % kPitch == 0 && kLineRows <= kLineVectors);
  const auto place = static_cast<int>(threadIdx.x % kLineVectors);
  const auto first_row = static_cast<int>(threadIdx.x / kLineVectors);
  const auto key_of = [&](int i) { return static_cast<int>(first_key) + first_row + i * kPitch; };
  const auto target = [&](int i, int column) {
    const int row = first_row + i * kPitch;
    return tile.at(kInterleaves ? interleaved(row) : row, column);
  };

  const MatrixView own =
      matrix.row(clamped(key_of(place % kLineRows), source.first, source.last - 1));
  if (!all_in_warp(has_whole_vectors<T>(own))) [[unlikely]] {
#pragma unroll 1
    for (int i = 0; i < kLineRows; ++i) {
      stage_row<T>([&](int column) { return target(i, column); }, columns, matrix, key_of(i),
                   source.sees(key_of(i)));
    }
    return;
  }
  const auto for_each_vector = [&]<class Stored>(Stored /*element*/, const auto& move) {
#pragma unroll
    for (int i = 0; i < kLineRows; ++i) {
      const auto* from = reinterpret_cast<const Stored*>(pointer_from(own.data, i, kLineVectors));
      const int filled = source.sees(key_of(i)) ? static_cast<int>(own.columns) : 0;
#pragma unroll
      for (int done = 0; done < kColumns; done += kLineVectors * kVector<T>) {
        if (const int at = done + place * kVector<T>; at < columns)
          move(target(i, at), from + at, at < filled);
      }
    }
  };
  if (own.dtype == dtype_of<T>()) {
    for_each_vector(T{}, copy_vector_or_zeros);
  } else if constexpr (!std::is_same_v<T, double>) {
    visit_stored_dtype<float>(own.dtype, [&]<class Stored>(Stored element) {
      if constexpr (sizeof(Stored) < sizeof(T)) {
        for_each_vector(element, [](T* to, const Stored* from, bool copies) {
          using Vector = NarrowVector<T, Stored>;
          const Vector vector =
              copies ? *in_global_memory(reinterpret_cast<const Vector*>(from)) : Vector{};
          *reinterpret_cast<Packed<T, kVector<T>>*>(to) = vector.widened();
        });
      }
    });
  }
}

// These two are as for a dense matrix.
template <int kThreads, int kRows, bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_panel(SharedTile<T, kColumns> tile,
                                            const PagesInSight& source, int64_t first_key,
                                            int panel) {
  stage_pages<kThreads, kRows, kInterleaves>(
      tile, source, source.matrix.with_columns(tile_span(panel, kPanel<T>)), first_key,
      padded_columns<T>(source.columns, panel));
}
template <int kThreads, int kRows, class T, int kColumns>
__device__ __forceinline__ void stage_rows(SwizzledTile<T, kColumns> tile,
                                           const PagesInSight& source, int first_key,
                                           bool /*is_whole*/ = false) {
  stage_pages<kThreads, kRows, false>(tile, source, source.matrix, first_key, kColumns);
}

}  // namespace softfuse::cuda
