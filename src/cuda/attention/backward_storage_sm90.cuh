// The shared memory of Hopper's backward kernel, through which its roles talk.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/attention/dropout_sm90.cuh"
#include "cuda/attention/row_notes.cuh"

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

// What a stage holds.
struct StagedVisit : Visit {
  static constexpr unsigned kLast = 16;   // Of its work tile.
  static constexpr unsigned kEmpty = 32;  // There is no tile, since no row sees the keys.
  static constexpr unsigned kDone = 64;   // Nor is there a work tile.

  int64_t offsets[2];  // In the last, where the work tile's matrices of results begin.
  int keys;            // Of the block, before any padding.
};

// The warp's keys of a swizzled tile that has a row for each query, 16 queries at a time.
class KeyColumns {
 public:
  __device__ KeyColumns(std::byte* box, int warp, unsigned lane)
      : box_(box), vector_(2 * (warp % kWarpsInGroup)), lane_(lane) {}

  [[nodiscard]] __device__ unsigned lane() const { return lane_; }

  [[nodiscard]] __device__ std::byte* at(unsigned row, unsigned half) const {
    return box_ + row * kBoxRowBytes + ((vector_ + half) ^ row % 8) * kVectorBytes;
  }

  // A word has two neighbouring queries, as in the left operand of a product.
  __device__ __forceinline__ void store(int step, const std::uint32_t* words) const {
    cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3],
                                  *reinterpret_cast<cute::uint128_t*>(own(step)));
  }

  // The row that this lane names to ldmatrix and stmatrix.
  [[nodiscard]] __device__ std::byte* own(int step) const {
    return at(lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2) + step * 16 * kBoxRowBytes;
  }

 private:
  std::byte* box_;
  int vector_;
  unsigned lane_;
};

template <int kHeadSize, int kTileRows>
struct BackwardStorage {
  static constexpr int kSize = kHeadSize;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = backward_keys(kSize);
  static constexpr bool kStagesBias = kKeys > kBox;  // Else two warps would share its place.
  using Columns = KeyColumns;
  using Keys = BoxTile<kKeys, kSize>;
  using Rows = BoxTile<kRows, kSize>;
  using ScoreGradients = BoxTile<kRows, kKeys>;

  std::byte k[Keys::kBytes];
  std::byte v[Keys::kBytes];
  std::byte q[kBackwardStages][Rows::kBytes];
  std::byte upstream[kBackwardStages][Rows::kBytes];
  std::byte score_gradients[2][ScoreGradients::kBytes];
  float query_gradients[kRows * kSize];  // In the order of the consumers' registers.
  VisitedRows<kRows> rows[kBackwardStages];
  KeptByKey<kRows, kKeys> kept[kBackwardStages];
  StagedVisit visits[kBackwardStages];
  PipelineBarriers of_rows;
  PipelineBarriers of_keys;
  std::uint64_t drawn[kBackwardStages];  // For `kept`.
  // For `query_gradients`. Each stage has a writer of its own.
  std::uint64_t staged[kBackwardStages];
  std::uint64_t sent;
};

using Barrier = cutlass::arch::ClusterBarrier;

}  // namespace softfuse::cuda::sm90
