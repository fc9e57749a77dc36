// A chunk of some rows that lie side by side in memory. A thread has every `parts`th entry of a
// vector of rows. It takes that vector by its address, so global memory sees aligned accesses
// whatever the number of rows, and which rows it has depends on its part.
#pragma once

#include "core/product.h"
#include "cuda/softmax/by_element.cuh"
#include "cuda/softmax/column_plan.h"

namespace softfuse::cuda {

template <class T>
class Columns {
 public:
  static constexpr int kWidth = kVector<T>;
  static constexpr int kPerWord = 4 / sizeof(T);
  using Word = Packed<T, kPerWord>;

  // Where a thread stands in one array.
  struct Cursor {
    T* next;
    int64_t step;
    bool has_vectors;  // They are aligned, and end within the array.
  };

  // The vectors are aligned in `array`, where any stores go.
  __device__ Columns(const ScoreSource& problem, const Matrix& array, const ColumnPlan& plan,
                     int64_t block)
      : problem_(problem), plan_(plan) {
    const int64_t within = take_digit(block, plan.tiles) * plan.rows;
    chunk_ = take_digit(block, plan.chunks);
    first_row_ = block * problem.rows.size[0] + within;
    rows_ = static_cast<int>(min(problem.rows.size[0] - within, int64_t{plan.rows}));
    const Span span = overlap({0, problem.length()}, tile_span(chunk_, plan.chunk_length));
    const int part = static_cast<int>(threadIdx.x >> (__ffs(plan.lanes) - 1));
    first_ = span.first + part;
    drift_ = static_cast<int>(array.entries.step[0] & (kWidth - 1));
    phase_ = phase_of(array.at<T>(problem.rows, first_row_) + span.first * array.entries.step[0]) /
             int{sizeof(T)};
    own_row_ = static_cast<int>(threadIdx.x & (plan.lanes - 1)) * kWidth - phase_of_part(part);
    const auto below = [](int slot) { return (1U << min(max(slot, 0), kWidth)) - 1; };
    held_ = below(rows_ - own_row_) & ~below(-own_row_);
    count_ = held_ == 0 ? 0 : ceil_div(static_cast<int>(span.size()) - part, plan.parts);
  }

  [[nodiscard]] __device__ int64_t chunk() const { return chunk_; }
  // Of the tile.
  [[nodiscard]] __device__ int64_t first_row() const { return first_row_; }
  [[nodiscard]] __device__ int rows() const { return rows_; }
  // In the tile. A slot that is outside it gets the nearest row.
  [[nodiscard]] __device__ int row_of(int slot) const {
    return min(max(own_row_ + slot, 0), rows_ - 1);
  }
  // This thread's entries.
  [[nodiscard]] __device__ int count() const { return count_; }
  [[nodiscard]] __device__ int64_t entry(int i) const { return first_ + i * plan_.parts; }
  // Where one part of a row is, if each thread leaves its slots at `threadIdx.x * kWidth`.
  [[nodiscard]] __device__ int place_of(int row, int part) const {
    return part * plan_.lanes * kWidth + row + phase_of_part(part);
  }

  [[nodiscard]] __device__ Cursor cursor(const Matrix& array) const {
    T* start = in_global_memory(array.at<T>(problem_.rows, first_row_)) + own_row_ +
               first_ * array.entries.step[0];
    const int64_t step = plan_.parts * array.entries.step[0];
    const T* highest = start + max((count_ - 1) * step, int64_t{0});
    return {start, step,
            phase_of(start) == 0 && (count_ == 1 || step % kWidth == 0) &&
                reinterpret_cast<const std::byte*>(highest + kWidth) <= array.end};
  }

  // The next entries, after the `done` first. Vectors past the last stay as they are.
  template <int kSteps>
  __device__ __forceinline__ void fetch(Cursor& from, int done,
                                        Vector<T> (&vectors)[kSteps]) const {
    if (from.has_vectors) {
      advance<kSteps>(from, done,
                      [&](int i, T* at) { vectors[i] = *reinterpret_cast<const Vector<T>*>(at); });
    } else {
      advance<kSteps>(from, done, [&](int i, T* at) { vectors[i] = fetch_by_element(at, held_); });
    }
  }

  template <int kSteps>
  __device__ __forceinline__ void store(Cursor& to, int done,
                                        const Vector<T> (&vectors)[kSteps]) const {
    if (held_ == (1U << kWidth) - 1) {
      advance<kSteps>(to, done, [&](int i, T* at) { store_packed(at, vectors[i]); });
    } else {
      advance<kSteps>(to, done, [&](int i, T* at) { store_by_element(at, vectors[i], held_); });
    }
  }

 private:
  [[nodiscard]] __device__ int phase_of_part(int part) const {
    return (phase_ + part * drift_) & (kWidth - 1);
  }

  template <int kSteps, class Visit>
  __device__ __forceinline__ void advance(Cursor& cursor, int done, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kSteps; ++i, cursor.next += cursor.step) {
      if (done + i < count_) visit(i, cursor.next);
    }
  }

  const ScoreSource& problem_;
  const ColumnPlan& plan_;
  int64_t chunk_;
  int64_t first_row_;
  int rows_;
  int phase_;  // Of the chunk's first entry, in elements...
  int drift_;  // ...and what each entry adds to it.
  int own_row_;
  unsigned held_;  // A bit for each slot that is in the tile.
  int64_t first_;
  int count_;
};

}  // namespace softfuse::cuda
