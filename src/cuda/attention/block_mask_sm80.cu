// A warp finds the flags of one block of a mask. As a map, it would have too few loads in flight.
#include "cuda/attention/block_mask.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kWarps = 8;  // They take neighbouring blocks, and so read longer stretches of a row.
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocks = 4;  // On a multiprocessor. More would leave no registers for the loads.

// A block of entries of type T, which lanes load in units: vectors, or single entries.
template <class T, class Unit>
class BlockReader {
 public:
  __device__ explicit BlockReader(const MatrixView& block)
      : first_(in_global_memory(reinterpret_cast<const T*>(block.data))),
        row_step_(block.row_step),
        unit_step_(kEntries > 1 ? kEntries : block.column_step),
        last_row_(static_cast<int>(block.rows) - 1),
        last_unit_(static_cast<int>(block.columns) / kEntries - 1) {}

  // Its first entries tell that a block of a bias is partial, and the rest is then not read.
  [[nodiscard]] __device__ __forceinline__ unsigned flags() const {
    constexpr int kLoadsInFlight = kEntries > 1 ? 8 : 16;
    constexpr int kRowsInFlight = kLoadsInFlight * kWarpSize / kUnitsInRow;
    constexpr bool kLooksFirst = kRowsInFlight < BlockMask::kSide;
    unsigned all = kLooksFirst ? scan<ceil_div<int>(sizeof(Word), kUnitBytes)>(0, 0) : 0;
#pragma unroll 1
    for (int row = 0; row <= last_row_ && all != BlockMaskMap::kPartial; row += kRowsInFlight) {
      all |= scan<kLoadsInFlight>(row, last_row_);
    }
    return all;
  }

 private:
  using Word = typename MaskScan<T>::Word;
  static constexpr int kUnitBytes = sizeof(Unit);
  static constexpr int kEntries = kUnitBytes / sizeof(T);
  static constexpr int kUnitsInRow = BlockMask::kSide / kEntries;

  // A lane past the block's edge reads the edge again, so that no load waits behind a branch.
  template <int kLoads>
  [[nodiscard]] __device__ __forceinline__ unsigned scan(int first_row, int last_row) const {
    Unit units[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = i * kWarpSize + lane_index();
      const int row = min(first_row + at / kUnitsInRow, last_row);
      const int unit = min(at % kUnitsInRow, last_unit_);
      units[i] = *reinterpret_cast<const Unit*>(first_ + row * row_step_ + unit * unit_step_);
    }
    Word words[kLoads * kUnitBytes / sizeof(Word)];
    std::memcpy(words, units, sizeof units);
    MaskScan<T> own;
#pragma unroll
    for (const Word word : words) own.add(word);
    return __reduce_or_sync(~0U, own.flags());
  }

  const T* first_;
  int64_t row_step_;
  int64_t unit_step_;
  int last_row_;
  int last_unit_;
};

template <class T>
__global__ __launch_bounds__(kThreads, kBlocks) void block_mask_kernel(
    int64_t first_block, const __grid_constant__ BlockMaskMap map) {
  const int64_t index = (first_block + blockIdx.x) * kWarps + warp_index();
  await_previous_kernel();
  let_next_kernel_start();
  if (index >= map.blocks()) return;
  const MatrixView block = map.block(index);
  const bool has_vectors = block.column_step == 1 && phase_of(block.data) == 0 &&
                           (block.row_step | block.columns) % kVector<T> == 0;
  const unsigned flags =
      has_vectors ? BlockReader<T, uint4>(block).flags() : BlockReader<T, T>(block).flags();
  if (lane_index() == 0) map.flags[index] = static_cast<std::uint8_t>(flags);
}

}  // namespace

void launch_block_mask(const Queue& queue, const BlockMaskMap& map) {
  const auto kernel = map.visit_entry([]<class T>(T /*entry*/) { return block_mask_kernel<T>; });
  const Grid grid{.blocks = ceil_div(map.blocks(), kWarps), .threads = kThreads, .dependent = true};
  launch(kernel, queue, grid, map);
}

}  // namespace softfuse::cuda
