// The sizes that all kernels share, and a device's limits. Plain host code.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "core/numbers.h"

namespace softfuse::cuda {

inline constexpr int kKiB = 1024;
inline constexpr int kWarpSize = 32;
inline constexpr int kVectorBytes = 16;
inline constexpr int kFragmentSize = 8;

inline int power_of_two_above(int64_t value) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::max<int64_t>(value, 1))));
}

inline int at_most(int64_t value, int limit) {
  return static_cast<int>(std::min<int64_t>(value, limit));
}

// The shape of the summation tree. It depends on a row's length and type, on the options, and on
// whether the result is a reduction, and every kernel that can be given the row follows the same
// tree:
//   - a warp, or part of one, reduces a short row or a segment of a longer one;
//   - a warp merges up to kFanIn states, which are the chunks of the row;
//   - in a row of more than kFanIn segments, a chunk is the merge of kChunkBytes of segments;
//   - more than kFanIn chunks are merged kFanIn at a time, level by level.
inline constexpr int kLaneSlots = 32;
inline constexpr int kSegment = kWarpSize * kLaneSlots;
// Just past a segment, a reduction would spend more on its second segment than on reading it.
inline constexpr int kReductionSlots = 40;

// The hardware's tanh has 11 bits, so a larger softcap would let a score be off by much.
inline constexpr float kLargestFastCap = 128;
inline constexpr int kFanIn = 512;
inline constexpr int kChunkBytes = 32 * kKiB;

inline constexpr int kMaxStridedThreads = 512;

inline constexpr int kReservedSharedBytes = kKiB;  // By the driver, for each block.

struct DeviceLimits {
  int multiprocessors;
  int shared_per_multiprocessor;
  int shared_per_block;
  int largest_cluster;  // 1 on the portable path.
  bool dependent_launch;
  bool cooperative_launch;
  // For each size, how many run at once with a multiprocessor for each block.
  std::array<int, 17> clusters{};

  // On a multiprocessor, by their shared memory.
  [[nodiscard]] constexpr int blocks_that_fit(int shared_bytes) const {
    return shared_per_multiprocessor / (shared_bytes + kReservedSharedBytes);
  }
};

}  // namespace softfuse::cuda
