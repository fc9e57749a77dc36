// A thread's runs, in registers: see core/source.h.
#pragma once

#include "core/source.h"
#include "cuda/primitives/vectors.cuh"

namespace softfuse::cuda {

// Everything of a run but its loads and stores. Its slots are groups of kWidth adjacent entries,
// `pitch` apart.
template <class Derived, int kSlots, int kWidth = kSlots>
class RunSlots {
 public:
  static constexpr int kSize = kSlots;
  static constexpr bool kOnlyX = false;

  [[nodiscard]] __device__ static constexpr int count() { return kSize; }
  [[nodiscard]] __device__ int64_t entry(int slot) const { return first_ + offset(slot); }
  [[nodiscard]] __device__ bool holds(int slot) const {
    return offset(slot) >= begin_ && offset(slot) < end_;
  }
  [[nodiscard]] __device__ bool is_empty() const {
    return begin_ >= end_ || end_ <= 0 || begin_ > offset(kSize - 1);
  }
  [[nodiscard]] __device__ bool is_whole() const { return begin_ <= 0 && end_ > offset(kSize - 1); }

  [[nodiscard]] __device__ Derived within(Span span) const {
    Derived run = static_cast<const Derived&>(*this);
    run.begin_ = static_cast<int>(clamped(span.first - first_, begin_, end_));
    run.end_ = static_cast<int>(clamped(span.last - first_, begin_, end_));
    return run;
  }

  template <class Real>
  __device__ __forceinline__ void hide(Real* values, Real with = -kInfinity<Real>) const {
    if (is_whole()) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = holds(i) ? values[i] : with;
  }

  template <class Real>
  __device__ __forceinline__ static void cap(const Scorer<Real>& scorer, Real* values) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = scorer.capped(values[i]);
  }

  template <class Real>
  __device__ __forceinline__ static void exp(const Real* scores, Real shift, Real* weights) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) weights[i] = exp_below(scores[i], shift);
  }

  template <class Real>
  __device__ __forceinline__ static Real max(const Real* values) {
    Real largest = values[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) largest = max_or_nan(largest, values[i]);
    return largest;
  }

  template <class Real>
  __device__ __forceinline__ static Real sum(const Real* values) {
    Real terms[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) terms[i] = values[i];
    return pairwise_sum<kSize>(terms);
  }

 protected:
  [[nodiscard]] __device__ int offset(int slot) const {
    return slot / kWidth * pitch_ + slot % kWidth;
  }

 private:
  friend Derived;

  // Holds the entries from `begin` to `end` past `first`, of those that it has slots for.
  __device__ RunSlots(int64_t first, int begin, int end, int pitch = kWidth)
      : first_(first), begin_(begin), end_(end), pitch_(pitch) {}

  int64_t first_;
  int begin_;
  int end_;
  int pitch_;
};

// Calls `visit(T{})` with the element type of a floating-point array or a boolean mask.
template <class Real, class Visit>
__device__ __forceinline__ void visit_loadable(DType dtype, const Visit& visit) {
  if (dtype == DType::kBool) {
    visit(Keep{});
  } else {
    visit_dtype<Real>(dtype, visit);
  }
}

// Rows with entries along several axes are rare, and would add this loop to every load.
__device__ __noinline__ inline int64_t offset_along_axes(const Extent& entries,
                                                         const Strides& strides, int64_t entry) {
  return offset_of(entries, strides, entry);
}

// In global memory, of any type and strides. Whole aligned groups move as vectors.
template <int kWidth = kRunSize, bool kOneAxis = false>
class GlobalRun : public RunSlots<GlobalRun<kWidth, kOneAxis>, kRunSize, kWidth> {
 public:
  __device__ GlobalRun(const Extent& entries, int64_t first, int count)
      : GlobalRun(entries, first, 0, count, kWidth) {}
  __device__ GlobalRun(const Extent& entries, int64_t first, int begin, int end, int pitch)
      : GlobalRun::RunSlots(first, begin, end, pitch), entries_(&entries) {}

  template <class Real>
  __device__ __forceinline__ void load(const Matrix& array, int64_t row_offset,
                                       Real* values) const {
    const auto load_vectors = [&]<class T>(const T* first) {
#pragma unroll
      for (int i = 0; i < kRunSize; i += kWidth)
        load_aligned<kWidth>(first + this->offset(i), values + i);
    };
    if (as_vectors<Real>(array, row_offset, load_vectors)) return;
    int64_t offsets[kRunSize];
    find_offsets(array, row_offset, offsets);
    visit_loadable<Real>(array.dtype, [&]<class T>(T /*element*/) {
      const T* data = in_global_memory(reinterpret_cast<const T*>(array.data));
      T elements[kRunSize] = {};
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) {
        if (this->holds(i)) elements[i] = data[offsets[i]];
      }
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) values[i] = widen(elements[i]);
    });
  }

  template <class Real>
  __device__ __forceinline__ void store(const Matrix& array, int64_t row_offset,
                                        const Real* values) const {
    static_assert(kWidth == 1 || kWidth == kRunSize);
    const auto store_vectors = [&]<class T>(T* first) {
      if constexpr (kWidth == kRunSize && !std::is_same_v<T, Keep>) {
#pragma unroll
        for (int i = 0; i < kRunSize; i += kVector<T>) store_vector(first + i, values + i);
      }
    };
    if (as_vectors<Real>(array, row_offset, store_vectors)) return;
    int64_t offsets[kRunSize];
    find_offsets(array, row_offset, offsets);
    visit_dtype<Real>(array.dtype, [&]<class T>(T /*element*/) {
      T* data = in_global_memory(reinterpret_cast<T*>(array.data));
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) {
        if (this->holds(i)) data[offsets[i]] = narrow<T>(values[i]);
      }
    });
  }

 private:
  // Calls `move` with the address of the first slot, and is true, if the groups are vectors.
  template <class Real, class Move>
  __device__ __forceinline__ bool as_vectors(const Matrix& array, int64_t row_offset,
                                             const Move& move) const {
    if constexpr (std::is_same_v<Real, float> && kWidth > 1) {
      const int bytes = size_of(array.dtype);
      std::byte* first = in_global_memory(array.data) + (row_offset + this->entry(0)) * bytes;
      if (this->is_whole() && (kOneAxis || entries_->rank == 1) && array.entries.step[0] == 1 &&
          (phase_of(first) & (kWidth * bytes - 1)) == 0) {
        visit_loadable<float>(array.dtype,
                              [&]<class T>(T /*element*/) { move(reinterpret_cast<T*>(first)); });
        return true;
      }
    }
    return false;
  }

  __device__ __forceinline__ void find_offsets(const Matrix& array, int64_t row_offset,
                                               int64_t* offsets) const {
    if (kOneAxis || entries_->rank == 1) {
      const int64_t step = array.entries.step[0];
#pragma unroll
      for (int i = 0; i < kRunSize; ++i)
        offsets[i] = row_offset + this->entry(0) * step + this->offset(i) * step;
    } else {
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) {
        offsets[i] = row_offset + offset_along_axes(*entries_, array.entries, this->entry(i));
      }
    }
  }

  const Extent* entries_;
};

using Run = GlobalRun<>;

// The threads ask L2 for a span of a contiguous row.
__device__ inline void prefetch_entries(const Matrix& array, int64_t row_offset, Span span,
                                        int thread, int threads) {
  constexpr int kLineBytes = 128;
  const int bytes = size_of(array.dtype);
  const std::byte* end = array.data + (row_offset + span.last) * bytes;
#pragma unroll 1
  for (const std::byte* line = array.data + (row_offset + span.first) * bytes + thread * kLineBytes;
       line < end; line += threads * kLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(line)));
  }
}

}  // namespace softfuse::cuda
