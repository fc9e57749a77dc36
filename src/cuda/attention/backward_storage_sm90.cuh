// The shared memory of Hopper's backward kernel, through which its roles talk.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/attention/backward_visits.cuh"
#include "cuda/attention/dropout_sm90.cuh"
#include "cuda/attention/mask_rows_sm90.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kConsumerWarps = 2 * kWarpsInGroup;
inline constexpr int kConsumers = kConsumerWarps * kWarpSize;
inline constexpr int kBackwardStages = 2;

struct BackwardMaps {
  CUtensorMap q;
  CUtensorMap upstream;
  CUtensorMap k;
  CUtensorMap v;
};

// What a stage holds: a tile of rows that a block of keys meets.
struct Visit {
  static constexpr unsigned kHides = 1;    // Not every row sees every key.
  static constexpr unsigned kMasks = 2;    // The mask has to be read.
  static constexpr unsigned kCareful = 4;  // The rows have their terms in place of their notes.
  static constexpr unsigned kUnsafe = 8;   // Some rows have to be zeroed.
  static constexpr unsigned kLast = 16;    // Of its work tile.
  static constexpr unsigned kEmpty = 32;   // There is no tile, since no row sees the keys.
  static constexpr unsigned kDone = 64;    // Nor is there a work tile.

  unsigned flags;
  int block;
  int matrix;
  int tile;
  int turn;               // At which q's accumulator takes this block's term.
  int keys;               // Of the block, before any padding.
  const std::byte* mask;  // At the tile's first row and key.
  int64_t offsets[2];     // In the last, where the work tile's matrices of results begin.
};

// Where a row is usual, a probability is two_to_the(score * kLog2E + exponent).
template <int kRows>
struct alignas(kVectorBytes) RowNotes {
  float exponents[kRows];
  float offsets[kRows];
  int2 visible[kRows];

  __device__ static const RowNotes& of(const HopperBackwardPlan& plan, int matrix, int tile) {
    static_assert(sizeof(RowNotes) == kRows * kRowNoteBytes);
    return reinterpret_cast<const RowNotes*>(plan.notes)[plan.tile_index(matrix, tile)];
  }
};

template <int kHeadSize, int kTileRows>
struct BackwardStorage {
  static constexpr int kSize = kHeadSize;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = backward_keys(kSize);
  using Keys = BoxTile<kKeys, kSize>;
  using Rows = BoxTile<kRows, kSize>;
  using ScoreGradients = BoxTile<kRows, kKeys>;

  std::byte k[Keys::kBytes];
  std::byte v[Keys::kBytes];
  std::byte q[kBackwardStages][Rows::kBytes];
  std::byte upstream[kBackwardStages][Rows::kBytes];
  std::byte score_gradients[2][ScoreGradients::kBytes];
  float query_gradients[kRows * kSize];  // In the order of the consumers' registers.
  union {
    RowNotes<kRows> notes;
    RowTerms<float> terms[kRows];
  } rows[kBackwardStages];
  KeptByKey<kRows, kKeys> kept[kBackwardStages];
  Visit visits[kBackwardStages];
  PipelineBarriers of_rows;
  PipelineBarriers of_keys;
  std::uint64_t drawn[kBackwardStages];  // For `kept`.
  // For `query_gradients`. Each stage has a writer of its own.
  std::uint64_t staged[kBackwardStages];
  std::uint64_t sent;
};

using Barrier = cutlass::arch::ClusterBarrier;

}  // namespace softfuse::cuda::sm90
