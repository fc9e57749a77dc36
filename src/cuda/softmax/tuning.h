// Every number that was chosen by measuring, on an H100. They leave a row's bits alone.
#pragma once

#include "cuda/common/limits.h"

namespace softfuse::cuda {

struct Tuning {
  // Short rows.
  int tile_threads = 64;
  int tile_bytes = 12 * kKiB;
  int tiles_per_multiprocessor = 16;  // Tiles shrink until there are this many.
  int widest_pitch = 2;      // In row lengths, of sliced rows that are copied as one stretch...
  int wide_gap_bytes = 128;  // ...unless they lie this far apart, and can skip shared memory.
  int sliced_threads = 128;  // In a block of those. Smaller ones would wait to be started.

  // Rows of segments.
  int warp_bytes = 8 * kKiB;              // A warp's share of a slice.
  int block_row_bytes = 104 * kKiB;       // The longest row that one block takes, given clusters.
  int slice_bytes = 32 * kKiB;            // A block's share of a longer row...
  int preferred_cluster = 8;              // ...until the cluster is this large;
  int largest_slice_bytes = 64 * kKiB;    // then slices grow to this, and then the cluster doubles.
  int cluster_shared_bytes = 113 * kKiB;  // Per block, so that two share a multiprocessor.
  int busy_segments = 8;  // Up to here, each warp of a block that keeps scores takes one.

  // Small arrays, where latency counts for more than bandwidth.
  int one_wave_bytes = 32768 * kKiB;  // Up to this in all, clusters are as large as they come.
  int direct_bytes = 4096 * kKiB;    // Up to this in all, rows of whole vectors skip shared memory.
  int few_rows_bytes = 8192 * kKiB;  // Up to this in all, a warp takes one segment...
  int few_block_row_bytes = 32 * kKiB;  // ...a block takes no longer a row than this...
  int spread_warps = 4;  // ...and streamed blocks are this small, to reach more multiprocessors.

  // The cooperative kernel.
  int cooperative_bytes = 16384 * kKiB;  // Smaller arrays stay in L2 between two launches.
  int cooperative_warp_bytes = 4 * kKiB;
  int stages = 3;  // For these, see SlicePlan.
  int patience = 1000;
  int small_slice = 7;  // Segments, where shared memory is short: eight warps with the messenger.
  int small_slice_blocks = 3;  // Such slices shrink until a multiprocessor holds this many blocks.

  // A strided axis.
  int columns = 32;  // Threads side by side in a tile.
  int column_threads = 128;

  // Backward passes over contiguous rows.
  int gradient_tile_bytes = 8 * kKiB;  // Of each array, in a block of short rows.
  int vector_threads = 128;            // In a block that has many rows.
  int block_segments = 16;             // The longest row that one block takes, given clusters.
  int slice_segments = 8;  // A block's share of a longer one, while the cluster can grow.
  int most_turns = 4;      // A warp's segments in a still longer row, which L2 must hold.
  int resident_threads =
      1024;  // On a multiprocessor, which a small batch of short rows should fill.

  // Other backward passes and losses. This one does decide the order of their sums.
  int reduction_fragments = 4;  // Per thread, until a row has a whole block.

  // Rows that are strided in x alone. These too decide the order of sums, but for the last.
  int transposed_lines = 16;
  int transposed_slice = 512;           // Entries in a block...
  int longest_transposed_slice = 1024;  // ...or up to this many, if the row is then read once.
  int transposed_lane_entries = 32;
  int transposed_lead = 128;  // A cluster fetches into L2 for the blocks this far ahead.
};

}  // namespace softfuse::cuda
