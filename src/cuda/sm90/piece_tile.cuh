// A tile of floats that lies in shared memory as pieces, and the products of a block of one
// warpgroup over such tiles. They stand in for a SharedTile and its products by mma.sync.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/common/tiles.cuh"
#include "cuda/sm90/pipeline.cuh"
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

  // 8 neighbours. Products see them after a fence for the async proxy, and a barrier.
  __device__ __forceinline__ void write(int row, int column, const float* values) const {
    std::uint32_t words[kPieces * kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      split_pair<true>(values[2 * i], values[2 * i + 1], words + i, kQuad);
#pragma unroll
    for (const Piece piece : {kHigh, kMiddle, kLow})
      store_piece(vector_at(row, column) + piece * kPieceVectors * kVectorBytes, words, piece);
  }

  // Or the compiler would keep every descriptor of a loop in a register of each thread.
  [[nodiscard]] __device__ PieceTile found_anew() const { return {held_in_register(data)}; }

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

// kRows of a tile on their way through the block's registers, with zeros where the source has
// nothing. Neighbouring threads take neighbouring rows, which lie in different banks.
template <int kRows, bool kInterleaves, int kColumns>
class FetchedRows {
 public:
  FetchedRows() = default;

  __device__ __forceinline__ explicit FetchedRows(const MatrixView& source) {
    const int row = kInterleaves ? interleaved(first_row()) : first_row();
    const int rows = static_cast<int>(source.rows) - row;
    const int columns = static_cast<int>(source.columns) - first_column();
    const float* first =
        in_global_memory(reinterpret_cast<const float*>(source.data)) + row * source.row_step;
    const auto for_each = [&]<int kWidth>(std::integral_constant<int, kWidth>, const auto& load) {
#pragma unroll
      for (int i = 0; i < kFragments * kFragmentSize; i += kWidth) {
        const int down = row_of(i / kFragmentSize);
        const int across = column_of(i / kFragmentSize) + i % kFragmentSize;
        if (down < rows && across < columns)
          load(first + down * source.row_step, first_column() + across, values_ + i);
      }
    };
    if (has_vectors<float>(source) && source.columns % kVector<float> == 0) [[likely]] {
      for_each(std::integral_constant<int, kVector<float>>(),
               [](const float* start, int column, float* values) {
                 load_aligned<kVector<float>>(start + column, values);
               });
    } else {
      for_each(std::integral_constant<int, 1>(), [&](const float* start, int column, float* value) {
        *value = start[column * source.column_step];
      });
    }
  }

  __device__ __forceinline__ void land(PieceTile<kColumns> tile) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      tile.from(row_of(i), column_of(i))
          .write(first_row(), first_column(), values_ + i * kFragmentSize);
  }

 private:
  static constexpr int kSide = kFloatBox;  // Of a square, of which a thread has one fragment.
  static constexpr int kAcross = kColumns / kSide;
  static constexpr int kFragments = kRows / kSide * kAcross;

  __device__ static int first_row() {
    return static_cast<int>(threadIdx.x / kWarpSize * 8 + threadIdx.x % 8);
  }
  __device__ static int first_column() { return lane_index() / 8 * kFragmentSize; }
  __device__ static int row_of(int fragment) { return fragment / kAcross * kSide; }
  __device__ static int column_of(int fragment) { return fragment % kAcross * kSide; }

  float values_[kFragments * kFragmentSize] = {};
};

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
  left = left.found_anew();
  right = right.found_anew();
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
  tile = tile.found_anew();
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
