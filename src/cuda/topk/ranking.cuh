// Ranks entries for top-k in shared memory, once a bar has left few of them.
#pragma once

#include "cuda/common/threads.cuh"
#include "cuda/topk/plan.h"

namespace softfuse::cuda {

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

// values[index * kStep], without moving the values from registers to memory.
template <int kCount, int kStep = 1, class Real>
__device__ __forceinline__ Real pick(const Real* values, int index) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    const Real low = pick<kCount / 2, kStep>(values, index);
    const Real high = pick<kCount / 2, kStep>(values + kCount / 2 * kStep, index);
    return (index & kCount / 2) == 0 ? low : high;
  }
}

inline constexpr int kMostCounted = 256;

// The block calls `visit(rank, item)` for at least the k best of `count` items. Up to `few`, it
// counts each one's rank; more are sorted in place. There is room for a power of two of them.
template <class Item, class Visit>
__device__ __forceinline__ void visit_ranked(Item* items, int count, int64_t k, int few,
                                             const Visit& visit) {
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const bool are_few = count <= few;
  const int padded = are_few ? round_up(count, kCounted) : 1 << (32 - __clz(count - 1));
  for (int i = count + thread; i < padded; i += threads) items[i] = 0;
  __syncthreads();

  if (!are_few) bitonic_sort(items, padded);
  const int ranked = are_few || count < k ? count : static_cast<int>(k);
  for (int i = thread; i < ranked; i += threads)
    visit(are_few ? count_above(items, padded, items[i]) : i, items[i]);
}

// The same for the items of all threads' shares, which have best() and for_each_from(bar, visit).
template <class Share, class Item, class Visit>
__device__ __forceinline__ void rank_best(const Share& share, int64_t k, Item* items,
                                          const Visit& visit) {
  __shared__ int survivors;
  if (threadIdx.x == 0) survivors = 0;
  const Item bar = bar_for(share.best(), k, items);
  __syncthreads();
  // Their order here varies, but no two are equal, so their ranks do not.
  share.for_each_from(bar, [&](Item item) { items[atomicAdd(&survivors, 1)] = item; });
  __syncthreads();
  visit_ranked(items, survivors, k, smaller<int>(2 * blockDim.x, kMostCounted), visit);
}

}  // namespace softfuse::cuda
