// 16-bit tiles that TMA brings, and a warpgroup's two kinds of GEMM over them.
#pragma once

#include "cuda/common/tiles.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kWarpsInGroup = kWarpgroup / kWarpSize;

__device__ inline std::byte* memory_for_boxes() {
  std::byte* memory = dynamic_shared_memory();
  return held_in_register(memory + -cute::cast_smem_ptr_to_uint(memory) % kSwizzleBytes);
}

// Swizzled, with a box for each kBox columns.
template <int kRows, int kSize>
struct BoxTile {
  static constexpr int kEachBoxBytes = kRows * kBoxRowBytes;
  static constexpr int kBytes = kSize / kBox * kEachBoxBytes;

  std::byte* data;

  __device__ static BoxTile in(std::byte* memory, int place) { return {memory + place * kBytes}; }

  // For one thread.
  __device__ __forceinline__ void copy(const BoxSource& source, int row, std::uint64_t* barrier,
                                       int first_column = 0) const {
#pragma unroll
    for (int box = 0; box < kSize / kBox; ++box) {
      source.copy(data + box * kEachBoxBytes, row, first_column + box * kBox, barrier, 1);
    }
  }

  // A warp's own copy, with zeros for the rows that `source` lacks or that it does not `keep`. A
  // weight of 0 would not silence their NaN.
  template <class Keeps>
  __device__ __forceinline__ void copy_only(const MatrixView& source, const Keeps& keeps) const {
    constexpr int kVectors = kSize / kBox * kLineVectors;
    const int vector = lane_index() % kVectors;
    const int bytes =
        clamped(2 * static_cast<int>(source.columns) - vector * kVectorBytes, 0, kVectorBytes);
    const unsigned box = cute::cast_smem_ptr_to_uint(data) + vector / kLineVectors * kEachBoxBytes;
#pragma unroll 1
    for (int row = lane_index() / kVectors; row < kRows; row += kWarpSize / kVectors) {
      const unsigned target = box + row * kBoxRowBytes + (vector ^ row) % 8 * kVectorBytes;
      const int own = row < static_cast<int>(source.rows) && keeps(row) ? bytes : 0;
      const std::byte* from = source.data + 2 * row * source.row_step + vector * kVectorBytes;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(from),
                   "r"(own));
    }
    commit_staged();
    await_staged();
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
  }
};

// Starts acc = left times right transposed.
template <class T, int kRows, int kSize>
__device__ __forceinline__ void start_dots(Accumulator<float, kRows>& acc,
                                           BoxTile<kBox, kSize> left, BoxTile<kRows, kSize> right) {
  using Layout = Boxes<gmma::Major::K>;
  const std::uint64_t lefts = Layout::at(left.data);
  const std::uint64_t rights = Layout::at(right.data);
  const auto issue = [&]<std::size_t... kSums>(int i, std::index_sequence<kSums...> /*all*/) {
    const auto step = [&](int box_bytes) {
      return i / 4 * (box_bytes / kVectorBytes) + i % 4 * Layout::kStep;
    };
    SharedInstruction<T, kRows, gmma::Major::K>::fma(
        lefts + step(left.kEachBoxBytes), rights + step(right.kEachBoxBytes), acc.values[kSums]...,
        i == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  };
  pin(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kSize / 16; ++i) issue(i, std::make_index_sequence<kRows / 2>());
  cute::warpgroup_commit_batch();
}

// The accumulator of one GEMM, rounded to be the left operand of the next.
template <class T, int kTerms>
struct Weights {
  std::uint32_t words[kTerms / 4];

  __device__ __forceinline__ explicit Weights(const Accumulator<float, kTerms>& acc) {
#pragma unroll
    for (int i = 0; i < kTerms / 4; ++i) words[i] = Left<T>::word_of(acc.values + 2 * i);
  }

  // Starts acc += these times right.
  template <int kSize>
  __device__ __forceinline__ void start_adding(Accumulator<float, kSize>& acc,
                                               BoxTile<kTerms, kSize> right) {
    using Layout = Boxes<gmma::Major::MN>;
    using Mma = decltype(instruction_for<T, kSize>());
    const std::uint64_t rights = Layout::at(right.data, right.kEachBoxBytes);
    const auto issue = [&]<std::size_t... kSums>(int i, std::index_sequence<kSums...> /*all*/) {
      const std::uint32_t* own = words + 4 * i;
      Mma::fma(own[0], own[1], own[2], own[3], rights + i * Layout::kStep, acc.values[kSums]...);
    };
#pragma unroll
    for (int i = 0; i < kTerms / 4; ++i) cute::warpgroup_fence_operand(words[i]);
    pin(acc);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kTerms / 16; ++i) issue(i, std::make_index_sequence<kSize / 2>());
    cute::warpgroup_commit_batch();
  }
};

// Waits for all wgmma groups but the kNewest, and with that for `acc`.
template <int kNewest, int kColumns>
__device__ __forceinline__ void await_product(Accumulator<float, kColumns>& acc) {
  cute::warpgroup_wait<kNewest>();
  pin(acc);
}

}  // namespace softfuse::cuda::sm90
