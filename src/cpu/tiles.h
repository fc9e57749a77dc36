// The vector kernels of the row operations, as the code that schedules them sees them.
//
// A tile is the rows that one thread takes together: one row, with vectors along it, or up to
// kColumns neighbouring rows, with a lane for each. A leaf is a stretch of a tile's entries that is
// reduced against its own max while it is in cache.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/problems.h"

namespace softfuse::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kRunSize = 512;
inline constexpr int kRowLeaf = 2048;
inline constexpr int kKeptLeaves = 512;  // A row of up to this many may keep its exponentials.
inline constexpr int kColumns = 64;
inline constexpr int kColumnLeaf = 256;

// Leaves merge pairwise, in a tree that splits [first, last) after the largest power of two. Its
// shape depends on the row's length alone, whichever threads compute the subtrees.
inline int64_t tree_middle(int64_t first, int64_t last) {
  return first + static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(last - first - 1)));
}

// The merge of state_at(i) over [first, last) in that tree. It asks for them in order.
template <class StateAt>
State<double> merge_in_order(int64_t first, int64_t last, const StateAt& state_at) {
  if (last - first == 1) return state_at(first);
  const int64_t middle = tree_middle(first, last);
  const State<double> earlier = merge_in_order(first, middle, state_at);
  return merge(earlier, merge_in_order(middle, last, state_at));
}

// Of a product's tile: an odd number of cache lines.
inline int64_t tile_row_bytes(int64_t columns, int64_t element_bytes) {
  return (ceil_div(columns * element_bytes, kCacheLine) | 1) * kCacheLine;
}

// For a prefetch: an address and not a pointer, since it may lie past the array.
inline std::uintptr_t address_of(const Operand& array, int64_t offset) {
  return reinterpret_cast<std::uintptr_t>(array.data) + offset * size_of(array.dtype);
}

// An entry that top-k may choose. The better one sorts first.
struct Candidate {
  std::uint64_t key;
  int64_t index;

  friend bool operator<(const Candidate& a, const Candidate& b) {
    return a.key != b.key ? a.key > b.key : a.index < b.index;
  }
};

// Under 2k candidates wait for the next run's.
inline int64_t room_for_choice(int64_t k, int64_t entries) {
  return clamped(2 * k + kRunSize, 0, entries);
}

struct TileKernels {
  // Solves the tiles [first, last), whose rows are short enough for the scratch memory.
  void (*solve)(const RowProblem&, int64_t first, int64_t last, std::byte* scratch);
  // Writes the state of each row's entries in one leaf.
  void (*reduce_leaf)(const RowProblem&, int64_t tile, int64_t leaf, State<double>* states,
                      std::byte* scratch);
  // Writes the results for the leaves [first, last), given the state of each whole row.
  void (*normalise)(const RowProblem&, int64_t tile, int64_t first, int64_t last,
                    const State<double>* states, std::byte* scratch);
};

// For the current instruction set.
TileKernels row_kernels(const RowProblem& problem);
TileKernels column_kernels(const RowProblem& problem);

// A tile of columns never crosses the end of the innermost row axis, so its rows are evenly spaced.
struct ColumnTile {
  int64_t first_row;
  int rows;

  static int64_t per_axis(const Extent& rows) { return ceil_div(rows.size[0], kColumns); }
  static int64_t count(const Extent& rows) { return rows.count / rows.size[0] * per_axis(rows); }
  static ColumnTile at(const Extent& rows, int64_t tile) {
    const int64_t within = tile % per_axis(rows) * kColumns;
    const int64_t left = rows.size[0] - within;
    return {.first_row = tile / per_axis(rows) * rows.size[0] + within,
            .rows = left < kColumns ? static_cast<int>(left) : kColumns};
  }
};

}  // namespace softfuse::cpu
