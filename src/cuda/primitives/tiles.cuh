// Moves the tiles of a product from global memory to shared, and its sums back.
//
// A sum does not care for the order of its terms, nor a result for that of its columns. So keys may
// be *interleaved*: placed so that each thread's slots of a row are runs of 8 neighbours.
#pragma once

#include "core/product.h"
#include "cuda/primitives/product.cuh"
#include "cuda/primitives/staging.cuh"

namespace softfuse::cuda {

// Transposes the 4 x 4 pairs of every 32 keys, and is its own inverse.
__device__ inline int interleaved(int key) { return (key & ~30) | (key & 6) << 2 | (key & 24) >> 2; }

inline constexpr int kLineVectors = 8;

// Reads at most `bytes`, which may be negative, and zeroes the rest of the vector.
__device__ inline void copy_part_of_vector(const void* shared_target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<unsigned>(__cvta_generic_to_shared(shared_target))),
               "l"(source), "r"(min(max(bytes, 0), kVectorBytes)));
}

// Tells the compiler an operand's type, which is T unless that is double.
template <class T>
__device__ __forceinline__ Patch operand(const Stack& stack, const Extent& batch, int64_t matrix) {
  Patch first = stack.first;
  if constexpr (!std::is_same_v<T, double>) first.dtype = dtype_of<T>();
  return first.moved(offset_of(batch, stack.strides, matrix));
}

template <class T>
__device__ bool has_adjacent(const Patch& patch) {
  return patch.column_step == 1 && patch.dtype == dtype_of<T>();
}

template <class T>
__device__ bool has_vectors(const Patch& patch) {
  return has_adjacent<T>(patch) && phase_of(patch.data) == 0 && patch.row_step % kVector<T> == 0;
}

// For any strides. Neighbouring threads follow the shorter one.
template <bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_elements(SharedTile<T, kColumns> tile, const Patch& source,
                                               int rows, int columns) {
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
      if (row >= static_cast<int>(source.rows) || column >= static_cast<int>(source.columns)) return;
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

// The block starts to fill `rows` x `columns` of a tile, with zeros where the source has nothing.
template <bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_tile(SharedTile<T, kColumns> tile, const Patch& source,
                                           int rows, int columns) {
  if (__builtin_expect(!has_vectors<T>(source), 0)) {
    stage_elements<kInterleaves>(tile, source, rows, columns);
    return;
  }
  constexpr int kLine = kLineVectors * kVector<T>;
  const int first = static_cast<int>(threadIdx.x) % kLineVectors * kVector<T>;
  const int bytes = (static_cast<int>(source.columns) - first) * int{sizeof(T)};
#pragma unroll 1
  for (int row = threadIdx.x / kLineVectors; row < rows; row += blockDim.x / kLineVectors) {
    const T* from = reinterpret_cast<const T*>(source.data) + (row * source.row_step + first);
    const T* to = tile.at(kInterleaves ? interleaved(row) : row, first);
    const int own = row < static_cast<int>(source.rows) ? bytes : 0;
#pragma unroll
    for (int at = 0; at < kColumns; at += kLine) {
      if (at > 0 && first + at >= columns) continue;
      copy_part_of_vector(to + at, from + at, own - at * int{sizeof(T)});
    }
  }
}

// A tile of raw scores. Each row keeps its phase, so that rows of any length move as vectors. What
// the source lacks is left undefined. It has at most the slots of two rows for each thread.
template <class T, int kColumns>
class RawTile {
 public:
  // `matrix` is cut for each tile at a multiple of kColumns.
  __device__ RawTile(std::byte* memory, const Patch& matrix)
      : tile_(SharedTile<T, kColumns>::in(memory)),
        phase_(has_adjacent<T>(matrix) ? phase_of(matrix.data) : 0),
        phase_step_(has_adjacent<T>(matrix) ? static_cast<int>(matrix.row_step % kVector<T>) * int{sizeof(T)} : 0) {}

  [[nodiscard]] __device__ std::byte* end(int rows) const { return tile_.end(rows); }

  __device__ __forceinline__ void stage(const Patch& source) const {
    constexpr int kVectors = kColumns / kVector<T>;
    const auto rows = static_cast<int>(source.rows);
    if (__builtin_expect(!has_adjacent<T>(source), 0)) {
      stage_elements<false>(tile_, source, rows, kColumns);
      return;
    }
    // A block has enough threads that the rows of one lie a whole number of vectors apart.
    const auto copy = [&](int first, int step, int count, int vector) {
      const T* start = reinterpret_cast<const T*>(source.data) + (first * source.row_step + vector * kVector<T>);
      const int phase = phase_of(start);
      const int bytes = (static_cast<int>(source.columns) - vector * kVector<T>) * int{sizeof(T)} + phase;
      const T* from = start - phase / int{sizeof(T)};
#pragma unroll
      for (int i = 0; i < count; ++i, from += step * source.row_step) {
        if (first + i * step < rows) copy_part_of_vector(tile_.at(first + i * step, vector * kVector<T>), from, bytes);
      }
    };
    copy(threadIdx.x / kVectors, blockDim.x / kVectors, kRowSlots<T> * 2 / kVector<T>, threadIdx.x % kVectors);
    if (is_shifted()) copy(threadIdx.x, 0, 1, kVectors);
  }

  // This thread's interleaved slots of kDepth columns.
  __device__ __forceinline__ void read(int row, int first_column, Arithmetic<T>* values) const {
    const int phase = (phase_ + row * phase_step_) & (kVectorBytes - 1);
    const T* first = tile_.at(row, first_column + kRunSize * place_in_quad() + phase / int{sizeof(T)});
    const auto read_with = [&](const auto& reader) {
#pragma unroll
      for (int i = 0; i < kRowSlots<T>; i += kRunSize) reader(i * kQuad, values + i);
    };
    if constexpr (std::is_same_v<T, double>) {
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) values[i] = first[i];
    } else if (is_shifted()) {
      read_with(ShiftedReader<kRunSize, T>(first));
    } else {
      read_with(AlignedReader<kRunSize, T>{first});
    }
  }

 private:
  [[nodiscard]] __device__ bool is_shifted() const { return (phase_ | phase_step_) != 0; }

  SharedTile<T, kColumns> tile_;
  int phase_;
  int phase_step_;
};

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
__device__ __forceinline__ void store_vectors(const Patch& target, Sums<float, kColumns>& sums) {
  constexpr bool kInRuns = kInterleaved || sizeof(T) == 2;
  constexpr int kWidth = kInRuns ? kRunSize : 2;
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
      for (int i = 0; i < kWidth; ++i) values[i] = sums.at(half, slot + i);
      auto packed = Packed<T, kWidth>::pack(values);
      if constexpr (kInRuns && !kInterleaved) transpose_in_quad(packed.words);
      if (first + kQuad * slot < columns) store_packed(own + kQuad * slot, packed);
    }
  }
}

// A warp writes what `target` has of its sums. They are usually wanted as T, and may be of any type.
template <class T, bool kInterleaved, class Real, int kColumns>
__device__ __forceinline__ void store_sums(const Patch& target, Sums<Real, kColumns>& sums) {
  if constexpr (!std::is_same_v<T, double>) {
    if (has_vectors<T>(target) && target.columns % kRunSize == 0) {
      store_vectors<T, kInterleaved>(target, sums);
      return;
    }
  }
  Sums<Real, kColumns> spare = sums;  // Indexed at run time, and so not in registers.
  visit_dtype<double>(target.dtype, [&]<class Out>(Out /*element*/) {
#pragma unroll 1
    for (int half = 0; half < 2 && row_in_warp(half) < target.rows; ++half) {
      Out* own = reinterpret_cast<Out*>(target.data) + row_in_warp(half) * target.row_step;
#pragma unroll 2
      for (int slot = 0; slot < kColumns / kQuad; ++slot) {
        const int place = slot / 2 * 8 + 2 * place_in_quad() + slot % 2;
        const int column = kInterleaved ? interleaved(place) : place;
        if (column >= static_cast<int>(target.columns)) break;
        own[column * target.column_step] = narrow<Out>(spare.at(half, slot));
      }
    }
  });
}

}  // namespace softfuse::cuda
