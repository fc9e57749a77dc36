// A tile of floats that lies in shared memory as pieces, and the products of a block of one
// warpgroup over such tiles. They stand in for a SharedTile and its products by mma.sync.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/common/tiles.cuh"
#include "cuda/sm90/split.cuh"

namespace softfuse::cuda::sm90 {

// Each 8 rows have their core matrices side by side, piece after piece. wgmma reads those either
// way.
template <int kColumns>
struct PieceTile {
  static constexpr int kCoreVectors = 8;
  static constexpr int kPieceVectors = kColumns;  // Of 8 rows.
  static constexpr int kGroupVectors = kPieces * kPieceVectors;

  std::byte* data;

  __device__ static PieceTile in(std::byte* memory) { return {memory}; }
  // Both are multiples of 8.
  [[nodiscard]] __device__ PieceTile from(int row, int column) const {
    return {vector_at(row, column)};
  }
  [[nodiscard]] __device__ std::byte* end(int rows) const { return vector_at(rows, 0); }

  // 8 neighbours. The thread then calls show_to_products(), and the block synchronises.
  __device__ __forceinline__ void write(int row, int column, const float* values) const {
    std::uint32_t words[kPieces * kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      split_pair<true>(values[2 * i], values[2 * i + 1], words + i, kQuad);
#pragma unroll
    for (const Piece piece : {kHigh, kMiddle, kLow})
      store_piece(vector_at(row, column) + piece * kPieceVectors * kVectorBytes, words, piece);
  }
  __device__ static void show_to_products() { cutlass::arch::fence_view_async_shared(); }

  // The descriptors of a `step`'s 16 terms, which are columns, or else rows.
  [[nodiscard]] __device__ __forceinline__ std::uint64_t columns_at(Piece piece, int step) const {
    return core_matrices_at(data, kCoreVectors, kGroupVectors) +
           (piece * kPieceVectors + 2 * step * kCoreVectors);
  }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t rows_at(Piece piece, int step) const {
    return core_matrices_at(data, kGroupVectors, kCoreVectors) +
           (piece * kPieceVectors + 2 * step * kGroupVectors);
  }

 private:
  [[nodiscard]] __device__ std::byte* vector_at(unsigned row, unsigned column) const {
    return data + (row / 8 * kGroupVectors + column + row % 8) * kVectorBytes;
  }
};

// The block fills kRows of a tile, with zeros where the source has nothing. Neighbouring threads
// take neighbouring rows, which lie in different banks.
template <int kRows, bool kInterleaves, int kColumns>
__device__ __forceinline__ void stage_pieces(PieceTile<kColumns> tile, const MatrixView& source) {
  constexpr int kStride = kWarpgroup / kDepth<float> * kFragmentSize;  // Of a thread's columns.
  constexpr int kAcross = kColumns / kStride;
  constexpr int kFragments = kRows / kDepth<float> * kAcross;
  const int first_row = warp_index() * 8 + lane_index() % 8;
  const int first_column = lane_index() / 8 * kFragmentSize;
  const auto row_of = [&](int i) { return first_row + i / kAcross * kDepth<float>; };
  const auto column_of = [&](int i) { return first_column + i % kAcross * kStride; };
  const auto source_row = [&](int i) { return kInterleaves ? interleaved(row_of(i)) : row_of(i); };
  const auto has = [&](int i, int at) {
    return source_row(i) < static_cast<int>(source.rows) &&
           column_of(i) + at < static_cast<int>(source.columns);
  };
  const float* first = in_global_memory(reinterpret_cast<const float*>(source.data));

  if (has_vectors<float>(source) && source.columns % kVector<float> == 0) {
    float values[kFragments][kFragmentSize] = {};
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int at = i % 2 * kVector<float>;
      if (has(i / 2, at))
        load_aligned<kVector<float>>(
            first + source_row(i / 2) * source.row_step + column_of(i / 2) + at,
            values[i / 2] + at);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) tile.write(row_of(i), column_of(i), values[i]);
  } else {
#pragma unroll 1
    for (int i = 0; i < kFragments; ++i) {
      float values[kFragmentSize];
#pragma unroll
      for (int at = 0; at < kFragmentSize; ++at)
        values[at] =
            has(i, at)
                ? first[source_row(i) * source.row_step + (column_of(i) + at) * source.column_step]
                : 0;
      tile.write(row_of(i), column_of(i), values);
    }
  }
  tile.show_to_products();
}

// sum += left times right transposed, over kBox columns; or if those are not the terms, left
// transposed times right, over kBox rows. The result is kBox x kFloatBox, from `first` in `sum`.
template <gmma::Major kMajor, int kAll, class LeftTile, class RightTile>
__device__ __forceinline__ void add_shared_product(Accumulator<float, kAll>& sum, int first,
                                                   LeftTile left, RightTile right) {
  using Mma = SharedInstruction<BFloat16, kFloatBox, kMajor, kMajor>;
  constexpr int kSteps = kFloatBox / 16;
  const auto at = [](auto tile, Piece piece, int step) {
    return kMajor == gmma::Major::K ? tile.columns_at(piece, step) : tile.rows_at(piece, step);
  };
  Accumulator<float, kFloatBox> parts[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    start_pieces<true, kSteps>(parts[half], [&](Piece of_left, Piece of_right, int step,
                                                gmma::ScaleOut keeps) {
      [&]<std::size_t... kSums>(std::index_sequence<kSums...> /*all*/) {
        Mma::fma(at(left, of_left, half * kSteps + step), at(right, of_right, half * kSteps + step),
                 parts[half].values[kSums]..., keeps);
      }(std::make_index_sequence<kFloatBox / 2>());
    });
  }
  await_and_add(sum, parts[0], first);
  await_and_add(sum, parts[1], first);
}

// As the multiply_add() of a SharedTile.
template <bool kTransposed, Range kRange = Range::kModerate, int kColumns, int kTileColumns>
__device__ __forceinline__ void multiply_add(Accumulator<float, kColumns>& acc,
                                             const Left<float>& left, PieceTile<kTileColumns> tile,
                                             int columns, bool /*tf32*/) {
  static_assert(!kTransposed);
  LeftPieces<true, kFloatBox> pieces([&](int half, int slot) { return left.words[half][slot]; });
#pragma unroll
  for (int first = 0; first < kColumns; first += kBox) {
    if (first > 0 && first >= columns) break;
    Accumulator<float, kBox> part;
    pieces.template start_product<gmma::Major::MN>(
        part, [&](Piece piece, int step) { return tile.from(0, first).rows_at(piece, step); });
    await_and_add(acc, part, first);
  }
}

}  // namespace softfuse::cuda::sm90
