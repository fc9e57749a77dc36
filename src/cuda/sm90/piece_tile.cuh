// A tile of floats that lies in shared memory as pieces, and the products of a block of one
// warpgroup over such tiles. They stand in for a SharedTile and its products by mma.sync.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/common/tiles.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/split.cuh"

namespace softfuse::cuda::sm90 {

// Each 8 rows have their pieces one after another, as swizzled boxes that wgmma reads either way.
template <int kColumns>
struct PieceTile {
  static constexpr int kBoxColumns = kColumns < kBox ? kColumns : kBox;
  static constexpr int kRowBytes = 2 * kBoxColumns;
  static constexpr int kPieceBytes = 8 * 2 * kColumns;  // Of 8 rows.
  static constexpr int kGroupBytes = kPieces * kPieceBytes;

  std::byte* data;

  __device__ static PieceTile in(std::byte* memory) { return {aligned_for_swizzle(memory)}; }
  // From a multiple of 8 rows, and of kBox columns.
  [[nodiscard]] __device__ PieceTile from(unsigned row, unsigned column) const {
    return {data + row / 8 * kGroupBytes + column / kBox * kSwizzleBytes};
  }
  [[nodiscard]] __device__ std::byte* end(int rows) const { return from(rows, 0).data; }

  // 4 or 8 neighbours. Products see them after a fence for the async proxy, and a barrier.
  template <int kCount>
  __device__ __forceinline__ void write(unsigned row, unsigned column, const float* values) const {
    constexpr int kWords = kCount / 2;
    Packed<BFloat16, kCount> pieces[kPieces];
    std::uint32_t words[kPieces * kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      split_pair<true>(values[2 * i], values[2 * i + 1], words + i, kWords);
    memcpy(pieces, words, sizeof pieces);
    const unsigned plain = row % 8 * kRowBytes + 2 * (column % kBox);
    std::byte* first = from(row, column).data + (plain ^ plain / kBoxRowBytes * kVectorBytes);
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      *reinterpret_cast<Packed<BFloat16, kCount>*>(first + i * kPieceBytes) = pieces[i];
  }

  // Or the compiler would keep every descriptor of a loop in a register of each thread.
  [[nodiscard]] __device__ PieceTile found_anew() const { return {held_in_register(data)}; }

  // The descriptor of a `step`'s 16 terms, which are columns of one box if K-major, and otherwise
  // rows.
  template <gmma::Major kMajor>
  [[nodiscard]] __device__ __forceinline__ std::uint64_t at(FloatPiece piece, int step) const {
    cute::GmmaDescriptor layout;
    layout.bitfield.leading_byte_offset_ = 1;
    layout.bitfield.stride_byte_offset_ = kGroupBytes / kVectorBytes;
    layout.bitfield.layout_type_ = static_cast<std::uint8_t>(
        kBoxColumns == kBox ? gmma::LayoutType::B128 : gmma::LayoutType::B64);
    constexpr int kStepBytes = 2 * (kMajor == gmma::Major::K ? kVectorBytes : kGroupBytes);
    return descriptor_of(layout, data) + (piece * kPieceBytes + step * kStepBytes) / kVectorBytes;
  }
};

// Unlike a load under a condition, it leaves the compiler no copy to make, which would wait for it.
__device__ __forceinline__ void load_vector_if(bool loads, const float* source,
                                               float (&values)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
               : "+f"(values[0]), "+f"(values[1]), "+f"(values[2]), "+f"(values[3])
               : "l"(__cvta_generic_to_global(source)), "r"(static_cast<int>(loads)));
}

// kRows of a tile on their way through the block's registers, with zeros where the source has
// nothing. Half a warp takes a row of a box. A source without aligned vectors is copied at once.
template <int kRows, bool kInterleaves, int kColumns>
class FetchedRows {
 public:
  FetchedRows() = default;

  __device__ __forceinline__ FetchedRows(PieceTile<kColumns> tile, const MatrixView& source)
      : is_pending_(has_vectors<float>(source) && source.columns % kWidth == 0) {
    if (!is_pending_) [[unlikely]]
      copy_elements(tile, source);
    const int rows = is_pending_ ? static_cast<int>(source.rows) - first_row() : 0;
    const int columns = static_cast<int>(source.columns) - first_column();
    const float* first = reinterpret_cast<const float*>(source.data) +
                         first_row() * source.row_step + first_column();
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      load_vector_if(down(i) < rows && across(i) < columns,
                     first + down(i) * source.row_step + across(i), values_[i]);
  }

  __device__ __forceinline__ void land(PieceTile<kColumns> tile) const {
    if (!is_pending_) return;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) write(tile, i, values_[i]);
  }

 private:
  static constexpr int kWidth = kVector<float>;
  static constexpr int kRowLanes = kBox / kWidth;
  static constexpr int kBoxes = kColumns / kBox;
  static constexpr int kVectors = kRows * kColumns / kWidth / kWarpgroup;  // Of a thread.

  __device__ static int first_row() { return static_cast<int>(threadIdx.x / kRowLanes); }
  __device__ static int first_column() {
    return static_cast<int>(threadIdx.x % kRowLanes * kWidth);
  }
  __device__ static int down(int vector) { return vector / kBoxes * (kWarpgroup / kRowLanes); }
  __device__ static int across(int vector) { return vector % kBoxes * kBox; }

  __device__ __forceinline__ static void write(PieceTile<kColumns> tile, int vector,
                                               const float* values) {
    const int row = kInterleaves ? interleaved(first_row()) + interleaved(down(vector))
                                 : first_row() + down(vector);
    tile.template write<kWidth>(row, first_column() + across(vector), values);
  }

  __device__ __forceinline__ static void copy_elements(PieceTile<kColumns> tile,
                                                       const MatrixView& source) {
#pragma unroll 1
    for (int i = 0; i < kVectors; ++i) {
      const MatrixView own =
          source.cut({first_row() + down(i), kRows}, {first_column() + across(i), kColumns});
      const float* first = in_global_memory(reinterpret_cast<const float*>(own.data));
      float values[kWidth];
#pragma unroll
      for (int at = 0; at < kWidth; ++at)
        values[at] = own.rows > 0 && at < own.columns ? first[at * own.column_step] : 0;
      write(tile, i, values);
    }
  }

  bool is_pending_ = false;
  float values_[kVectors][kWidth] = {};
};

// sum += left times right transposed, over kBox columns; or if those are not the terms, left
// transposed times right, over kBox rows. The result is kBox x kFloatBox, from `first` in `sum`.
// The second half of the terms may be left out.
template <gmma::Major kMajor, int kHalves = 2, int kAll, class LeftTile, class RightTile>
__device__ __forceinline__ void add_shared_product(Accumulator<float, kAll>& sum, int first,
                                                   LeftTile left, RightTile right) {
  using Mma = SharedInstruction<BFloat16, kFloatBox, kMajor, kMajor>;
  constexpr int kSteps = kFloatBox / 16;
  left = left.found_anew();
  right = right.found_anew();
  Accumulator<float, kFloatBox> parts[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    start_pieces<true, kSteps>(
        parts[half], [&](FloatPiece of_left, FloatPiece of_right, int step, gmma::ScaleOut keeps) {
          [&]<std::size_t... kSums>(std::index_sequence<kSums...> /*all*/) {
            Mma::fma(left.template at<kMajor>(of_left, half * kSteps + step),
                     right.template at<kMajor>(of_right, half * kSteps + step),
                     parts[half].values[kSums]..., keeps);
          }(std::make_index_sequence<kFloatBox / 2>());
        });
  }
#pragma unroll
  for (Accumulator<float, kFloatBox>& part : parts) await_and_add(sum, part, first);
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
    pieces.template start_product<gmma::Major::MN>(part, [&](FloatPiece piece, int step) {
      return tile.from(0, first).template at<gmma::Major::MN>(piece, step);
    });
    await_and_add(acc, part, first);
  }
}

}  // namespace softfuse::cuda::sm90
