// 16-bit tiles that TMA brings, and a warpgroup's GEMMs over them.
#pragma once

#include "cuda/common/strips.cuh"
#include "cuda/common/tiles.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kWarpsInGroup = kWarpgroup / kWarpSize;

// Swizzled, with a box for each kBox columns.
template <int kRows, int kSize>
struct BoxTile {
  static constexpr int kEachBoxBytes = kRows * kBoxRowBytes;
  static constexpr int kBytes = kSize / kBox * kEachBoxBytes;

  std::byte* data;

  __device__ static BoxTile in(std::byte* memory, int place) { return {memory + place * kBytes}; }

  [[nodiscard]] __device__ std::byte* box(int i) const { return data + i * kEachBoxBytes; }

  [[nodiscard]] __device__ std::byte* vector_at(int row, int vector) const {
    return swizzled(box(vector / kLineVectors), row, vector);
  }

  // For a product that takes fewer rows than the tile has. `row` is a multiple of 8.
  [[nodiscard]] __device__ BoxTile from_row(int row) const { return {data + row * kBoxRowBytes}; }

  // For one thread.
  __device__ __forceinline__ static void prefetch(const BoxSource& source, int row) {
#pragma unroll
    for (int box = 0; box < kSize / kBox; ++box) source.prefetch(row, box * kBox);
  }
  __device__ __forceinline__ void copy(const BoxSource& source, int row, std::uint64_t* barrier,
                                       int first_column = 0) const {
#pragma unroll
    for (int box = 0; box < kSize / kBox; ++box) {
      source.copy(data + box * kEachBoxBytes, row, first_column + box * kBox, barrier, 1);
    }
  }

  // For the `thread`th of so many `threads`.
  template <class IsZeroed>
  __device__ __forceinline__ void zero_rows(int thread, int threads,
                                            const IsZeroed& is_zeroed) const {
#pragma unroll 1
    for (int vector = thread; vector < kRows * kLineVectors; vector += threads) {
      if (!is_zeroed(vector / kLineVectors)) continue;
#pragma unroll
      for (int i = 0; i < kSize / kBox; ++i) reinterpret_cast<uint4*>(box(i))[vector] = {};
    }
  }

  // A warp's own copy, with zeros for the rows that `source` lacks.
  __device__ __forceinline__ void copy_only(const MatrixView& source) const {
    constexpr int kVectors = kSize / kBox * kLineVectors;
    const int vector = lane_index() % kVectors;
    const int bytes =
        clamped(2 * static_cast<int>(source.columns) - vector * kVectorBytes, 0, kVectorBytes);
#pragma unroll 1
    for (int row = lane_index() / kVectors; row < kRows; row += kWarpSize / kVectors) {
      const int own = row < static_cast<int>(source.rows) ? bytes : 0;
      const std::byte* from = source.data + 2 * row * source.row_step + vector * kVectorBytes;
      copy_bytes_or_zeros(vector_at(row, vector), from, own);
    }
    commit_staged();
    await_staged();
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
  }
};

// The descriptor of a tile's `i`th 16 columns, which are terms of a sum.
template <int kRows, int kSize>
__device__ __forceinline__ std::uint64_t columns_at(BoxTile<kRows, kSize> tile, int i) {
  using Layout = Boxes<gmma::Major::K>;
  return Layout::at(tile.data) + i / 4 * (tile.kEachBoxBytes / kVectorBytes) +
         i % 4 * Layout::kStep;
}

// Starts a GEMM of two operands in shared memory that overwrites `acc`.
template <class T, gmma::Major kLeft, int kRows, int kRightRows, int kTerms, class LeftAt>
__device__ __forceinline__ void start_product(Accumulator<float, kRows>& acc, const LeftAt& left_at,
                                              BoxTile<kRightRows, kTerms> right) {
  const auto issue = [&]<std::size_t... kSums>(int i, std::index_sequence<kSums...> /*all*/) {
    SharedInstruction<T, kRows, gmma::Major::K, kLeft>::fma(
        left_at(i), columns_at(right, i), acc.values[kSums]...,
        i == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  };
  forget(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kTerms / 16; ++i) issue(i, std::make_index_sequence<kRows / 2>());
  cute::warpgroup_commit_batch();
}

// Starts acc = the first kBox rows of left times right transposed.
template <class T, int kRows, int kLeftRows, int kSize>
__device__ __forceinline__ void start_dots(Accumulator<float, kRows>& acc,
                                           BoxTile<kLeftRows, kSize> left,
                                           BoxTile<kRows, kSize> right) {
  start_product<T, gmma::Major::K>(acc, [&](int i) { return columns_at(left, i); }, right);
}

// Starts acc = a box transposed times the first kRows of right transposed.
template <class T, int kTerms, int kRows, int kRightRows>
__device__ __forceinline__ void start_transposed_dots(Accumulator<float, kRows>& acc,
                                                      const std::byte* box,
                                                      BoxTile<kRightRows, kTerms> right) {
  using Layout = Boxes<gmma::Major::MN>;
  start_product<T, gmma::Major::MN>(
      acc, [&](int i) { return Layout::at(box) + i * Layout::kStep; }, right);
}

// Starts acc += left times the first kTerms rows of right. No instruction may need more
// registers than the kernel starts with, so in a large block each takes at most kWidest columns.
template <int kWidest = 4 * kBox, class T, int kTerms, int kRows, int kSize>
__device__ __forceinline__ void start_adding(Accumulator<float, kSize>& acc,
                                             Weights<T, kTerms>& left,
                                             BoxTile<kRows, kSize> right) {
  using Layout = Boxes<gmma::Major::MN>;
  constexpr int kWidth = kSize < kWidest ? kSize : kWidest;
  using Mma = decltype(instruction_for<T, kWidth>());
  const std::uint64_t rights = Layout::at(right.data, right.kEachBoxBytes);
  const auto issue = [&]<std::size_t... kSums>(int i, std::index_sequence<kSums...> /*all*/) {
    const std::uint32_t* own = left.words + 4 * i;
#pragma unroll
    for (int first = 0; first < kSize; first += kWidth) {
      const int vectors = i * Layout::kStep + first / kBox * right.kEachBoxBytes / kVectorBytes;
      Mma::fma(own[0], own[1], own[2], own[3], rights + vectors, acc.values[first / 2 + kSums]...);
    }
  };
#pragma unroll
  for (int i = 0; i < kTerms / 4; ++i) cute::warpgroup_fence_operand(left.words[i]);
  pin(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kTerms / 16; ++i) issue(i, std::make_index_sequence<kWidth / 2>());
  cute::warpgroup_commit_batch();
}

// Waits for all wgmma groups but the kNewest, and with that for `acc`.
template <int kNewest, int kColumns>
__device__ __forceinline__ void await_product(Accumulator<float, kColumns>& acc) {
  cute::warpgroup_wait<kNewest>();
  pin(acc);
}

}  // namespace softfuse::cuda::sm90
