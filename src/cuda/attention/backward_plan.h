// The order of work and the scratch memory of a backward pass in five products. Plain host code.
//
// A work tile keeps a block of keys with their gradients, and *visits* the tiles of rows that see
// them. q's gradient sums over the blocks, so each visit adds a term to an accumulator in global
// memory, and waits for its *turn* to do so.
#pragma once

#include "cuda/attention/plan.h"
#include "cuda/sm90/sizes.h"

namespace softfuse::cuda {

// Tables spare the mainloop all divisions by the axes of the batch. They count a *key head* for
// each matrix of k's gradient, whose *members* are the matrices of the scores that share it.
struct alignas(8) RowTile {
  int first_block;  // Before this and from `last_block`, it sees nothing.
  int last_block;
  int matrix;
  int tile;
  const std::uint8_t* mask_flags;  // Of its matrix.
};

// What spares a portable mainloop the search for a tile's rows.
struct alignas(kVectorBytes) TileRows {
  std::byte* q;  // Of its matrix.
  std::byte* upstream;
  int first_common;  // The keys that all of its rows see, if it is whole and needs no option but a
                     // small scale.
  int last_common;
};

// The tiles of rows that see a block of keys. Each number only grows, from zeros that mean none.
struct alignas(kVectorBytes) SeeingTiles {
  int first_from_end;
  int last;
  int last_key;  // That any of them sees, if the problem has padding.
};

// A block of keys, for all the heads that share it, or for a part of its visits to their rows.
struct KeyWorkTile {
  int head;
  int block;
  int part;
};

class BackwardPlan {
 public:
  // The problem has its tiling and its parts. Without a workspace, only the sizes are right.
  BackwardPlan(const AttentionGradientProblem& problem, const MatmulPlan& kernel,
               std::byte* workspace);

  // Blocks of keys add to q's gradient in ascending order, which is also the order of their
  // claims. Heads of a `group` take turns, a `run` of blocks each, so that a block starts once the
  // one before it is far enough ahead, and while their rows are still in L2.
  [[nodiscard]] SOFTFUSE_INLINE KeyWorkTile work_tile(unsigned index) const {
    const auto digit = [&](unsigned base) {
      const unsigned whole = index;
      index /= base;
      return static_cast<int>(whole - index * base);
    };
    const int part = digit(parts);
    const int in_run = digit(run);
    // The first group is the one that may be short, since the last has the gaps to fill.
    const unsigned in_first = first_group * runs;
    const bool is_first = index < in_first;
    index -= is_first ? 0 : in_first;
    const int in_group = digit(is_first ? first_group : group);
    const int block = digit(runs) * run + in_run;
    return {(is_first ? 0 : first_group + static_cast<int>(index) * group) + in_group, block, part};
  }

  // Of a tile of rows, among all of the problem's.
  [[nodiscard]] SOFTFUSE_INLINE int tile_index(int matrix, int tile) const {
    return matrix * row_tiles + tile;
  }
  // Of the accumulator that a block of keys adds to.
  [[nodiscard]] SOFTFUSE_INLINE int accumulator_index(int tile_index, int block) const {
    return (block & (copies - 1)) * all_tiles + tile_index;
  }

  int members;
  int blocks;  // Of a key head.
  int row_tiles;
  int all_tiles;
  int parts;
  int copies;  // Of q's accumulators. Where tiles of rows are few, blocks would queue for them.
  int group;
  int first_group;
  int run;
  int runs;
  unsigned work_tiles;
  int accumulator_terms;

  // These three start as zeros.
  unsigned* claimed;
  SeeingTiles* seeing;  // For each key head and block.
  int* turns;           // For each accumulator, one more than the last block that has added to it.
  std::size_t zeroed_bytes;

  RowTile* tiles;       // By key head, then by tile, then by member.
  TileRows* tile_rows;  // In the same order. The 16-bit kernels have other tables.
  std::byte* accumulators;
  std::size_t bytes;

 protected:
  template <class T>
  void place(T*& part, int64_t count);
};

// What a row's notes hold: its exponent and offset, and the span of keys that it sees.
inline constexpr int kRowNoteBytes = 16;

// What decides which steps a visit to a tile of rows takes.
struct alignas(kVectorBytes) TileNotes {
  int first_common;  // The keys that all of its rows see, but for the mask.
  int last_common;
  bool is_unusual;  // A row's scores are huge or NaN.
  bool is_unsafe;   // A row that counts for nothing holds a NaN or an infinity.
  bool has_lone;    // One key has all of a row's weight.
};

// For the 16-bit kernels, which read notes of their rows.
struct NotedBackwardPlan : BackwardPlan {
  NotedBackwardPlan(const AttentionGradientProblem& problem, const MatmulPlan& kernel,
                    std::byte* workspace);

  int64_t mask_row_bytes;
  bool has_aligned_mask;
  float exponent_scale;  // Of a raw score, to a power of two.
  float dropout_scale;

  TileNotes* tile_notes;  // In the order of `tiles`.
  std::byte* notes;       // Of the rows.
};

namespace sm90 {

// The rows in a piece of q's gradient, which has kBox columns. Each warpgroup needs one at least.
SOFTFUSE_INLINE constexpr int piece_rows(int rows, int size) {
  return size == kBox ? rows / 2 : rows;
}

struct alignas(kVectorBytes) KeyHead {
  BoxPlace k;
  BoxPlace v;
  int64_t offsets[2];  // Of the gradients of k and v, in elements.
};

struct alignas(kVectorBytes) TilePlace {
  BoxPlace q;
  BoxPlace upstream;
  const std::byte* mask;  // At its first row.
};

// Hopper's producer has few registers and little time, so it gets more tables.
struct HopperBackwardPlan : NotedBackwardPlan {
  HopperBackwardPlan(const AttentionGradientProblem& problem, const MatmulPlan& kernel,
                     std::byte* workspace);

  KeyHead* heads;
  TilePlace* places;  // In the order of `tiles`.
};

}  // namespace sm90
}  // namespace softfuse::cuda
