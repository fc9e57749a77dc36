// A pipeline of stages in shared memory. A producer fills them by TMA, and consumer warps read
// them.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/common/mma.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/sm90/tma.h"

namespace softfuse::cuda::sm90 {

// An address in shared memory, which the compiler would otherwise find anew at each use, from a
// slow special register.
template <class T>
__device__ T* held_in_register(T* pointer) {
  const int address = same_in_warp(static_cast<int>(cute::cast_smem_ptr_to_uint(pointer)));
  return static_cast<T*>(__cvta_shared_to_generic(static_cast<unsigned>(address)));
}

// It skips up to kSwizzleBytes.
__device__ inline std::byte* aligned_for_swizzle(std::byte* memory) {
  return memory + -cute::cast_smem_ptr_to_uint(memory) % kSwizzleBytes;
}

__device__ inline std::byte* memory_for_boxes() {
  return held_in_register(aligned_for_swizzle(dynamic_shared_memory()));
}

struct PipelineBarriers {
  std::uint64_t full[kMostStages];
  std::uint64_t empty[kMostStages];
};

// Each warp has its own, and goes round the stages in the same order. In a cluster, a stage may be
// filled by any block, and so has to be released in all.
class Pipeline {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  // Every thread of the cluster takes part. Some threads may write beside TMA. The
  // `consumers` are warps, or threads if they call release_own_reads(). So many blocks of the
  // cluster, from `first_block`, share their stages.
  __device__ Pipeline(PipelineBarriers& barriers, int stages, int writing_threads, int consumers,
                      int cluster, int first_block = 0)
      : barriers_(barriers), stages_(stages), cluster_(cluster), first_block_(first_block) {
    if (const int thread = threadIdx.x; thread < stages) {
      Barrier::init(&barriers.full[thread], 1 + writing_threads);
      Barrier::init(&barriers.empty[thread], consumers * cluster);
    }
    cutlass::arch::fence_barrier_init();
    __syncthreads();
    if (cluster > 1) cute::cluster_sync();
  }

  [[nodiscard]] __device__ int stage() const { return stage_; }
  [[nodiscard]] __device__ unsigned lap() const { return lap_; }

  __device__ void advance() {
    const bool wraps = ++stage_ == stages_;
    stage_ = wraps ? 0 : stage_;
    lap_ ^= static_cast<unsigned>(wraps);
  }

  __device__ void await_empty() const { Barrier::wait(&barriers_.empty[stage_], lap_ ^ 1U); }

  // For one thread. Returns the barrier that counts the `bytes` that TMA brings.
  __device__ std::uint64_t* expect(int bytes) const {
    Barrier::arrive_and_expect_tx(&barriers_.full[stage_], bytes);
    return &barriers_.full[stage_];
  }

  // The same for threads that will all arrive by count_own_copies(), of which one `leads`.
  __device__ std::uint64_t* expect_too(bool leads, int bytes) const {
    if (leads) Barrier::expect_transaction(&barriers_.full[stage_], bytes);
    return &barriers_.full[stage_];
  }

  // For each of the writing threads, once it has started its copies or made its stores.
  __device__ void count_own_copies() const {
    cutlass::arch::cpasync_barrier_arrive_noinc(&barriers_.full[stage_]);
  }
  __device__ void count_own_stores() const { Barrier::arrive(&barriers_.full[stage_]); }

  // The producers' last call: they must stay while copies land and other blocks signal this one.
  __device__ void close() {
#pragma unroll 1
    for (int i = 0; i < stages_; ++i, advance()) await_empty();
  }

  __device__ void await_full() const { Barrier::wait(&barriers_.full[stage_], lap_); }
  [[nodiscard]] __device__ bool is_full() const {
    return Barrier::test_wait(&barriers_.full[stage_], lap_, 1);
  }

  // Waits for the next stage, moves on, and returns it.
  __device__ int take() {
    const int own = stage_;
    await_full();
    advance();
    return own;
  }

  // A warp has done with a stage; with none, if that is negative.
  __device__ void release(int stage) const {
    __syncwarp();
    const bool signals = stage >= 0 && lane_index() < cluster_;
    if (signals) Barrier::arrive(&barriers_.empty[stage], first_block_ + lane_index(), 1);
  }

  // The same outside a cluster. It has no branch, after which the assembler could not tell that the
  // warp is converged, and would move the stage and wgmma's descriptors out of uniform registers.
  __device__ void release_in_block(int stage) const {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; "
        "}" ::"r"(cute::cast_smem_ptr_to_uint(&barriers_.empty[stage]))
        : "memory");
  }

  // The same for a stage with notes that threads store and load. With release(), racecheck
  // reports those loads against the next stores.
  __device__ void release_own_reads(int stage) const {
    if (stage >= 0) Barrier::arrive(&barriers_.empty[stage]);
  }

 private:
  PipelineBarriers& barriers_;
  int stages_;
  int cluster_;
  int first_block_;
  int stage_ = 0;
  unsigned lap_ = 0;
};

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline BoxPlace place_of(const BatchedView& batched, const Extent& batch,
                                    int64_t matrix) {
  BoxPlace place;
#pragma unroll
  for (int axis = 0; axis < kMostBatchAxes; ++axis) {
    const int64_t index = axis < batch.rank ? take_digit(matrix, batch.size[axis]) : 0;
    place.at[axis] = batched.strides.step[axis] == 0 ? 0 : static_cast<int>(index);
  }
  return place;
}

// Copies boxes of one matrix of a tensor map.
class BoxSource {
 public:
  __device__ explicit BoxSource(const CUtensorMap& map) : map_(map), place_{} {}
  __device__ BoxSource(const CUtensorMap& map, BoxPlace place) : map_(map), place_(place) {}
  __device__ BoxSource(const CUtensorMap& map, const BatchedView& batched, const Extent& batch,
                       int64_t matrix)
      : BoxSource(map, place_of(batched, batch, matrix)) {}

  // To the same place in each of the first `blocks` of the cluster, or just in this one.
  __device__ void copy(std::byte* target, int row, int column, std::uint64_t* barrier, int blocks,
                       bool evicts_first = false) const {
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint =
        static_cast<std::uint64_t>(evicts_first ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    if (blocks == 1) {
      cute::SM90_TMA_LOAD_5D::copy(&map_, barrier, hint, target, column, row, place_.at[0],
                                   place_.at[1], place_.at[2]);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&map_, barrier, (1U << blocks) - 1, hint, target,
                                             column, row, place_.at[0], place_.at[1], place_.at[2]);
    }
  }

  // The other way. What lies past the matrix is left out.
  __device__ void start_storing(const std::byte* box, int row, int column) const {
    cute::SM90_TMA_STORE_5D::copy(&map_, box, column, row, place_.at[0], place_.at[1],
                                  place_.at[2]);
  }

  // The same for floats, which are added to the matrix.
  __device__ void start_adding(const std::byte* box, int row, int column) const {
    cute::SM90_TMA_REDUCE_ADD_5D::copy(&map_, box, column, row, place_.at[0], place_.at[1],
                                       place_.at[2]);
  }

  // Into L2.
  __device__ void prefetch(int row, int column) const {
    cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map_, column, row, place_.at[0], place_.at[1],
                                           place_.at[2]);
  }

 private:
  const CUtensorMap& map_;
  BoxPlace place_;
};

}  // namespace softfuse::cuda::sm90
