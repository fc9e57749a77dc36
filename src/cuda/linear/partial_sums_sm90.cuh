// Where tiles are too few to fill the device, a cluster shares out one tile's features. Each warp's
// rows then have an *owner* among the blocks, which adds up the others' sums and takes the
// epilogue.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/common/mma.cuh"
#include "cuda/linear/plan.h"
#include "cuda/sm90/cluster.cuh"

namespace softfuse::cuda::sm90 {

// Its inboxes are used once, since such a cluster has only one tile.
class PartialSums {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  struct Barriers {
    std::uint64_t full[kLinearWarps];
  };

  // For every thread, before the block synchronises...
  __device__ static void open(Barriers& barriers) {
    if (threadIdx.x < kLinearWarps) Barrier::init(&barriers.full[threadIdx.x], 1);
  }
  // ...and after.
  __device__ static void announce() { cute::cluster_arrive_relaxed(); }

  __device__ PartialSums(Barriers& barriers, std::byte* memory, int warp, int rank, int blocks)
      : full_(&barriers.full[warp]), memory_(memory), warp_(warp), rank_(rank), blocks_(blocks) {}

  // For a warp that has rows. Returns whether this block owns them, and so has the whole sums.
  template <int kColumns>
  __device__ __forceinline__ bool add_up(Accumulator<float, kColumns>& acc) const {
    constexpr int kVectors = kColumns / 2 / kQuad;  // Of a thread.
    const int owner = warp_ % blocks_;
    const auto slot = [&](int sender, int vector) {
      const int inbox = warp_ / blocks_ * (blocks_ - 1) + sender;
      return reinterpret_cast<float*>(memory_) +
             ((inbox * kVectors + vector) * kWarpSize + lane_index()) * kQuad;
    };
    const Inbox inbox(full_);
    cute::cluster_wait();
    if (rank_ != owner) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        inbox.send_vector(acc.values + kQuad * i, slot(rank_ - (rank_ > owner ? 1 : 0), i), owner);
      return false;
    }
    if (lane_index() == 0)
      Barrier::arrive_and_expect_tx(full_, (blocks_ - 1) * partial_sum_bytes(kColumns));
    inbox.await_full();
#pragma unroll 1
    for (int sender = 0; sender < blocks_ - 1; ++sender) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        float terms[kQuad];
        load_aligned<kQuad>(slot(sender, i), terms);
#pragma unroll
        for (int j = 0; j < kQuad; ++j) acc.values[kQuad * i + j] += terms[j];
      }
    }
    return true;
  }

 private:
  std::uint64_t* full_;
  std::byte* memory_;
  int warp_;
  int rank_;
  int blocks_;
};

}  // namespace softfuse::cuda::sm90
