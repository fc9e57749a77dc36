// Every number that was chosen by measuring, on an H100. None of them changes a row's bits.
#pragma once

namespace softfuse::cuda {

inline constexpr int kKiB = 1024;

struct Tuning {
  // Short rows.
  int tile_threads = 64;
  int tile_bytes = 12 * kKiB;
  int tiles_per_multiprocessor = 16;  // Tiles shrink until there are this many.

  // Rows of segments.
  int warp_bytes = 8 * kKiB;            // A warp's share of a slice.
  int block_row_bytes = 104 * kKiB;     // The longest row that one block takes.
  int slice_bytes = 32 * kKiB;          // A block's share of a longer row...
  int preferred_cluster = 8;            // ...until the cluster is this large;
  int largest_slice_bytes = 64 * kKiB;  // then slices grow to this, and then the cluster again.
  int few_rows_bytes = 8192 * kKiB;     // Below this in all, long rows are spread over the chip.
  int spread_row_bytes = 32 * kKiB;     // Rows up to this long are not worth a second launch.
  int spread_warps = 4;
  int cooperative_warp_bytes = 4 * kKiB;
  int cooperative_bytes = 16384 * kKiB;  // Smaller arrays stay in L2 between two launches.

  // A strided axis.
  int columns = 32;  // Threads side by side in a tile.
  int column_threads = 128;
};

}  // namespace softfuse::cuda
