// A float32 head of two panels takes a cluster of two blocks. Each works on one panel as if that
// were the head, and they add up their tiles of dots. So no product is made twice.
#pragma once

#include <cooperative_groups.h>

#include "cuda/attention/pieces_sm90.cuh"

namespace softfuse::cuda::sm90 {

// See WholeHead. All threads of both blocks make every call.
class HalfHead {
 public:
  static constexpr int kBlocks = 2;
  using Dots = Accumulator<float, kFloatBox>;

  // Once the other block runs, and has done with from_first().
  __device__ HalfHead() { Cluster::sync(); }

  __device__ static int panel() { return static_cast<int>(Cluster::block_rank()); }

  __device__ static unsigned from_first(unsigned& shared) {
    Cluster::sync();
    return *Cluster::map_shared_rank(&shared, 0);
  }

  // Both get the same bits, since a sum of two terms has no order.
  template <class... Tiles>
  __device__ __forceinline__ void add_up(Tiles&... tiles) {
    constexpr int kVectors = sizeof(Dots) / kVectorBytes;
    // The two take turns, so one barrier guards both.
    __shared__ Slot inboxes[2][sizeof...(tiles) * kVectors][kWarpgroup];
    static_assert(sizeof inboxes == sizeof...(tiles) * kHalfHeadBytes);
    turn_ ^= 1;
    const auto for_each_vector = [&](Slot* slot, const auto& visit) {
      const auto in = [&](Dots& tile) {
#pragma unroll
        for (int i = 0; i < kVectors; ++i, slot += kWarpgroup)
          visit(tile.values + i * kVector<float>, *slot);
      };
      (in(tiles), ...);
    };
    Slot* own = &inboxes[turn_][0][threadIdx.x];
    for_each_vector(Cluster::map_shared_rank(own, panel() ^ 1),
                    [](const float* dots, Slot& slot) { slot = Slot::pack(dots); });
    Cluster::sync();
    for_each_vector(own, [](float* dots, const Slot slot) {
      float others[kVector<float>];
      slot.unpack(others);
#pragma unroll
      for (int i = 0; i < kVector<float>; ++i) dots[i] += others[i];
    });
  }

 private:
  using Cluster = cooperative_groups::cluster_group;
  using Slot = Packed<float, kVector<float>>;

  int turn_ = 0;
};

}  // namespace softfuse::cuda::sm90
