// A writer thread of Hopper's backward kernel. It adds a tile's term of q's gradient to a float32
// accumulator in global memory, once the block of keys before has added its own. So the order of
// the sum is fixed, and since that block was claimed earlier, it is running or done.
#pragma once

#include <cuda/atomic>

#include "cuda/attention/backward_storage_sm90.cuh"

namespace softfuse::cuda::sm90 {

// A bulk copy takes another way to memory than the flag that announces it.
__device__ inline void fence_bulk_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Takes the visits of one stage. Two writers give each the time of two visits.
template <class Storage>
__device__ __forceinline__ void write_query_gradients(const AttentionGradientProblem& problem,
                                                      const BackwardPlan& plan, Storage& storage,
                                                      int stage) {
  constexpr int kBytes = sizeof storage.query_gradients;
  unsigned sent = 0;
#pragma unroll 1
  for (unsigned lap = 0;; lap ^= 1U) {
    Barrier::wait(&storage.of_rows.full[stage], lap);
    const Visit visit = storage.visits[stage];
    Barrier::arrive(&storage.of_rows.empty[stage]);
    if ((visit.flags & Visit::kDone) != 0) return;
    if ((visit.flags & Visit::kEmpty) != 0) continue;
    if (!problem.wants_queries()) {
      Barrier::wait(&storage.staged[stage], sent);
      sent ^= 1U;
      Barrier::arrive(&storage.sent);
      continue;
    }

    const int index =
        plan.accumulator_index(plan.tile_index(visit.matrix, visit.tile), visit.block);
    float* target = plan.accumulators + int64_t{index} * (kBytes / sizeof(float));
    const ::cuda::atomic_ref<int, ::cuda::thread_scope_device> turn(plan.turns[index]);
    bool leads = true;
    if (visit.turn != 0) {
      // An acquiring load would empty L1 each time, which bulk copies do not pass through.
      while (turn.load(::cuda::memory_order_relaxed) != visit.turn) {
        leads = false;
        if (plan.knob & 16) __nanosleep(200);
      }
      fence_bulk_copies();
      if (leads && (plan.knob & 4) != 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(target), "n"(kBytes));
    }
    if (plan.knob & 2) *(volatile int*)&storage.leads = leads;
    Barrier::wait(&storage.staged[stage], sent);
    sent ^= 1U;
    cutlass::arch::fence_view_async_shared();  // Here, it costs the consumers no time.
    const int each = (plan.knob & 8) != 0 ? kBytes / 8 : kBytes;
#pragma unroll 1
    for (int at = 0; at < kBytes; at += each) {
      if (visit.turn == 0) {
        cute::SM90_BULK_COPY_S2G::copy(storage.query_gradients + at / 4, target + at / 4, each);
      } else {
        asm volatile(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                target + at / 4),
            "r"(cute::cast_smem_ptr_to_uint(storage.query_gradients) + at), "r"(each)
            : "memory");
      }
      cute::tma_store_arrive();
      cute::tma_store_wait<1>();
    }
    cute::tma_store_wait<0>();  // Only until shared memory has been read.
    Barrier::arrive(&storage.sent);
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    fence_bulk_copies();
    turn.store(visit.block + 1, ::cuda::memory_order_release);
  }
}

}  // namespace softfuse::cuda::sm90
