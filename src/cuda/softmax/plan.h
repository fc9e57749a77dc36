// Which kernel a softmax gets, and in what shape. Plain host code, so it is tested without a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/problems.h"
#include "cuda/common/limits.h"
#include "cuda/softmax/tuning.h"

namespace softfuse::cuda {

inline constexpr int kMaxSliceThreads = 512;
// The largest cluster is found for the plain form, of which two blocks fit a multiprocessor. The
// other forms have more registers, and need smaller blocks for the same.
inline constexpr int kMaxGeneralClusterThreads = 384;
inline constexpr int kMaxScoredClusterThreads = 320;
// Entries that a thread of the strided kernel holds of each of its rows.
inline constexpr int kFewSlots = kFragmentSize;
inline constexpr int kManySlots = 32;

// A segment's room in shared memory. It starts at the aligned address below the first entry, and
// lanes past the last entry may read a little further.
SOFTFUSE_INLINE constexpr int slot_bytes(int element_bytes) {
  return kSegment * element_bytes + 6 * kVectorBytes;
}

// A slice's room: its segments, and then their states.
SOFTFUSE_INLINE constexpr int stage_bytes(int segments, int room_bytes) {
  return segments * room_bytes + round_up(segments * int{sizeof(State<float>)}, kVectorBytes);
}

enum class Kernel : std::uint8_t {
  kShort,        // Many rows per block, each reduced within a warp.
  kBlock,        // A row in one block's shared memory.
  kCluster,      // A row in the shared memory of a cluster.
  kCooperative,  // A row in the shared memory of many blocks, which exchange chunks through L2.
  kStreamed,     // One launch finds the chunks, and another reads the row again to normalise it.
  kStrided,      // Any layout, and float64.
};

struct TilePlan {
  int width = 0;      // Adjacent entries that a lane holds together: 1, or a 16-byte vector's.
  int lanes = 0;      // Per row; a power of two.
  int slots = 0;      // Entries per lane.
  int spacing = 0;    // Between the rows of one warp, chosen so that they meet different banks.
  int rows = 0;       // Per block.
  int pitch = 0;      // Between staged rows of x, with the gaps that they have in memory.
  int out_start = 0;  // Of the results in shared memory; 0 if they overwrite the input there.
  bool stage_in =
      false;  // The rows follow one another in x, so the block copies them as one stretch.
  bool stage_out = false;
};

struct SlicePlan {
  int segments = 0;  // Per slice, which is a block's share of a row.
  int slices = 0;    // Per row.
  int chunks = 0;    // Per row.
  bool chunk_is_slice = false;
  int stages = 1;    // Slices that a block holds at once.
  int patience = 0;  // Nanoseconds between a cooperative block's looks for its row's chunks.
  int warps = 0;     // That hold segments.
  bool keeps_scores = false;  // A ScoredSlice, not a RawSlice.
  int x_bytes = 0;            // Of an element.
  int mask_bytes = 0;
  int room_bytes = 0;  // A segment's.
};

struct StridedPlan {
  int width = 0;  // Adjacent rows per thread.
  int slots = 0;
  int columns = 0;  // Threads with different rows; a power of two.
  int parts = 0;    // Threads that share a row.
  int64_t row_tiles = 0;
  int64_t chunks = 0;  // Tiles along a row.
};

struct Plan {
  Kernel kernel{};
  bool plain =
      false;  // No score options, no conversion, and the layout that the kernel likes best.
  // A ScoredSlice for a 16-bit softmax in one type, with at most a contiguous mask that is boolean
  // or of that type, and neither softcap nor a temperature array.
  bool usual = false;
  // Short rows that would be plain but for `scale`, a number for `temperature` and masking by
  // range.
  bool ranged = false;
  // Rows that are at most scaled go straight to registers, in a short or a block kernel.
  bool direct = false;
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  std::size_t workspace_bytes = 0;
  TilePlan tile{};
  SlicePlan slice{};
  StridedPlan strided{};
};

// Whether contiguous rows would follow one another without gaps.
bool has_dense_rows(const ScoreSource& problem, const Operand& array);

// Whether every contiguous row starts on a multiple of so many elements.
bool has_aligned_rows(const ScoreSource& problem, const Operand& array, int elements);

// Room for each row's chunks, and for each level of their merge.
std::size_t chunk_workspace(const RowProblem& problem, int64_t chunks);

Plan plan_rows(const RowProblem& problem, const DeviceLimits& device, const Tuning& tuning = {});

std::string_view name_of(Kernel kernel);

}  // namespace softfuse::cuda
