// A writer thread of Hopper's backward kernel. It adds a tile's term of q's gradient to a float32
// accumulator in global memory, when its turn has come.
#pragma once

#include "cuda/attention/backward_storage_sm90.cuh"

namespace softfuse::cuda::sm90 {

// A bulk copy takes another way to memory than the flag that announces it.
__device__ inline void fence_bulk_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Of floats.
__device__ inline void start_bulk_adding(const void* shared, void* global, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(cute::cast_smem_ptr_to_uint(shared)), "r"(bytes)
      : "memory");
}

// Takes the visits of one stage. Two writers give each the time of two visits.
template <class Storage>
__device__ __forceinline__ void write_query_gradients(const AttentionGradientProblem& problem,
                                                      const HopperBackwardPlan& plan,
                                                      Storage& storage, int stage) {
  constexpr int kBytes = sizeof storage.query_gradients;
  unsigned lap_of_staged = 0;
#pragma unroll 1
  for (unsigned lap = 0;; lap ^= 1U) {
    Barrier::wait(&storage.of_rows.full[stage], lap);
    const Visit visit = storage.visits[stage];
    Barrier::arrive(&storage.of_rows.empty[stage]);
    if ((visit.flags & StagedVisit::kDone) != 0) return;
    if ((visit.flags & StagedVisit::kEmpty) != 0) continue;
    if (!problem.wants_queries()) {
      Barrier::wait(&storage.staged[stage], lap_of_staged);
      lap_of_staged ^= 1U;
      Barrier::arrive(&storage.sent);
      continue;
    }

    const auto target = QueryAccumulator<float>::of(plan, visit.matrix, visit.tile, visit.block);
    if (visit.turn != 0) {
      target.await_turn(visit.turn);
      fence_bulk_copies();
    }
    Barrier::wait(&storage.staged[stage], lap_of_staged);
    lap_of_staged ^= 1U;
    cutlass::arch::fence_view_async_shared();  // Here, it costs the consumers no time.
    if (visit.turn == 0) {
      cute::SM90_BULK_COPY_S2G::copy(storage.query_gradients, target.terms, kBytes);
    } else {
      start_bulk_adding(storage.query_gradients, target.terms, kBytes);
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // Only until shared memory has been read.
    Barrier::arrive(&storage.sent);
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    fence_bulk_copies();
    target.pass_turn(visit.block);
  }
}

}  // namespace softfuse::cuda::sm90
