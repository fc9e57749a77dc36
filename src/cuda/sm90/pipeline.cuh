// A ring of stages in shared memory, which the copy engine fills and warps drain.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/primitives/threads.cuh"
#include "cuda/sm90/tensor_map.h"

namespace softfuse::cuda::sm90 {

// An address in shared memory, which the compiler would otherwise find anew at each use, from a slow
// special register.
template <class T>
__device__ T* held_in_register(T* pointer) {
  unsigned address = cute::cast_smem_ptr_to_uint(pointer);
  asm volatile("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

struct RingBarriers {
  std::uint64_t filled[kMostStages];
  std::uint64_t drained[kMostStages];
};

// Each warp has its own, and goes round the stages in the same order. In a cluster, a stage may be
// filled by any block, and so has to be drained in all.
class Ring {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  // Every thread of the cluster takes part.
  __device__ Ring(RingBarriers& barriers, int stages, int draining_warps, int cluster)
      : barriers_(barriers), stages_(stages), cluster_(cluster) {
    if (static_cast<int>(threadIdx.x) < stages) {
      Barrier::init(&barriers.filled[threadIdx.x], 1);
      Barrier::init(&barriers.drained[threadIdx.x], draining_warps * cluster);
    }
    cutlass::arch::fence_barrier_init();
    __syncthreads();
    if (cluster > 1) cute::cluster_sync();
  }

  [[nodiscard]] __device__ int stage() const { return stage_; }

  __device__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    lap_ ^= 1U;
  }

  // For the one thread that copies. Returns the barrier that counts the stage's `bytes`.
  __device__ std::uint64_t* claim(int bytes) const {
    await_drained();
    Barrier::arrive_and_expect_tx(&barriers_.filled[stage_], bytes);
    return &barriers_.filled[stage_];
  }

  // That thread's last call: its block must stay while others may still signal it.
  __device__ void close() {
    for (int i = 0; i < stages_ && cluster_ > 1; ++i, advance()) await_drained();
  }

  __device__ void await_filled() const { Barrier::wait(&barriers_.filled[stage_], lap_); }

  // A warp has done with a stage; with none, if that is negative.
  __device__ void release(int stage) const {
    __syncwarp();
    const bool signals = stage >= 0 && lane_index() < cluster_;
    if (signals) Barrier::arrive(&barriers_.drained[stage], lane_index(), 1);
  }

 private:
  __device__ void await_drained() const { Barrier::wait(&barriers_.drained[stage_], lap_ ^ 1U); }

  RingBarriers& barriers_;
  int stages_;
  int cluster_;
  int stage_ = 0;
  unsigned lap_ = 0;
};

// Copies boxes of one matrix of a tensor map.
class BoxSource {
 public:
  __device__ BoxSource(const CUtensorMap& map, const Stack& stack, const Extent& batch,
                       int64_t matrix)
      : map_(map) {
#pragma unroll
    for (int axis = 0; axis < kMostBatchAxes; ++axis) {
      const int64_t index = axis < batch.rank ? take_digit(matrix, batch.size[axis]) : 0;
      at_[axis] = stack.strides.step[axis] == 0 ? 0 : static_cast<int>(index);
    }
  }

  // To the same place in each of the first `blocks` of the cluster, or just in this one.
  __device__ void copy(std::byte* target, int row, int column, std::uint64_t* barrier,
                       int blocks = 1) const {
    constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    if (blocks == 1) {
      cute::SM90_TMA_LOAD_5D::copy(&map_, barrier, kHint, target, column, row, at_[0], at_[1], at_[2]);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&map_, barrier, (1U << blocks) - 1, kHint, target, column,
                                             row, at_[0], at_[1], at_[2]);
    }
  }

 private:
  const CUtensorMap& map_;
  int at_[kMostBatchAxes];
};

}  // namespace softfuse::cuda::sm90
