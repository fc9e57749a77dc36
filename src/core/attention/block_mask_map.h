// Finds the flags of a mask's blocks: see core/matmul/block_mask.h.
#pragma once

#include "core/matmul/block_mask.h"

namespace softfuse {

// The flags of a mask's entries of type T, from their bits: eight bytes at a time, in any order.
template <class T>
class MaskScan {
 public:
  using Word = std::uint64_t;

  SOFTFUSE_INLINE void add(Word entries) {
    shows_ |= entries ^ kLowBits * hidden();
    // A byte of 0 is the lowest one that borrows.
    changes_ |= std::is_same_v<T, Keep> ? (entries - kLowBits) & ~entries : entries;
  }

  SOFTFUSE_INLINE void add_one(T entry) {
    Word bits = 0;
    std::memcpy(&bits, &entry, sizeof entry);
    add(kLowBits * bits);
  }

  [[nodiscard]] SOFTFUSE_INLINE unsigned flags() const {
    constexpr Word kHighBits = kLowBits << (kBits - 1);
    // To add -0 changes nothing either.
    const Word changes = changes_ & (std::is_same_v<T, Keep> ? kHighBits : ~kHighBits);
    return (shows_ != 0 ? BlockMask::kShows : 0) | (changes != 0 ? BlockMask::kChanges : 0);
  }

 private:
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr Word kLowBits = ~Word{0} / (~Word{0} >> (64 - kBits));  // Of each entry.

  // false, or -inf.
  SOFTFUSE_INLINE static constexpr Word hidden() {
    if (std::is_same_v<T, Keep>) return 0;
    if (std::is_same_v<T, Float16>) return 0xfc00;
    if (std::is_same_v<T, BFloat16>) return 0xff80;
    return std::is_same_v<T, float> ? 0xff800000 : 0xfff0000000000000;
  }

  Word shows_ = 0;
  Word changes_ = 0;
};

struct BlockMaskMap {
  static constexpr int kSide = BlockMask::kSide;
  static constexpr unsigned kPartial = BlockMask::kShows | BlockMask::kChanges;

  Extent matrices{};  // The distinct ones.
  BatchedView mask{};
  std::uint8_t* flags = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE int64_t rows() const { return ceil_div(mask.first.rows, kSide); }
  [[nodiscard]] SOFTFUSE_INLINE int64_t columns() const {
    return ceil_div(mask.first.columns, kSide);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t blocks() const {
    return matrices.count * rows() * columns();
  }
  [[nodiscard]] int64_t count() const { return ceil_div(blocks(), kStrip); }
  static int64_t cost() { return kStrip * kSide * kSide / 16; }

  // Transposed, if that makes its rows contiguous.
  [[nodiscard]] SOFTFUSE_INLINE MatrixView block(int64_t index) const {
    const Span keys = tile_span(take_digit(index, columns()), kSide);
    const Span queries = tile_span(take_digit(index, rows()), kSide);
    const MatrixView own = mask.at(matrices, index).cut(queries, keys);
    return own.is_transposed() ? own.transposed() : own;
  }

  // Calls `visit(T{})` with the type of the mask's entries.
  template <class Visit>
  auto visit_entry(const Visit& visit) const {  // NOLINT(modernize-use-nodiscard): may be void.
    const DType dtype = mask.first.dtype;
    return dtype == DType::kBool ? visit(Keep{}) : visit_dtype<double>(dtype, visit);
  }

  // For the CPU. A GPU gives each block a warp.
  template <class Fragment>
  void solve(int64_t strip) const {
    visit_entry([&]<class T>(T /*entry*/) {
      scan_strip<T>(overlap({0, blocks()}, tile_span(strip, kStrip)));
    });
  }

 private:
  // Neighbouring blocks are read together, row by row, so that the hardware foresees the loads.
  static constexpr int kStrip = 32;

  template <class T>
  void scan_strip(Span indices) const {
    MatrixView views[kStrip];
    MaskScan<T> scans[kStrip];
    for (int i = 0; i < indices.size(); ++i) views[i] = block(indices.first + i);
    for (int row = 0; row < kSide; ++row) {
      for (int i = 0; i < indices.size(); ++i) {
        if (row >= views[i].rows || scans[i].flags() == kPartial) continue;
        scans[i] = with_row(scans[i], views[i], row);
      }
    }
    for (int i = 0; i < indices.size(); ++i) {
      flags[indices.first + i] = static_cast<std::uint8_t>(scans[i].flags());
    }
  }

  template <class T>
  static MaskScan<T> with_row(MaskScan<T> scan, const MatrixView& block, int row) {
    using Word = typename MaskScan<T>::Word;
    const T* entries = reinterpret_cast<const T*>(block.data) + row * block.row_step;
    if (block.columns == kSide && block.column_step == 1) {
      for (int key = 0; key < kSide; key += sizeof(Word) / sizeof(T)) {
        Word word = 0;
        std::memcpy(&word, entries + key, sizeof word);
        scan.add(word);
      }
    } else {
      for (int key = 0; key < block.columns; ++key) scan.add_one(entries[key * block.column_step]);
    }
    return scan;
  }
};

}  // namespace softfuse
