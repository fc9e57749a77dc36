// A segment of a contiguous row, in the registers of some lanes. They take vectors by address, so
// rows of any length are read and written in aligned accesses, with no shared memory between.
#pragma once

#include "cuda/primitives/run.cuh"
#include "cuda/primitives/threads.cuh"
#include "cuda/sweep_plan.h"

namespace softfuse::cuda {

template <class T>
using Vector = Packed<T, kVector<T>>;

// One of a lane's vectors. It may stick out of its segment at either end.
template <class T, class Out>
class VectorRun : public RunSlots<VectorRun<T, Out>, kVector<T>> {
 public:
  static constexpr bool kOnlyX = true;
  static constexpr int kWidth = kVector<T>;

  __device__ VectorRun(int64_t first, int begin, int end, const Vector<T>* fetched)
      : VectorRun::RunSlots(first, begin, end), fetched_(fetched) {}

  // Nothing uses the result of an aligned load here, so all of a lane's are in flight together.
  __device__ __forceinline__ Vector<T> fetch(const Matrix& array, int64_t row_offset) const {
    const T* source =
        in_global_memory(reinterpret_cast<const T*>(array.data)) + row_offset + this->entry(0);
    Vector<T> vector{};
    if (this->is_empty()) return vector;
    if (phase_of(source) == 0 && reinterpret_cast<const std::byte*>(source + kWidth) <= array.end) {
      return *reinterpret_cast<const Vector<T>*>(source);
    }
    using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const std::uint32_t bits = this->holds(i) ? reinterpret_cast<const Bits*>(source)[i] : 0;
      vector.words[i * sizeof(T) / 4] |= bits << (i * sizeof(T) % 4 * 8);
    }
    return vector;
  }

  __device__ __forceinline__ void load(const Matrix& /*x*/, int64_t /*row_offset*/,
                                       float* values) const {
    fetched_->unpack(values);
  }

  __device__ __forceinline__ void store(const Matrix& array, int64_t row_offset,
                                        const float* values) const {
    Out* target =
        in_global_memory(reinterpret_cast<Out*>(array.data)) + row_offset + this->entry(0);
    if (!this->is_whole() || !is_aligned<kWidth>(target)) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (this->holds(i)) target[i] = narrow<Out>(values[i]);
      }
    } else if constexpr (sizeof(Out) == sizeof(T)) {
      store_vector(target, values);
    } else {
      store_aligned<kWidth>(target, values);
    }
  }

 private:
  const Vector<T>* fetched_;
};

template <class T, class Out = T>
class Segment {
 public:
  static constexpr int kWidth = kVector<T>;

  // `index` may lie past the row, for lanes that must only join in.
  __device__ Segment(const GradientProblem& problem, const VectorPlan& plan, int64_t index,
                     int64_t gradient_offset)
      : start_(index * plan.segment),
        length_(static_cast<int>(clamped(problem.length() - start_, 0, plan.segment))),
        own_((lane_index() & (plan.lanes - 1)) * kWidth),
        pitch_(plan.lanes * kWidth) {
    const auto element = reinterpret_cast<std::uintptr_t>(problem.x_gradient.data) / sizeof(Out);
    if (plan.by_address)
      own_ -= static_cast<int>((element + gradient_offset + start_) % (2 * kWidth));
  }

  [[nodiscard]] __device__ VectorRun<T, Out> run(int step,
                                                 const Vector<T>* fetched = nullptr) const {
    const int first = own_ + step * pitch_;
    return {start_ + first, -first, length_ - first, fetched};
  }

  // Adds up sums that were kept slot by slot. An address only rotates which slot of which lane has
  // a sum, and each level here pairs those half a turn apart, so the result does not depend on it.
  [[nodiscard]] __device__ float total(float (&sums)[kWidth]) const {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance * kWidth >= pitch_) continue;
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);
    }
    return pairwise_sum<kWidth>(sums);
  }

 private:
  int64_t start_;
  int length_;
  int own_;
  int pitch_;
};

// Counting through a block's groups of lanes, and block after block.
__device__ inline int64_t group_index(int64_t block, const VectorPlan& plan) {
  return (block * blockDim.x + threadIdx.x) >> (__ffs(plan.lanes) - 1);
}

}  // namespace softfuse::cuda
