// One warp works out a block's next tile, and tells the others. While those that multiply did so
// themselves, the tensor cores would wait.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/common/threads.cuh"
#include "cuda/linear/plan.h"

namespace softfuse::cuda::sm90 {

// Each warp has its own. Tiles take turns in kSchedulerSlots, and what else the producer writes for
// a slot before tell() is the consumers' until leave().
class LinearTileScheduler {
  using Barrier = cutlass::arch::ClusterBarrier;

 public:
  struct Memory {
    std::uint64_t told[kSchedulerSlots];
    std::uint64_t left[kSchedulerSlots];
    LinearWorkTile tiles[kSchedulerSlots];
  };

  // The block has to synchronise before the first use.
  __device__ explicit LinearTileScheduler(Memory& memory) : memory_(memory) {
    if (threadIdx.x < kSchedulerSlots) {
      Barrier::init(&memory.told[threadIdx.x], kWarpSize);
      Barrier::init(&memory.left[threadIdx.x], kLinearWarps * kWarpSize);
    }
  }

  [[nodiscard]] __device__ int slot() const { return static_cast<int>(turn_ % kSchedulerSlots); }
  [[nodiscard]] __device__ bool is_first_lap() const { return turn_ < kSchedulerSlots; }

  __device__ void await_slot() const { Barrier::wait(&memory_.left[slot()], lap() ^ 1U); }
  __device__ void tell(const LinearWorkTile& tile) {
    if (lane_index() == 0) memory_.tiles[slot()] = tile;
    Barrier::arrive(&memory_.told[slot()]);
    ++turn_;
  }
  __device__ void tell_end() {
    await_slot();
    tell({.rows = {}, .classes = {}, .features = {}, .chunk = kEnd, .part = 0});
  }

  // Whether there is another tile.
  [[nodiscard]] __device__ bool await_tile() const {
    Barrier::wait(&memory_.told[slot()], lap());
    return __all_sync(~0U, static_cast<int>(tile().chunk != kEnd)) != 0;
  }
  [[nodiscard]] __device__ const LinearWorkTile& tile() const { return memory_.tiles[slot()]; }
  __device__ void leave() {
    Barrier::arrive(&memory_.left[slot()]);
    ++turn_;
  }

 private:
  static constexpr int64_t kEnd = -1;

  [[nodiscard]] __device__ unsigned lap() const { return turn_ / kSchedulerSlots % 2; }

  Memory& memory_;
  unsigned turn_ = 0;
};

}  // namespace softfuse::cuda::sm90
