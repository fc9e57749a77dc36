// Which sequences the decoding kernel takes, and how their keys are shared among its blocks.
//
// A sequence's *unit* is its queries in all the heads that share a key head. A block takes 16 rows
// of a unit and a part of its keys, so with few queries each key is read once.
#pragma once

#include "core/attention/pages.h"
#include "cuda/common/tile_shape.h"

namespace softfuse::cuda {

inline constexpr int kDecodeWarps = 4;
inline constexpr int kDecodeKeys = 64;    // In a tile.
inline constexpr int kStepBytes = 32;     // Of a row of k or v, which one ldmatrix takes.
inline constexpr int kFewColumns = 32;    // Of a warp's accumulator, in the kernel's small form.
inline constexpr int kMostColumns = 128;  // The same in its large one.
inline constexpr int kLongestRowBytes = 2048;
inline constexpr int kExchangeBytes = kWarpRows * (2 * kDecodeKeys + 4 * kDecodeWarps);

// On a multiprocessor, by their registers.
SOFTFUSE_INLINE constexpr int decode_blocks(int warp_columns) {
  return warp_columns == kFewColumns ? 4 : 2;
}

// A block's work, in each key head. One without queries ends a list.
struct alignas(kVectorBytes) DecodeTile {
  int sequence;
  int first_query;  // Among the packed ones.
  int queries;
  int first_row;  // In the unit.
  int part;
  int parts;
  int64_t first_slot;  // Of the sequence's partial results.
};

struct RowPlace {
  int sequence;
  int head;
  int query;
};

// Of an array that has something for each row, or for each key head.
struct RowSteps {
  int64_t sequence = 0;
  int64_t head = 0;
  int64_t query = 0;

  [[nodiscard]] SOFTFUSE_INLINE int64_t at(RowPlace place) const {
    return place.sequence * sequence + place.head * head + place.query * query;
  }
};

// A stage's copy of a tile of k or v. Its rows end with zeros, up to a whole step.
struct StagedRows {
  int offset = 0;
  int bytes = 0;
  int padded = 0;
  int64_t page_bytes = 0;  // The steps in their pool.
  int64_t slot_bytes = 0;

  // One more vector staggers the rows across the banks.
  [[nodiscard]] SOFTFUSE_INLINE int pitch() const { return padded + kVectorBytes; }
};

// A sequence's parts have at least so many tiles of keys, and are at most so many.
struct KeySplit {
  int length;
  int most;
};

struct DecodePlan {
  static constexpr int kShortestPart = 8;
  static constexpr int kInvariantParts = 16;

  int few_queries = 0;  // It takes the sequences that have at most so many.
  int group = 1;
  int key_heads = 1;
  bool is_invariant = false;

  RowSteps index;  // Gives a row's index among all.
  RowSteps q;
  RowSteps out;
  RowSteps lengths;
  RowSteps mask;
  RowSteps keys;
  RowSteps values;
  int64_t table_step = 0;
  std::uint64_t page_inverse = 0;  // A product with it and a shift divide a key by the page size.
  int page_shift = 0;

  StagedRows k;
  StagedRows v;
  int query_pitch = 0;
  int warp_columns = 0;
  int stages = 0;
  int stage_bytes = 0;
  int shared_bytes = 0;
  int slots = 1;  // Blocks that run at once.

  // Without a list, which the device makes, every sequence has the most parts.
  bool is_listed = false;
  int most_parts = 1;
  int64_t tiles = 0;  // At most.
  int64_t blocks = 0;
  int64_t partial_slots = 0;
  DecodeTile* list = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE bool has_values_in_keys() const { return v.offset == k.offset; }
  [[nodiscard]] SOFTFUSE_INLINE bool takes(int64_t queries) const { return queries <= few_queries; }
  [[nodiscard]] SOFTFUSE_INLINE int row_tiles(int64_t queries) const {
    return ceil_div(static_cast<int>(queries) * group, kWarpRows);
  }

  // For so many tiles of rows in all key heads, which each read the same number of tiles of keys.
  [[nodiscard]] SOFTFUSE_INLINE KeySplit even_split(int64_t work_tiles, int steps) const {
    return {1, static_cast<int>(Tiling{.slots = slots}.parts_up_to(INT32_MAX, work_tiles, steps))};
  }

  // For rows that read so many tiles in all. Several waves of parts leave none far behind.
  [[nodiscard]] SOFTFUSE_INLINE KeySplit uneven_split(int64_t all_tiles) const {
    const int64_t length = ceil_div(all_tiles, most_split_blocks());
    return {static_cast<int>(clamped(length, kShortestPart, INT32_MAX)), INT32_MAX};
  }
  [[nodiscard]] SOFTFUSE_INLINE int most_split_blocks() const { return Tiling::kMostWaves * slots; }

  // An invariant sequence's parts follow from its own length. Their scratch memory cannot be shared
  // out by need, so they are few, and for single queries only.
  [[nodiscard]] SOFTFUSE_INLINE int parts(int64_t queries, int key_tiles, KeySplit split) const {
    if (is_invariant) split = {kShortestPart, queries > 1 ? 1 : kInvariantParts};
    return clamped(key_tiles / split.length, 1, split.most);
  }
};

// It takes no sequence if the kernel does not suit the problem.
DecodePlan plan_decoding(const PagedProblem& problem, const DeviceLimits& limits);

// Whether the rows of a pool are contiguous, and start at aligned addresses.
bool has_aligned_rows(const BatchedView& first_slot, const Extent& batch, const PagePool& pool);

}  // namespace softfuse::cuda
