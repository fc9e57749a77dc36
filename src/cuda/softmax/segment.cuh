// A segment of a contiguous row, in the registers of some lanes. They take vectors by address, so
// rows of any length are read and written in aligned accesses, with no shared memory between.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/loss/plan.h"
#include "cuda/softmax/by_element.cuh"

namespace softfuse::cuda {

// Lets the compiler drop the code for masks, after the launcher has checked that there are none.
__device__ __forceinline__ void assume_none(const Masking& masking) {
  __builtin_assume(!masking.given);
  __builtin_assume(!masking.banded);
  __builtin_assume(masking.lengths.data == nullptr);
}

// One of a lane's vectors. It may stick out of its segment at either end.
template <class T, class Out>
class VectorFragment : public FragmentSlots<VectorFragment<T, Out>, kVector<T>> {
 public:
  static constexpr bool kOnlyX = true;
  static constexpr int kWidth = kVector<T>;

  __device__ VectorFragment(int64_t first, unsigned held, const Vector<T>* fetched, Out* target)
      : VectorFragment::FragmentSlots(first, held), fetched_(fetched), target_(target) {}

  __device__ __forceinline__ void load(const Matrix& /*x*/, int64_t /*row_offset*/,
                                       float* values) const {
    fetched_->unpack(values);
  }

  __device__ __forceinline__ void store(const Matrix& /*x_gradient*/, int64_t /*row_offset*/,
                                        const float* values) const {
    if (!this->is_whole() || !is_aligned<kWidth>(target_)) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (this->holds(i)) target_[i] = narrow<Out>(values[i]);
      }
    } else if constexpr (sizeof(Out) == sizeof(T)) {
      store_vector(target_, values);
    } else {
      store_aligned<kWidth>(target_, values);
    }
  }

 private:
  const Vector<T>* fetched_;
  Out* target_;
};

template <class T, class Out = T>
class Segment {
 public:
  using Fragment = VectorFragment<T, Out>;
  static constexpr int kWidth = kVector<T>;

  // The vectors are aligned in `target_array`, where any stores go. `index` may lie past the row,
  // for lanes that must only join in.
  __device__ Segment(const ScoreSource& problem, const Matrix& target_array, const VectorPlan& plan,
                     int64_t row, int64_t index, Span visible)
      : Segment(problem, target_array.at<Out>(problem.rows, row), plan, index, visible) {}

  __device__ Segment(const ScoreSource& problem, Out* target_row, const VectorPlan& plan,
                     int64_t index, Span visible)
      : pitch_(plan.lanes * kWidth) {
    const int64_t start = index * plan.segment;
    Out* target = in_global_memory(target_row) + start;
    int own = (lane_index() & (plan.lanes - 1)) * kWidth;
    if (plan.by_address)
      own -=
          static_cast<int>(reinterpret_cast<std::uintptr_t>(target) / sizeof(Out) % (2 * kWidth));
    first_ = start + own;
    target_ = target + own;

    const auto slots_of = [&](Span span) {
      const int begin = static_cast<int>(clamped(span.first - start, 0, plan.segment)) - own;
      const int end = static_cast<int>(clamped(span.last - start, 0, plan.segment)) - own;
      if (begin <= 0 && end >= (kLaneVectors - 1) * pitch_ + kWidth) return ~0U;
      unsigned slots = 0;
#pragma unroll
      for (int step = 0; step < kLaneVectors; ++step) {
        slots |= Fragment::slots_between(begin - step * pitch_, end - step * pitch_)
                 << step * kWidth;
      }
      return slots;
    };
    held_ = slots_of({.first = 0, .last = problem.length()});
    seen_ = problem.masking.narrows() ? slots_of(visible) : held_;
  }

  [[nodiscard]] __device__ Fragment fragment(int step, const Vector<T>* fetched = nullptr) const {
    return {first_ + step * pitch_, of_step(held_, step), fetched, target_ + step * pitch_};
  }
  [[nodiscard]] __device__ Fragment visible_fragment(int step) const {
    return {first_ + step * pitch_, of_step(seen_, step), nullptr, nullptr};
  }

  // The vectors that have visible entries. Nothing here waits for one, so all are in flight
  // together.
  __device__ __forceinline__ void fetch(const Matrix& array, int64_t row_offset,
                                        Vector<T> (&vectors)[kLaneVectors]) const {
    const T* source = source_in(array, row_offset);
    if (has_vectors(array, source)) {
#pragma unroll
      for (int step = 0; step < kLaneVectors; ++step) {
        vectors[step] = {};
        if (of_step(seen_, step) != 0)
          vectors[step] = *reinterpret_cast<const Vector<T>*>(source + step * pitch_);
      }
    } else {
#pragma unroll
      for (int step = 0; step < kLaneVectors; ++step) {
        vectors[step] = fetch_by_element(source + step * pitch_, of_step(seen_, step));
      }
    }
  }

  // The same into shared memory, `pitch` vectors apart, for a kernel that lacks the registers.
  __device__ __forceinline__ void stage(const Matrix& array, int64_t row_offset, Vector<T>* vectors,
                                        int pitch) const {
    const T* source = source_in(array, row_offset);
    if (has_vectors(array, source)) {
#pragma unroll
      for (int step = 0; step < kLaneVectors; ++step) {
        if (of_step(seen_, step) != 0) copy_vector(vectors + step * pitch, source + step * pitch_);
      }
    } else {
#pragma unroll 2
      for (int step = 0; step < kLaneVectors; ++step) {
        vectors[step * pitch] = fetch_by_element(source + step * pitch_, of_step(seen_, step));
      }
    }
  }

  // Adds up sums that were kept slot by slot. An address only rotates which slot of which lane has
  // a sum, and each level here pairs those half a turn apart, so the result does not depend on it.
  [[nodiscard]] __device__ float total(float (&sums)[kWidth]) const {
    const int lanes = pitch_ / kWidth;
    if (lanes < kWidth) {
#pragma unroll
      for (int distance = kWidth / 4; distance > 0; distance /= 2) {
        if (distance >= lanes) continue;
#pragma unroll
        for (float& sum : sums) sum += from_partner(sum, distance);
      }
      return pairwise_sum<kWidth>(sums);
    }
    // The same pairs in fewer shuffles: partners each take half of the slots further.
    int distance = lanes;
#pragma unroll
    for (int half = kWidth / 2; half > 0; half /= 2) {
      distance /= 2;
      const bool takes_upper = (lane_index() & distance) != 0;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float given = takes_upper ? sums[i] : sums[i + half];
        sums[i] = (takes_upper ? sums[i + half] : sums[i]) + from_partner(given, distance);
      }
    }
    while ((distance >>= 1) > 0) sums[0] += from_partner(sums[0], distance);
#pragma unroll
    for (int level = 2; level <= kWidth; level *= 2)
      sums[0] += from_partner(sums[0], static_cast<unsigned>(lanes) / level);
    return sums[0];
  }

 private:
  [[nodiscard]] __device__ const T* source_in(const Matrix& array, int64_t row_offset) const {
    return in_global_memory(reinterpret_cast<const T*>(array.data)) + row_offset + first_;
  }

  // Not if the array is aligned otherwise than the target, or this is its very end.
  [[nodiscard]] __device__ bool has_vectors(const Matrix& array, const T* source) const {
    const int steps = (kWarpSize - __clz(seen_) + kWidth - 1) / kWidth;
    const T* end = source + (::min(steps, kLaneVectors) - 1) * pitch_ + kWidth;
    return phase_of(source) == 0 && reinterpret_cast<const std::byte*>(end) <= array.end;
  }

  __device__ static unsigned of_step(unsigned slots, int step) {
    return slots >> step * kWidth & (1U << kWidth) - 1;
  }

  int pitch_;
  int64_t first_;
  Out* target_;
  unsigned held_;  // A bit for each slot that is in the segment...
  unsigned seen_;  // ...and for those that are also visible.
};

// Counting through a block's groups of lanes, and block after block.
__device__ inline int64_t group_index(int64_t block, const VectorPlan& plan) {
  return (block * blockDim.x + threadIdx.x) >> (__ffs(plan.lanes) - 1);
}

}  // namespace softfuse::cuda
