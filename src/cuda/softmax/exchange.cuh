// States that travel between the blocks of a cooperative launch, through L2.
#pragma once

#include <cuda/atomic>

#include "cuda/common/reduce.cuh"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {

// A state is one 64-bit word, so it needs no flag beside it. All ones marks one that has not
// arrived: that is a NaN, but not the one that the GPU's arithmetic makes.
using ExchangeSlot = std::uint64_t;
inline constexpr ExchangeSlot kPending = ~ExchangeSlot{0};

__device__ inline auto shared_by_device(ExchangeSlot& slot) {
  return ::cuda::atomic_ref<ExchangeSlot, ::cuda::thread_scope_device>(slot);
}

__device__ inline void send(ExchangeSlot& slot, State<float> state) {
  const ExchangeSlot word =
      ExchangeSlot{__float_as_uint(state.sum)} << 32U | __float_as_uint(state.max);
  shared_by_device(slot).store(word, ::cuda::memory_order_relaxed);
}

// A warp waits for `count` states, and merges them by way of `room`. Many blocks read the same few
// lines of L2, so it rests `patience` nanoseconds between looks, and asks only for what it lacks.
__device__ inline State<float> receive(ExchangeSlot* exchange, int count, int patience,
                                       State<float>* room) {
  constexpr int kAtOnce = 8;  // Loads in flight, per lane.
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce * kWarpSize) {
    const int own = first + lane_index();
    ExchangeSlot* own_slots = in_global_memory(exchange) + own;
    ExchangeSlot words[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) words[i] = i * kWarpSize < count - own ? kPending : 0;
    for (;; __nanosleep(patience)) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (words[i] != kPending) continue;
        words[i] = shared_by_device(own_slots[i * kWarpSize]).load(::cuda::memory_order_relaxed);
      }
      bool pending = false;
#pragma unroll
      for (const ExchangeSlot word : words) pending |= word == kPending;
      if (__any_sync(~0U, static_cast<int>(pending)) == 0) break;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i * kWarpSize >= count - own) break;
      room[own + i * kWarpSize] = {.max = __uint_as_float(words[i]),
                                   .sum = __uint_as_float(words[i] >> 32U)};
    }
  }
  return merge_in_warp(room, count);
}

}  // namespace softfuse::cuda
