// Hopper's ways for the blocks of a cluster to reach one another.
#pragma once

#include <cstdint>

#include "core/state.h"

namespace softfuse::cuda::sm90 {

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Collects values that the cluster's blocks send to this one. The barrier counts their bytes as
// they land; a cluster-wide barrier would also make every thread wait for a memory fence.
class Inbox {
 public:
  __device__ explicit Inbox(std::uint64_t* barrier) : barrier_(shared_address(barrier)) {}

  // Every thread of the cluster takes part. It returns once all blocks can receive.
  __device__ void open(int bytes) const {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(barrier_)
          : "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier_),
                   "r"(bytes)
                   : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }

  // To the place in block `rank` that `slot` has in this one.
  __device__ void send(State<float> state, State<float>* slot, int rank, bool sends = true) const {
    const Route route = route_to(slot, sends ? rank : 0);
    asm volatile(
        "{ .reg .pred sends;"
        "  setp.ne.b32 sends, %4, 0;"
        "  @sends st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], "
        "{%2, %3}, [%1]; }" ::"r"(route.slot),
        "r"(route.barrier), "f"(state.max), "f"(state.sum), "r"(static_cast<int>(sends))
        : "memory");
  }

  __device__ void send(float value, float* slot, int rank) const {
    const Route route = route_to(slot, rank);
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
            route.slot),
        "r"(route.barrier), "f"(value)
        : "memory");
  }

  // Four floats.
  __device__ void send_vector(const float* values, float* slot, int rank) const {
    const Route route = route_to(slot, rank);
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], "
        "{%2, %3, %4, %5}, [%1];" ::"r"(route.slot),
        "r"(route.barrier), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
        : "memory");
  }

  __device__ void await_full(unsigned lap = 0) const {
    unsigned full = 0;
    while (full == 0) {  // NOLINT(bugprone-infinite-loop): the assembly sets it.
      asm volatile(
          "{ .reg .pred full;"
          "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%1], %2;"
          "  selp.u32 %0, 1, 0, full; }"
          : "=r"(full)
          : "r"(barrier_), "r"(lap)
          : "memory");
    }
  }

 private:
  // Addresses in another block's shared memory.
  struct Route {
    unsigned slot;
    unsigned barrier;
  };

  [[nodiscard]] __device__ Route route_to(const void* slot, int rank) const {
    const auto mapped = [&](unsigned address) {
      asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
      return address;
    };
    return {mapped(shared_address(slot)), mapped(barrier_)};
  }

  unsigned barrier_;
};

}  // namespace softfuse::cuda::sm90
