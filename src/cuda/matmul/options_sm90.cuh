// The mask and the dropout of a consumer's two rows, in Hopper's softmax_matmul. They act before
// and after the plain online softmax, so most tiles still need no max.
#pragma once

#include "cuda/matmul/stages_sm90.cuh"
#include "cuda/matmul/tile_bits_sm90.cuh"

namespace softfuse::cuda::sm90 {

template <class T, Options kOptions>
class TileOptions {
 public:
  template <class Rows>
  __device__ __forceinline__ TileOptions(const Block& block, const MatmulWorkTile& work_tile,
                                         const Rows& rows, int own_row)
      : block_(block), added_(block.added_rows(work_tile), own_row) {
    if (!drops()) return;
    dropout_ = block.problem.dropout_of(rows.index(0));
    dropout_.seed = __shfl_sync(~0U, dropout_.seed, 0);  // For the warp's own registers.
    second_row_ = block.problem.dropout_of(rows.index(1)).row;
  }

  // A thread's entries of a stage, with -inf for those that a boolean mask hides.
  template <class Reader>
  [[nodiscard]] __device__ __forceinline__ Left<T> read(const Reader& reader, KeyTile tile,
                                                        int stage) const {
    if constexpr (kOptions != Options::kNone) {
      if (block_.has_bits<kOptions>(tile)) {
        const TileBits shown{block_.mask_bits(stage)[threadIdx.x]};
        return hide_others(shown, reader.read(block_.scores(stage)));
      }
    }
    return reader.read(block_.scores(stage));
  }

  [[nodiscard]] __device__ __forceinline__ Left<T> added(int stage) const {
    return added_.read(block_.added(stage));
  }

  // The plan has seen that tiles start where blocks of draws do.
  __device__ __forceinline__ void drop(int key, float (&weights)[2][kRowSlots<T>]) const {
    if (!drops()) return;
    constexpr int kBlocks = TileBits::kKeys / kDrawsPerBlock;
    Draws draws[2][kBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      RowDropout own = dropout_;
      if (i % 2 == 1) own.row = second_row_;
      draws[i % 2][i / 2] =
          own.block_at(key + TileBits::kKeys * place_in_quad() + i / 2 * kDrawsPerBlock);
    }
    const TileBits dropped = TileBits::deal([&](int half, int at) {
      return draws[half][at / kDrawsPerBlock].is_below(at % kDrawsPerBlock, dropout_.threshold);
    });
#pragma unroll
    for (int i = 0; i < 2 * kRowSlots<T>; ++i) {
      if (dropped.has(i % 2, i / 2)) weights[i % 2][i / 2] = 0;
    }
  }

 private:
  [[nodiscard]] __device__ bool drops() const {
    return kOptions == Options::kAny && block_.problem.dropout.active;
  }

  __device__ __forceinline__ static Left<T> hide_others(TileBits shown, Left<T> raw) {
    const float nothing[] = {-kInfinity<float>, -kInfinity<float>};
    const std::uint32_t hidden = Left<T>::word_of(nothing);
#pragma unroll
    for (int i = 0; i < 2 * Left<T>::kWords; ++i) {
      const unsigned kept = shown.spread(i % 2, i / 2);
      std::uint32_t& word = raw.words[i % 2][i / 2];
      word = (word & kept) | (hidden & ~kept);
    }
    return raw;
  }

  const Block& block_;
  ShiftedRows<T> added_;
  RowDropout dropout_{};
  std::uint64_t second_row_ = 0;
};

}  // namespace softfuse::cuda::sm90
