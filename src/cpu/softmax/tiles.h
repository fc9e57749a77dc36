// The vector kernels of the row operations, as the code that schedules them sees them.
//
// A tile is the rows that one thread takes together: one row, with vectors along it, or up to
// kColumns neighbouring rows, with a lane for each. A chunk is a stretch of a tile's entries that
// is reduced against its own max while it is in cache.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problems.h"
#include "cpu/simd/sizes.h"

namespace softfuse::cpu {

inline constexpr int kKeptChunks = 512;  // A row of up to this many may keep its exponentials.
inline constexpr int kColumns = 64;
inline constexpr int kColumnChunk = 256;

struct TileKernels {
  // Solves the tiles [first, last), whose rows are short enough for the scratch memory.
  void (*solve)(const RowProblem&, int64_t first, int64_t last, std::byte* scratch);
  // Writes the state of each row's entries in one chunk.
  void (*reduce_chunk)(const RowProblem&, int64_t tile, int64_t chunk, State<double>* states,
                       std::byte* scratch);
  // Writes the results for the chunks [first, last), given the state of each whole row.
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
