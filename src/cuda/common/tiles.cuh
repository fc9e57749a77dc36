// Moves the tiles of a product from global memory to shared.
//
// A sum does not care for the order of its terms, nor a result for that of its columns. So keys may
// be *interleaved*: placed so that each thread's slots of a row are fragments of 8 neighbours.
#pragma once

#include "core/product.h"
#include "cuda/common/mma.cuh"
#include "cuda/common/staging.cuh"

namespace softfuse::cuda {

// Transposes the 4 x 4 pairs of every 32 keys, and is its own inverse.
__device__ inline int interleaved(int key) {
  return (key & ~30) | (key & 6) << 2 | (key & 24) >> 2;
}

inline constexpr int kLineVectors = 8;

// Zeros follow the vector's first `bytes`.
__device__ inline void copy_bytes_or_zeros(const void* shared_target, const void* source,
                                           int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<unsigned>(__cvta_generic_to_shared(shared_target))),
               "l"(source), "r"(bytes));
}

__device__ inline void copy_vector_or_zeros(const void* shared_target, const void* source,
                                            bool copies) {
  copy_bytes_or_zeros(shared_target, source, copies ? kVectorBytes : 0);
}

// The one vector that may pass the end of its array is copied element by element.
template <class T>
__device__ __forceinline__ void copy_vector_before(const std::byte* end, T* shared_target,
                                                   const T* source) {
  const auto* last = reinterpret_cast<const T*>(end);
  if (source + kVector<T> <= last) {
    copy_vector(shared_target, source);
    return;
  }
#pragma unroll 1
  for (; source < last; ++source, ++shared_target) *shared_target = *source;
  __threadfence_block();
}

// Tells the compiler an operand's type, which is T unless that is double.
template <class T>
__device__ __forceinline__ MatrixView operand(const BatchedView& batched, const Extent& batch,
                                              int64_t matrix) {
  MatrixView first = batched.first;
  if constexpr (!std::is_same_v<T, double>) first.dtype = dtype_of<T>();
  return first.moved(offset_of(batch, batched.strides, matrix));
}

template <class T>
__device__ bool has_adjacent(const MatrixView& matrix_view) {
  return matrix_view.column_step == 1 && matrix_view.dtype == dtype_of<T>();
}

template <class T>
__device__ bool has_vectors(const MatrixView& matrix_view) {
  return has_adjacent<T>(matrix_view) && phase_of(matrix_view.data) == 0 &&
         matrix_view.row_step % kVector<T> == 0;
}

// For any strides. Neighbouring threads follow the shorter one.
template <bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_elements(SharedTile<T, kColumns> tile,
                                               const MatrixView& source, int rows, int columns) {
  constexpr int kInFlight = 4;
  const bool down = source.columns > 1 && llabs(source.row_step) < llabs(source.column_step);
  const int bits = 32 - __clz((down ? rows : columns) - 1);
  const int count = (down ? columns : rows) << bits;
  const auto for_each_place = [&](int first, const auto& visit) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * static_cast<int>(blockDim.x);
      const int inner = at & (1 << bits) - 1;
      visit(i, down ? inner : at >> bits, down ? at >> bits : inner);
    }
  };
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    T elements[kInFlight] = {};
    for_each_place(first, [&](int i, int row, int column) {
      if (row >= static_cast<int>(source.rows) || column >= static_cast<int>(source.columns))
        return;
      const int64_t offset = row * source.row_step + column * source.column_step;
      if constexpr (std::is_same_v<T, double>) {
        elements[i] = source.as_matrix().number_at(offset);
      } else {
        elements[i] = in_global_memory(reinterpret_cast<const T*>(source.data))[offset];
      }
    });
    for_each_place(first, [&](int i, int row, int column) {
      if (row < rows && column < columns) {
        *tile.at(kInterleaves ? interleaved(row) : row, column) = elements[i];
      }
    });
  }
}

// Most tiles are whole, in blocks of their kernel's full kThreads. Those need few instructions for
// each copy.
template <int kThreads, class T>
__device__ __forceinline__ bool copies_quickly(const MatrixView& source) {
  constexpr int64_t kLongestStep = 1 << 22;
  return has_adjacent<T>(source) && blockDim.x == kThreads && llabs(source.row_step) < kLongestStep;
}

// The block starts to fill `rows` x `columns` of a tile, with zeros where the source has nothing.
// `rows` is kRows in a block of kThreads.
template <int kThreads, int kRows, bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_tile(SharedTile<T, kColumns> tile, const MatrixView& source,
                                           int rows, int columns) {
  constexpr int kLine = kLineVectors * kVector<T>;
  const int first = static_cast<int>(threadIdx.x % kLineVectors) * kVector<T>;
  const auto first_row = static_cast<int>(threadIdx.x / kLineVectors);
  if (copies_quickly<kThreads, T>(source) && has_vectors<T>(source) &&
      static_cast<int>(source.rows) == kRows && static_cast<int>(source.columns) == columns) {
    const auto step = static_cast<int>(source.row_step);
#pragma unroll
    for (int row = first_row, done = 0; done < kRows;
         row += kThreads / kLineVectors, done += kThreads / kLineVectors) {
      const T* from = reinterpret_cast<const T*>(source.data) + (row * step + first);
      const T* to = tile.at(kInterleaves ? interleaved(first_row) + interleaved(done) : row, first);
#pragma unroll
      for (int at = 0; at < kColumns; at += kLine) {
        if (first + at < columns) copy_vector(to + at, from + at);
      }
    }
    return;
  }
  if (!has_vectors<T>(source) || source.columns % kVector<T> != 0) {
    stage_elements<kInterleaves>(tile, source, rows, columns);
    return;
  }
#pragma unroll 1
  for (int row = first_row; row < rows; row += blockDim.x / kLineVectors) {
    const T* from = reinterpret_cast<const T*>(source.data) + (row * source.row_step + first);
    const T* to = tile.at(kInterleaves ? interleaved(row) : row, first);
    const int own = row < static_cast<int>(source.rows) ? static_cast<int>(source.columns) : 0;
#pragma unroll
    for (int at = 0; at < kColumns; at += kLine) {
      if (at > 0 && first + at >= columns) continue;
      copy_vector_or_zeros(to + at, from + at, first + at < own);
    }
  }
}

// A tile of raw scores. Each row keeps its phase, so that rows of any length move as vectors. What
// the source lacks is left undefined. It has at most the slots of two rows for each thread.
template <class T, int kColumns>
class RawTile {
 public:
  static constexpr int kMargin = kVector<T>;

  // `matrix` is cut for each tile at a multiple of kColumns.
  __device__ RawTile(std::byte* memory, const MatrixView& matrix)
      : tile_(SharedTile<T, kColumns>::in(memory)),
        phase_(has_adjacent<T>(matrix) ? phase_of(matrix.data) : 0),
        phase_step_(has_adjacent<T>(matrix)
                        ? static_cast<int>(matrix.row_step % kVector<T>) * int{sizeof(T)}
                        : 0) {}

  [[nodiscard]] __device__ std::byte* end(int rows) const { return tile_.end(rows); }

  // The source goes on for up to kMargin columns past the tile.
  template <int kThreads>
  __device__ __forceinline__ void stage(const MatrixView& source,
                                        const std::byte* array_end) const {
    const auto rows = static_cast<int>(source.rows);
    if (copies_quickly<kThreads, T>(source) &&
        static_cast<int>(source.columns) >= kColumns + (is_shifted() ? kMargin : 0)) {
      const auto step = static_cast<int>(source.row_step);
      const auto start_of = [&](int row, int vector) {
        const T* start =
            reinterpret_cast<const T*>(source.data) + (row * step + vector * kVector<T>);
        return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(start) -
                                          phase_of(start));
      };
      const auto first = static_cast<int>(threadIdx.x / kVectors);
      const auto vector = static_cast<int>(threadIdx.x % kVectors);
      const T* from = start_of(first, vector);
#pragma unroll
      for (int done = 0; done < kPerThread * kThreads / kVectors; done += kThreads / kVectors) {
        if (first + done < rows)
          copy_vector(tile_.at(first + done, vector * kVector<T>), from + done * step);
      }
      if (const int row = threadIdx.x; is_shifted() && row < rows) {
        copy_vector(tile_.at(row, kColumns), start_of(row, kVectors));
      }
      return;
    }
    if (!has_adjacent<T>(source)) {
      stage_elements<false>(tile_, source, rows, kColumns);
      return;
    }
    // A block has enough threads that the rows of one lie a whole number of vectors apart.
    const auto copy = [&](int first, int step, int count, int vector) {
      const T* start =
          reinterpret_cast<const T*>(source.data) + (first * source.row_step + vector * kVector<T>);
      const int skipped = phase_of(start) / int{sizeof(T)};
      if (vector * kVector<T> - skipped >= static_cast<int>(source.columns)) return;
      const T* from = start - skipped;
#pragma unroll
      for (int i = 0; i < count; ++i, from += step * source.row_step) {
        if (first + i * step < rows)
          copy_vector_before(array_end, tile_.at(first + i * step, vector * kVector<T>), from);
      }
    };
    copy(threadIdx.x / kVectors, blockDim.x / kVectors, kPerThread, threadIdx.x % kVectors);
    if (is_shifted()) copy(threadIdx.x, 0, 1, kVectors);
  }

  // A warp's 16 x kDepth, with its keys interleaved.
  [[nodiscard]] __device__ __forceinline__ Left<T> read(int first_row, int first_column) const {
    Left<T> left;
    const auto for_each_row = [&](const auto& visit) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + row_in_warp(half);
        visit(left.words[half], tile_.at(row, first_column + kFragmentSize * place_in_quad()),
              (phase_ + row * phase_step_) & (kVectorBytes - 1));
      }
    };
    using Word = typename Left<T>::Word;
    constexpr int kFragmentWords = kFragmentSize / Left<T>::kPerWord;
    const auto place = [](int i) {
      return i / kFragmentWords * kQuad * kFragmentWords + i % kFragmentWords;
    };
    if (is_shifted()) {
      for_each_row([&](Word* words, const T* first, int phase) {
        const Word* own = reinterpret_cast<const Word*>(first) + phase / int{sizeof(Word)};
#pragma unroll
        for (int i = 0; i < Left<T>::kWords; ++i) {
          words[i] = own[place(i)];
          if constexpr (sizeof(T) == 2)
            words[i] = __funnelshift_r(words[i], own[place(i) + 1], 8 * phase);
        }
      });
    } else {
      for_each_row([&](Word* words, const T* first, int /*phase*/) {
        struct alignas(kVectorBytes) Whole {
          Word words[kFragmentWords];
        };
#pragma unroll
        for (int fragment = 0; fragment < Left<T>::kWords / kFragmentWords; ++fragment) {
          const Whole whole = reinterpret_cast<const Whole*>(first)[fragment * kQuad];
#pragma unroll
          for (int i = 0; i < kFragmentWords; ++i)
            words[fragment * kFragmentWords + i] = whole.words[i];
        }
      });
    }
    return left;
  }

  // The memory of a warp's rows, once it has read them.
  [[nodiscard]] __device__ std::byte* spare(int first_row) const { return tile_.end(first_row); }

 private:
  static constexpr int kVectors = kColumns / kVector<T>;
  static constexpr int kPerThread = 2 * kRowSlots<T> / kVector<T>;

  [[nodiscard]] __device__ bool is_shifted() const { return (phase_ | phase_step_) != 0; }

  SharedTile<T, kColumns> tile_;
  int phase_;
  int phase_step_;
};

}  // namespace softfuse::cuda
