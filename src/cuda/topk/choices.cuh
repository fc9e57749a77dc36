// Top-k of a row that some lanes hold in registers: they take its best entry k times over.
#pragma once

#include "core/topk/topk.h"
#include "cuda/common/reduce.cuh"

namespace softfuse::cuda {

// Not inlined: these kernels are so short that jumping over its code would show.
template <class Real>
__device__ __noinline__ Real with_remaining_steps(const TopKProblem& problem, int64_t row,
                                                  Real ranked) {
  problem.after_ranking(problem.scorer<Real>(row)).apply(OneEntry{}, &ranked);
  return ranked;
}

// A plain kernel is one for calls without score options.
template <bool kPlain, class Real>
__device__ __forceinline__ Real score_of_ranked(const TopKProblem& problem, int64_t row,
                                                Real ranked) {
  return !kPlain && problem.has_score_options() ? with_remaining_steps(problem, row, ranked)
                                                : ranked;
}

struct alignas(8) Choice {
  Rank<float>::Key key;
  int entry;

  [[nodiscard]] __device__ float score() const { return Rank<float>::score(key); }
};

// Removes the best of the lanes' keys, or of equal ones the earliest. `entry_of(slot)` must grow
// with the slot, and lie past the row for kSlots.
template <int kSlots, class EntryOf>
__device__ __forceinline__ Choice take_best(Rank<float>::Key (&keys)[kSlots], int lanes,
                                            const EntryOf& entry_of) {
  using Key = Rank<float>::Key;
  const LaneScope scope(lanes);
  Key best = Rank<float>::kAbsent;
#pragma unroll
  for (const Key key : keys) best = max(best, key);
  best = lanes == kWarpSize ? __reduce_max_sync(~0U, best)
                            : scope.reduce<0>(best, [](Key a, Key b) { return max(a, b); });
  int first = kSlots;
#pragma unroll
  for (int slot = kSlots - 1; slot >= 0; --slot) first = keys[slot] == best ? slot : first;
  const int own = entry_of(first);
  const int entry = lanes == kWarpSize
                        ? __reduce_min_sync(~0U, own)
                        : scope.reduce<0>(own, [](int a, int b) { return min(a, b); });
  const int taken = own == entry ? first : kSlots;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot)
    keys[slot] = slot == taken ? Rank<float>::kAbsent : keys[slot];
  return {best, entry};
}

}  // namespace softfuse::cuda
