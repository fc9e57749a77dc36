// Dropout. An entry's draw is 16 bits of Philox4x32-10 (Salmon et al., 2011), whose key is the seed
// and whose counter is (position / 8, row), both in the array's logical order.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/layout.h"

namespace softfuse {

inline constexpr int kDrawsPerBlock = 8;

SOFTFUSE_INLINE std::uint64_t wide_product(std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
  // The compiler would multiply in 64 bits, and spend an instruction on the upper half's zeros.
  std::uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return std::uint64_t{a} * b;
#endif
}

// The draws of 8 entries in a row, the first in the lowest bits.
struct Draws {
  std::uint64_t low;
  std::uint64_t high;

  SOFTFUSE_INLINE static Draws philox(std::uint64_t key, std::uint64_t block, std::uint64_t row) {
    const auto upper = [](std::uint64_t both) { return static_cast<std::uint32_t>(both >> 32U); };
    std::uint32_t words[] = {static_cast<std::uint32_t>(block), upper(block),
                             static_cast<std::uint32_t>(row), upper(row)};
    SOFTFUSE_UNROLL
    for (std::uint32_t round = 0; round < 10; ++round) {
      const std::uint64_t first = wide_product(0xD2511F53, words[0]);
      const std::uint64_t second = wide_product(0xCD9E8D57, words[2]);
      words[0] = upper(second) ^ words[1] ^ (static_cast<std::uint32_t>(key) + round * 0x9E3779B9U);
      words[1] = static_cast<std::uint32_t>(second);
      words[2] = upper(first) ^ words[3] ^ (upper(key) + round * 0xBB67AE85U);
      words[3] = static_cast<std::uint32_t>(first);
    }
    return {.low = std::uint64_t{words[1]} << 32U | words[0],
            .high = std::uint64_t{words[3]} << 32U | words[2]};
  }

  // The 8 that begin `skip` into these and go on in `next`.
  [[nodiscard]] SOFTFUSE_INLINE Draws from(unsigned skip, const Draws& next) const {
    const unsigned bits = skip % 4 * 16;
    const auto join = [&](std::uint64_t a, std::uint64_t b) {
      return a >> bits | b << 1U << (63 - bits);
    };
    const std::uint64_t middle = skip < 4 ? high : next.low;
    return {.low = join(skip < 4 ? low : high, middle),
            .high = join(middle, skip < 4 ? next.low : next.high)};
  }

  [[nodiscard]] SOFTFUSE_INLINE bool is_below(int i, std::uint32_t threshold) const {
    const auto word = static_cast<std::uint32_t>((i < 4 ? low : high) >> (i % 4 / 2 * 32));
    // An upper half is compared where it lies.
    return (i % 2 == 0 ? word << 16U : word) < threshold;
  }
};

// The dropout of one row.
struct RowDropout {
  std::uint64_t seed;
  std::uint64_t row;
  int64_t start;  // Of the entries in their whole row.
  std::uint32_t threshold;

  // The block that has an entry's draw.
  [[nodiscard]] SOFTFUSE_INLINE Draws block_at(int64_t entry) const {
    return Draws::philox(seed, (start + entry) >> 3, row);
  }

  // For the 8 entries from `entry`, which may lie up to 7 before the row.
  [[nodiscard]] SOFTFUSE_INLINE Draws draws(int64_t entry) const {
    const auto skip = static_cast<unsigned>((start + entry) & (kDrawsPerBlock - 1));
    const Draws own = block_at(entry);
    return skip == 0 ? own : own.from(skip, block_at(entry + kDrawsPerBlock));
  }

  [[nodiscard]] SOFTFUSE_INLINE bool drops(int64_t entry) const {
    return block_at(entry).is_below(static_cast<int>((start + entry) % kDrawsPerBlock), threshold);
  }

  // Calls `visit(i, dropped)` for the `count` entries from `first`.
  SOFTFUSE_EITHER_SIDE
  template <class Visit>
  SOFTFUSE_INLINE void for_each(int64_t first, int count, const Visit& visit) const {
#ifdef __CUDA_ARCH__
    SOFTFUSE_UNROLL
    for (int at = 0; at < count; at += kDrawsPerBlock) {
      const Draws block = draws(first + at);
      SOFTFUSE_UNROLL
      for (int i = 0; i < kDrawsPerBlock; ++i) {
        if (at + i < count) visit(at + i, block.is_below(i, threshold));
      }
    }
#else
    for_each_in_bulk(first, count, visit);
#endif
  }

  // For a CPU: one loop makes the draws and another uses them, and compilers vectorise both.
  SOFTFUSE_EITHER_SIDE
  template <class Visit>
  SOFTFUSE_INLINE void for_each_in_bulk(int64_t first, int count, const Visit& visit) const {
    constexpr int kMostBlocks = 128;
    constexpr int kSideBySide = 16;  // They take as long as a few do one by one.
    const auto least_kept = static_cast<std::uint16_t>(threshold >> 16U);
    for (int done = 0; done < count;) {
      const int64_t position = start + first + done;
      const auto skip = static_cast<int>(position & (kDrawsPerBlock - 1));
      const int size = smaller(count - done, kMostBlocks * kDrawsPerBlock - skip);
      int blocks = ceil_div(skip + size, kDrawsPerBlock);
      if (blocks % kSideBySide > kSideBySide / 4) blocks = round_up(blocks, kSideBySide);
      Draws made[kMostBlocks];
      for (int i = 0; i < blocks; ++i) made[i] = Draws::philox(seed, (position >> 3) + i, row);
      std::uint16_t halves[kMostBlocks * kDrawsPerBlock];
      std::memcpy(halves, made, blocks * sizeof(Draws));
      for (int i = 0; i < size; ++i) visit(done + i, halves[skip + i] < least_kept);
      done += size;
    }
  }
};

struct Dropper {
  bool active = false;
  std::uint32_t threshold = 0;  // Its upper half is the least draw that is kept.
  double scale = 1;             // Of the others.
  std::uint64_t seed = 0;
  Operand seed_array{};   // In place of `seed`, if present.
  Strides logical_row{};  // Gives a row's index in row-major order.

  [[nodiscard]] SOFTFUSE_INLINE RowDropout of(const Extent& rows, int64_t row,
                                              int64_t start) const {
    return {.seed = seed_array.present() ? seed_array.integer_at(0) : seed,
            .row = static_cast<std::uint64_t>(offset_of(rows, logical_row, row)),
            .start = start,
            .threshold = threshold};
  }
};

}  // namespace softfuse
