// The sets of threads that can share a row. Each has max() and sum(), which all of its threads call
// together, and which give them all the same bits in a fixed order.
#pragma once

#include "core/state.h"
#include "cuda/common/limits.h"
#include "cuda/common/threads.cuh"

namespace softfuse::cuda {

template <class Real>
__device__ Real from_partner(Real value, int distance) {
  return __shfl_xor_sync(~0U, value, distance);
}
__device__ inline SplitSum from_partner(SplitSum sum, int distance) {
  return {.ties = from_partner(sum.ties, distance), .rest = from_partner(sum.rest, distance)};
}

// Gives a scope its max() and sum() from one reduce(value, operation).
template <class Scope>
struct Reductions {
  template <class Real>
  __device__ Real max(Real value) const {
    return scope().template reduce<0>(value, [](Real a, Real b) { return max_or_nan(a, b); });
  }
  template <class Total>
  __device__ Total sum(Total value) const {
    return scope().template reduce<1>(value, [](Total a, Total b) { return a + b; });
  }

 private:
  friend Scope;
  Reductions() = default;

  __device__ const Scope& scope() const { return static_cast<const Scope&>(*this); }
};

// Within each aligned span of a warp's lanes, those that lie `stride` apart. Powers of two both.
struct LaneScope : Reductions<LaneScope> {
  int span;
  int stride;

  __device__ explicit LaneScope(int span = kWarpSize, int stride = 1)
      : span(span), stride(stride) {}

  template <int kPhase, class T, class Operation>
  __device__ T reduce(T value, Operation operation) const {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= span) break;
      if (distance >= stride) value = operation(value, from_partner(value, distance));
    }
    return value;
  }
};

// The threads of a block whose indices are equal modulo `columns`, a power of two.
template <class Real>
struct ColumnScope : Reductions<ColumnScope<Real>> {
  int columns;

  __device__ explicit ColumnScope(int columns) : columns(columns) {}

  // Maxima and sums alternate, so each phase's barrier also guards the other's buffer.
  template <int kPhase, class T, class Operation>
  __device__ T reduce(T value, Operation operation) const {
    __shared__ Sum<Real> buffer[kMaxStridedThreads];
    value = LaneScope(kWarpSize, columns).reduce<kPhase>(value, operation);
    const unsigned step = ::max(columns, kWarpSize);
    if (blockDim.x == step) return value;

    auto* partial = reinterpret_cast<T*>(buffer);
    partial[threadIdx.x] = value;
    __syncthreads();
    const unsigned first = threadIdx.x & (step - 1);
    value = partial[first];
    for (unsigned i = first + step; i < blockDim.x; i += step) value = operation(value, partial[i]);
    return value;
  }
};

// One warp merges `count` states, at most kFanIn.
template <class Real>
__device__ State<Real> merge_in_warp(const State<Real>* states, int count) {
  const int lane = lane_index();
  const int mine = static_cast<unsigned>(count - lane + kWarpSize - 1) / kWarpSize;
  return merge<Real>(LaneScope(), mine, [&](int i) { return states[lane + i * kWarpSize]; });
}

}  // namespace softfuse::cuda
