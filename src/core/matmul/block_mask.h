// What a mask does to each block of the scores, so that kernels need not read it to find out.
#pragma once

#include "core/product.h"

namespace softfuse {

struct BlockMask {
  static constexpr int kSide = 64;

  // A block's flags. One without kShows is empty, and one without kChanges is full.
  static constexpr unsigned kShows = 1;    // Some score stays visible.
  static constexpr unsigned kChanges = 2;  // Some score is hidden, or has something added.

  // A matrix of flags for each distinct matrix of the mask. Like the mask, it may have only one row
  // or column for all. Without any, every block has both flags.
  std::uint8_t* flags = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  Extent batch{};
  Strides strides{};

  // The flags of one matrix of the scores.
  struct OfMatrix {
    const std::uint8_t* flags;
    int64_t rows;
    int64_t columns;

    // Of the blocks that a tile touches. The tile is not empty, and may pass the matrix's end.
    [[nodiscard]] SOFTFUSE_INLINE unsigned of(Span queries, Span keys) const {
      if (flags == nullptr) return kShows | kChanges;
      const Span down = blocks_of(queries, rows);
      const Span across = blocks_of(keys, columns);
      unsigned all = 0;
      SOFTFUSE_ROLLED
      for (int64_t i = down.first; i < down.last; ++i) {
        SOFTFUSE_ROLLED
        for (int64_t j = across.first; j < across.last; ++j) all |= flags[i * columns + j];
      }
      return all;
    }
    [[nodiscard]] SOFTFUSE_INLINE bool hides(Span queries, Span keys) const {
      return (of(queries, keys) & kShows) == 0;
    }
  };

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return rows > 0; }

  [[nodiscard]] SOFTFUSE_INLINE OfMatrix at(int64_t matrix) const {
    return {present() ? flags + offset_of(batch, strides, matrix) : nullptr, rows, columns};
  }

 private:
  SOFTFUSE_INLINE static Span blocks_of(Span entries, int64_t blocks) {
    return {clamped(entries.first / kSide, 0, blocks - 1),
            clamped(ceil_div(entries.last, kSide), 1, blocks)};
  }
};

}  // namespace softfuse
