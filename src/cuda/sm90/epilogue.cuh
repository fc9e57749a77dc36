// A warp's results on their way to global memory. Were they stored at once, all multiprocessors
// would wait for memory together, with their tensor cores idle. So they rest in shared memory, and
// leave a few rows at a time while the next tile's products run.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/results.cuh"
#include "cuda/sm90/sizes.h"

namespace softfuse::cuda::sm90 {

template <class T, int kColumns>
class EpilogueBuffer {
 public:
  // One that does not defer, as no narrow one does, needs only kSpareBytes.
  __device__ EpilogueBuffer(std::byte* memory, bool defers) : memory_(memory), defers_(defers) {}

  [[nodiscard]] __device__ std::byte* memory() const { return memory_; }

  // After send_all().
  __device__ __forceinline__ void put(const MatrixView& target, Accumulator<float, kColumns>& acc) {
    if (kColumns <= kBox || !defers_ || !has_adjacent<T>(target)) {
      store_rows<T>(target, acc, memory_);
      return;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLanes; i += 2) {
      const auto [words] = Vector::pack(acc.values + kQuad * i);
      Vector* place = vector_at(lane() % kWarpRows, i % 8 + lane() / kWarpRows) + i / 8 * 8;
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    *reinterpret_cast<cute::uint128_t*>(place));
    }
    __syncwarp();
    first_ = reinterpret_cast<T*>(target.data);
    row_step_ = target.row_step;
    rows_ = same_in_warp(static_cast<int>(target.rows));
    columns_ = static_cast<int>(target.columns);
    is_aligned_ = all_in_warp(has_vectors<T>(target) && columns_ % kVector<T> == 0);
    sent_ = 0;
  }

  __device__ __forceinline__ void send_some() {
    if (sent_ >= rows_) return;
    const unsigned row = sent_ + lane() / kLanes;
    const unsigned place = lane() % kLanes;
    if (is_aligned_) {
      send_aligned(row, place);
    } else {
      send_shifted(row, place);
#pragma unroll
      for (int i = 0; i < kPasses * kRowsAtOnce; i += kWarpSize / kEdges)
        send_edge(sent_ + i + lane() / kEdges, lane() % kEdges);
    }
    __syncwarp();
    sent_ += kPasses * kRowsAtOnce;
  }

  __device__ __forceinline__ void send_all() {
#pragma unroll 1
    while (sent_ < rows_) send_some();
  }

 private:
  using Vector = Packed<T, kVector<T>>;
  static constexpr int kLanes = kColumns / kVector<T>;  // To a row.
  static constexpr int kRowsAtOnce = kWarpSize / kLanes;
  static constexpr int kPasses = 2;
  static constexpr int kEdges = 2 * kVector<T>;  // Lanes for a row's head and tail.

  // A row as a head up to its first aligned address, vectors, and a tail.
  struct Row {
    T* start;
    int columns;
    int head;
    int tail;  // Its first column.
  };

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }

  // Swizzled, so that neither a row's vectors nor a column's meet in a bank.
  [[nodiscard]] __device__ Vector* vector_at(unsigned row, unsigned vector) const {
    return reinterpret_cast<Vector*>(memory_) + (row * kLanes + (vector ^ row % 8));
  }
  [[nodiscard]] __device__ T* start_of(int row) const {
    return in_global_memory(first_) + row * row_step_;
  }

  __device__ __forceinline__ void send_aligned(int row, int place) const {
    Vector vectors[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) vectors[i] = *vector_at(row + i * kRowsAtOnce, place);
    T* own = start_of(row) + place * kVector<T>;
    const int rows = place * kVector<T> < columns_ ? rows_ : 0;
#pragma unroll
    for (int i = 0; i < kPasses; ++i, own += kRowsAtOnce * row_step_) {
      if (row + i * kRowsAtOnce < rows) store_packed(own, vectors[i]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Row split(int row) const {
    T* start = start_of(row);
    const int columns = row < rows_ ? columns_ : 0;
    const auto gap = -reinterpret_cast<std::uintptr_t>(start) % kVectorBytes / sizeof(T);
    const int head = min(static_cast<int>(gap), columns);
    return {start, columns, head, head + ((columns - head) & -kVector<T>)};
  }

  __device__ __forceinline__ void send_shifted(int row, unsigned place) const {
    Vector pairs[kPasses][2];
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i)
      pairs[i / 2][i % 2] = *vector_at(row + i / 2 * kRowsAtOnce, (place + i % 2) % kLanes);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const Row own = split(row + i * kRowsAtOnce);
      const Vector vector = shifted(pairs[i], own.head);
      if (const int first = own.head + place * kVector<T>; first < own.tail)
        store_packed(own.start + first, vector);
    }
  }

  __device__ __forceinline__ void send_edge(int row, int place) const {
    const Row own = split(row);
    const int column = place < own.head ? place : own.tail + place - own.head;
    const unsigned held = column % static_cast<unsigned>(kColumns);
    const T element = reinterpret_cast<T*>(vector_at(row, held / kVector<T>))[held % kVector<T>];
    if (column < own.columns) own.start[column] = element;
  }

  // The vector that starts `skipped` elements into the first.
  __device__ __forceinline__ static Vector shifted(const Vector (&pair)[2], int skipped) {
    std::uint32_t words[2 * Vector::kWords];
#pragma unroll
    for (int i = 0; i < 2 * Vector::kWords; ++i)
      words[i] = pair[i / Vector::kWords].words[i % Vector::kWords];
#pragma unroll
    for (int by = 2; by > 0; by /= 2) {
#pragma unroll
      for (int i = 0; i < Vector::kWords + by; ++i)
        words[i] = (skipped & 2 * by) != 0 ? words[i + by] : words[i];
    }
    Vector result;
#pragma unroll
    for (int i = 0; i < Vector::kWords; ++i)
      result.words[i] = __funnelshift_r(words[i], words[i + 1], 16 * skipped);
    return result;
  }

  std::byte* memory_;
  bool defers_;
  bool is_aligned_ = false;
  T* first_ = nullptr;
  int64_t row_step_ = 0;
  int rows_ = 0;
  int columns_ = 0;
  int sent_ = 0;
};

// Floats leave at once. They have taken six products, beside which that is short.
template <int kColumns>
class EpilogueBuffer<float, kColumns> {
 public:
  __device__ EpilogueBuffer(std::byte* memory, bool /*defers*/) : memory_(memory) {}

  [[nodiscard]] __device__ std::byte* memory() const { return memory_; }
  __device__ __forceinline__ void put(const MatrixView& target,
                                      Accumulator<float, kColumns>& acc) const {
    store_rows<float>(target, acc, memory_);
  }
  __device__ static void send_all() {}

 private:
  std::byte* memory_;
};

}  // namespace softfuse::cuda::sm90
