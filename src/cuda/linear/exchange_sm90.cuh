// Merges the states of a warp's 16 rows with those of the same warp in the cluster's other blocks.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/common/threads.cuh"
#include "cuda/linear/plan.h"
#include "cuda/sm90/cluster.cuh"

namespace softfuse::cuda::sm90 {

// Two inboxes take turns. A block sends to one again only after it has heard from everyone through
// the other, and so after everyone has read the first.
class Exchange {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  struct Barriers {
    std::uint64_t full[kLinearWarps][2];
  };

  // The cluster has to synchronise before the first use.
  __device__ Exchange(Barriers& barriers, std::byte* memory, int warp, int rank, int blocks)
      : barriers_(barriers),
        slots_(reinterpret_cast<State<float>*>(memory + warp * blocks * kInboxBytes)),
        warp_(warp),
        rank_(rank),
        blocks_(blocks) {
    if (warp < kLinearWarps && lane_index() < 2)
      Barrier::init(&barriers.full[warp][lane_index()], 1);
  }

  // For the whole warp, of which one lane leads each row. Those get the same bits in all blocks.
  __device__ __forceinline__ State<float> operator()(State<float> own, int row, bool leads) {
    if (blocks_ == 1) return own;
    constexpr int kHalf = kLargestLinearCluster / 2;
    return blocks_ <= kHalf ? among<kHalf>(own, row, leads) : among<2 * kHalf>(own, row, leads);
  }

 private:
  template <int kMost>
  __device__ __forceinline__ State<float> among(State<float> own, int row, bool leads) {
    std::uint64_t* full = &barriers_.full[warp_][turn_ % 2];
    State<float>* slots = slots_ + turn_ % 2 * blocks_ * kWarpRows + row;
    const Inbox inbox(full);
    __syncwarp();
    if (lane_index() == 0) Barrier::arrive_and_expect_tx(full, blocks_ * kWarpRows * sizeof own);
    const int senders = leads ? blocks_ : 0;
#pragma unroll
    for (int rank = 0; rank < kMost; ++rank)
      inbox.send(own, slots + rank_ * kWarpRows, rank, rank < senders);
    inbox.await_full(turn_++ / 2 % 2);
    State<float> parts[kMost];
#pragma unroll
    for (int rank = 0; rank < kMost; ++rank)
      parts[rank] = rank < senders ? slots[rank * kWarpRows] : State<float>::empty();
    const State<float> whole =
        merge<float>(ThreadScope{}, kMost, [&](int rank) { return parts[rank]; });
    __syncwarp();
    return whole;
  }

  Barriers& barriers_;
  State<float>* slots_;
  int warp_;
  int rank_;
  int blocks_;
  unsigned turn_ = 0;
};

}  // namespace softfuse::cuda::sm90
