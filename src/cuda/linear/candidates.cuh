// How a warp gets the best of a tile's row into the row's sorted list. A lane has kSlots
// neighbours.
#pragma once

#include "cuda/common/mma.cuh"
#include "cuda/linear/plan.h"
#include "cuda/topk/ranking.cuh"

namespace softfuse::cuda {

// A key that at least `count` are above, and few more unless they tie. Found bit by bit.
template <class Key, int kSlots>
__device__ __forceinline__ Key bar_in_warp(const Key (&keys)[kSlots], int count) {
  Key bar = 0;
#pragma unroll 1
  for (Key bit = ~(~Key{0} >> 1U); bit != 0; bit >>= 1U) {
    int above = 0;
#pragma unroll
    for (const Key key : keys) above += key > (bar | bit) ? 1 : 0;
    above = __reduce_add_sync(~0U, above);
    if (above >= count) bar |= bit;
    if (above >= count && above <= round_up(count, kCounted)) break;
  }
  return bar;
}

// How many of up to kMost sorted things pass a test that only the first ones do.
template <int kMost, class Passes>
__device__ __forceinline__ int count_leading(int count, const Passes& passes) {
  int passed = 0;
#pragma unroll
  for (int step = kMost; step > 0; step /= 2) {
    if (passed + step <= count && passes(passed + step - 1)) passed += step;
  }
  return passed;
}

// The keys that are above a bar, gathered in shared memory.
template <class Real, int kSlots>
class Candidates {
 public:
  using Key = typename Rank<Real>::Key;
  static constexpr int kMoved = 2;  // Entries of the list that a lane has at once.

  // The list's entries just before `end`.
  struct Stretch {
    int first;
    int count;
    Key keys[kMoved];
    int64_t indices[kMoved];

    __device__ __forceinline__ Stretch(const Key* list, const int64_t* all_indices, int end)
        : first(max(end - kMoved * kWarpSize, 0)), count(end - first) {
#pragma unroll
      for (int i = 0; i < kMoved; ++i) {
        keys[i] = own(i) < count ? list[first + own(i)] : 0;
        indices[i] = own(i) < count ? all_indices[first + own(i)] : 0;
      }
    }
  };

  __device__ __forceinline__ Candidates(std::byte* scratch, const Key (&keys)[kSlots], Key bar)
      : memory_(*reinterpret_cast<Memory*>(scratch)) {
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const unsigned lanes = __ballot_sync(~0U, static_cast<int>(keys[i] > bar));
      if (keys[i] > bar) {
        memory_.items[count_ + __popc(lanes & (1U << lane) - 1)] =
            entry_of<Real>(keys[i], lane * kSlots + i);
      }
      count_ += __popc(lanes);
    }
  }

  [[nodiscard]] __device__ bool any() const { return count_ > 0; }

  // Merges them into a list of earlier entries, which ends in `stretch`, and cuts it off at `room`.
  __device__ __forceinline__ void insert(Key* list, int64_t* indices, Stretch stretch, int room,
                                         int64_t first_index) const {
    // The list's entries make way from its end, until they beat all candidates.
    sort();
    int beaten_by[kSlots] = {};
#pragma unroll 1
    while (true) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kMoved; ++i) memory_.stretch[own(i)] = stretch.keys[i];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kMoved; ++i) {
        const int at = stretch.first + own(i);
        const int shift =
            count_leading<kMost>(count_, [&](int j) { return key_at(j) > stretch.keys[i]; });
        if (own(i) < stretch.count && shift > 0 && at + shift < room) {
          list[at + shift] = stretch.keys[i];
          indices[at + shift] = stretch.indices[i];
        }
      }
      for_each_own([&](int i) {
        const Key key = key_at(own(i));
        beaten_by[i] += count_leading<kMoved * kWarpSize>(
            stretch.count, [&](int j) { return memory_.stretch[j] >= key; });
      });
      if (stretch.first == 0 || memory_.stretch[0] >= key_at(0)) break;
      stretch = Stretch(list, indices, stretch.first);
    }
    for_each_own([&](int i) {
      if (const int place = stretch.first + beaten_by[i] + own(i); place < room) {
        list[place] = key_at(own(i));
        indices[place] = first_index + ~static_cast<std::uint32_t>(memory_.items[own(i)]);
      }
    });
  }

 private:
  static constexpr int kMost = kSlots * kWarpSize;

  struct Memory {
    Entry<Real> items[kMost];
    Key stretch[kMoved * kWarpSize];
  };
  static_assert(sizeof(Memory) <= kChoiceBytes);

  // Things are dealt to the lanes in turn.
  __device__ static int own(int i) { return i * kWarpSize + lane_index(); }

  template <class Visit>
  __device__ __forceinline__ void for_each_own(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (i * kWarpSize >= count_) break;
      if (own(i) < count_) visit(i);
    }
  }

  [[nodiscard]] __device__ Key key_at(int i) const {
    return static_cast<Key>(memory_.items[i] >> kPlaceBits);
  }

  __device__ __forceinline__ void sort() const {
    const int padded = round_up(count_, kCounted);
    if (count_ + lane_index() < padded) memory_.items[count_ + lane_index()] = 0;
    __syncwarp();
    Entry<Real> items[kSlots];
    int ranks[kSlots];
    for_each_own([&](int i) {
      items[i] = memory_.items[own(i)];
      ranks[i] = count_above(memory_.items, padded, items[i]);
    });
    __syncwarp();
    for_each_own([&](int i) { memory_.items[ranks[i]] = items[i]; });
  }

  Memory& memory_;
  int count_ = 0;
};

}  // namespace softfuse::cuda
