// Ranks entries for top-k in shared memory, once a bar has left few of them.
#pragma once

#include "cuda/common/threads.cuh"
#include "cuda/topk/plan.h"

namespace softfuse::cuda {

// An entry's key above the complement of its place: larger is better, and none tie.
template <class Real>
using Entry = std::conditional_t<std::is_same_v<Real, float>, std::uint64_t, unsigned __int128>;
inline constexpr unsigned kPlaceBits = 32;

template <class Real>
__device__ Entry<Real> entry_of(typename Rank<Real>::Key key, int place) {
  return Entry<Real>{key} << kPlaceBits | ~static_cast<std::uint32_t>(place);
}

// Among a multiple of kCounted items.
inline constexpr int kCounted = 16;
template <class Item>
__device__ __forceinline__ int count_above(const Item* items, int count, Item own) {
  items = static_cast<const Item*>(__builtin_assume_aligned(items, kVectorBytes));
  int above = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += kCounted) {
#pragma unroll
    for (int i = 0; i < kCounted; ++i) above += items[first + i] > own ? 1 : 0;
  }
  return above;
}

// An entry that is no better than the block's kth best, found from the best of each thread. If
// every warp has ceil(k / warps) at or above it, the block has k.
template <class Item>
__device__ Item bar_for(Item best, int64_t k, Item* room) {
  __shared__ Item bars[kMaxTopKThreads / kWarpSize];
  const int warps = warp_count();
  const int warp = warp_index();
  if (k > warps * kWarpSize) return 0;
  const int wanted = (static_cast<int>(k) + warps - 1) >> (__ffs(warps) - 1);
  // Threads are dealt to the warps in turn, which keeps the bar high in sorted or tied rows too.
  room[(threadIdx.x & (warps - 1)) * kWarpSize + (threadIdx.x >> (__ffs(warps) - 1))] = best;
  __syncthreads();
  const Item own = room[threadIdx.x];
  const int better = count_above(room + warp * kWarpSize, kWarpSize, own);
  if (better == wanted - 1) bars[warp] = own;
  __syncthreads();
  Item bar = bars[0];
#pragma unroll 1
  for (int i = 1; i < warps; ++i) bar = bars[i] < bar ? bars[i] : bar;
  return bar;
}

// The block sorts a power of two of items, largest first.
template <class Item>
__device__ void bitonic_sort(Item* items, int count) {
  for (int size = 2; size <= count; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = static_cast<int>(threadIdx.x); pair < count / 2; pair += blockDim.x) {
        const int first = 2 * pair - (pair & (distance - 1));
        const Item a = items[first];
        const Item b = items[first + distance];
        if ((a < b) == ((first & size) == 0)) {
          items[first] = b;
          items[first + distance] = a;
        }
      }
      // Up to this distance, a warp's pairs are its own.
      if (distance > kWarpSize || (distance == 1 && size > kWarpSize)) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }
  __syncthreads();
}

// values[index], without moving the values from registers to memory.
template <int kCount, class Real>
__device__ __forceinline__ Real pick(const Real* values, int index) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    const Real low = pick<kCount / 2>(values, index);
    const Real high = pick<kCount / 2>(values + kCount / 2, index);
    return (index & kCount / 2) == 0 ? low : high;
  }
}

// The block calls `visit(rank, item)` for at least its k best items. A thread's `share` has best()
// and for_each_from(bar, visit). `items` has room for a power of two that is as many as there are.
template <class Share, class Item, class Visit>
__device__ __forceinline__ void rank_best(const Share& share, int64_t k, Item* items,
                                          const Visit& visit) {
  constexpr int kMostCounted = 256;  // More are sorted.
  __shared__ int survivors;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  if (thread == 0) survivors = 0;
  const Item bar = bar_for(share.best(), k, items);
  __syncthreads();
  // Their order here varies, but no two are equal, so their ranks do not.
  share.for_each_from(bar, [&](Item item) { items[atomicAdd(&survivors, 1)] = item; });
  __syncthreads();

  const int count = survivors;
  const bool are_few = count <= ::min(2 * threads, kMostCounted);
  const int padded = are_few ? round_up(count, kCounted) : 1 << (32 - __clz(count - 1));
  for (int i = count + thread; i < padded; i += threads) items[i] = 0;
  __syncthreads();

  if (!are_few) bitonic_sort(items, padded);
  const int ranked = are_few || count < k ? count : static_cast<int>(k);
  for (int i = thread; i < ranked; i += threads)
    visit(are_few ? count_above(items, padded, items[i]) : i, items[i]);
}

}  // namespace softfuse::cuda
