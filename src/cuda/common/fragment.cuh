// A thread's fragments, in registers: see core/source.h.
#pragma once

#include "core/source.h"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {

// Everything of a fragment but its loads and stores. Its slots are groups of kWidth adjacent
// entries, `pitch` apart.
template <class Derived, int kSlots, int kWidth = kSlots>
class FragmentSlots {
 public:
  static constexpr int kSize = kSlots;
  static constexpr int kAdjacent = kWidth;
  static constexpr bool kOnlyX = false;

  [[nodiscard]] __device__ static constexpr int count() { return kSize; }
  [[nodiscard]] __device__ int64_t entry(int slot) const { return first_ + offset(slot); }
  [[nodiscard]] __device__ bool holds(int slot) const { return (held_ >> slot & 1U) != 0; }
  [[nodiscard]] __device__ bool is_empty() const { return held_ == 0; }
  [[nodiscard]] __device__ bool is_whole() const { return held_ == ~0U >> (32 - kSize); }

  [[nodiscard]] __device__ unsigned held() const { return held_; }

  // A bit for each slot whose entry is from `begin` to `end` past the first.
  [[nodiscard]] __device__ static unsigned slots_between(int begin, int end, int pitch = kWidth) {
    const auto below = [](int place) { return (1U << ::min(::max(place, 0), kWidth)) - 1; };
    if (kSize > kWidth && begin <= 0 && end >= (kSize / kWidth - 1) * pitch + kWidth)
      return ~0U >> (32 - kSize);
    unsigned slots = 0;
#pragma unroll
    for (int group = 0; group < kSize / kWidth; ++group) {
      slots |= (below(end - group * pitch) & ~below(begin - group * pitch)) << group * kWidth;
    }
    return slots;
  }

  [[nodiscard]] __device__ Derived within(Span span) const {
    const auto near = [&](int64_t entry) {
      return static_cast<int>(clamped(entry - first_, 0, offset(kSize - 1) + 1));
    };
    Derived fragment = static_cast<const Derived&>(*this);
    fragment.held_ &= slots_between(near(span.first), near(span.last), pitch_);
    return fragment;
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

  // `roughly` allows an absolute error of 2^-21 near 1.
  template <class Real>
  __device__ __forceinline__ static void log(Real* values, bool roughly) {
    if (std::is_same_v<Real, float> && roughly) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = __logf(values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = std::log(values[i]);
    }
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

  __device__ FragmentSlots(int64_t first, unsigned held, int pitch = kWidth)
      : first_(first), held_(held), pitch_(pitch) {}

  int64_t first_;
  unsigned held_;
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

// What is known of a row's entries.
enum class RowKind : std::uint8_t {
  kAny,
  kOneAxis,
  kInGroups,  // One axis of whole groups, so a group can be read even if only a part of it is held.
};

// In global memory, of any type and strides. Whole aligned groups move as vectors.
template <int kSlots, int kWidth, RowKind kKind = RowKind::kAny>
class GlobalFragment : public FragmentSlots<GlobalFragment<kSlots, kWidth, kKind>, kSlots, kWidth> {
 public:
  __device__ GlobalFragment(const Extent& entries, int64_t first, int count)
      : GlobalFragment(entries, first, 0, count, kWidth) {}
  __device__ GlobalFragment(const Extent& entries, int64_t first, int begin, int end, int pitch)
      : GlobalFragment::FragmentSlots(first, GlobalFragment::slots_between(begin, end, pitch),
                                      pitch),
        entries_(&entries) {}

  template <class Real>
  __device__ __forceinline__ void load(const Matrix& array, int64_t row_offset,
                                       Real* values) const {
    if (!has_one_axis()) {
      Real spare[kSlots] = {};
      for_each_scattered<Real>(array, row_offset,
                               [&](int slot, const auto* at) { spare[slot] = widen(*at); });
#pragma unroll
      for (int i = 0; i < kSlots; ++i) values[i] = spare[i];
      return;
    }
    visit_loadable<Real>(array.dtype, [&]<class T>(T /*element*/) {
      const T* first = address<T>(array, row_offset);
      if constexpr (kHasVectors<Real> && kWidth * sizeof(T) % 4 == 0) {
        if (are_vectors(array, first)) {
          Packed<T, kWidth> vectors[kSlots / kWidth];
#pragma unroll
          for (int i = 0; i < kSlots; i += kWidth) {
            vectors[i / kWidth] = {};
            if ((kSlots == kWidth && !kInGroups) || group_at(i) != 0)
              vectors[i / kWidth] =
                  *reinterpret_cast<const Packed<T, kWidth>*>(first + this->offset(i));
          }
#pragma unroll
          for (int i = 0; i < kSlots; i += kWidth) vectors[i / kWidth].unpack(values + i);
          return;
        }
      }
      T elements[kSlots] = {};
      for_each_held(array, first, [&](int slot, const T* at) { elements[slot] = *at; });
#pragma unroll
      for (int i = 0; i < kSlots; ++i) values[i] = widen(elements[i]);
    });
  }

  template <class Real>
  __device__ __forceinline__ void store(const Matrix& array, int64_t row_offset,
                                        const Real* values) const {
    if (!has_one_axis()) {
      Real spare[kSlots];
#pragma unroll
      for (int i = 0; i < kSlots; ++i) spare[i] = values[i];
      for_each_scattered<Real>(array, row_offset, [&]<class T>(int slot, T* at) {
        if constexpr (!std::is_same_v<T, Keep>) *at = narrow<T>(spare[slot]);
      });
      return;
    }
    visit_dtype<Real>(array.dtype, [&]<class T>(T /*element*/) {
      T* first = address<T>(array, row_offset);
      if constexpr (kHasVectors<Real>) {
        static_assert(kWidth == kSlots);
        if (are_vectors(array, first)) {
#pragma unroll
          for (int i = 0; i < kSlots; i += kVector<T>) store_vector(first + i, values + i);
          return;
        }
      }
      for_each_held(array, first, [&](int slot, T* at) { *at = narrow<T>(values[slot]); });
    });
  }

 private:
  static constexpr bool kInGroups = kKind == RowKind::kInGroups;
  template <class Real>
  static constexpr bool kHasVectors = std::is_same_v<Real, float> && kWidth > 1;

  [[nodiscard]] __device__ bool has_one_axis() const {
    return kKind != RowKind::kAny || entries_->rank == 1;
  }

  template <class T>
  [[nodiscard]] __device__ T* address(const Matrix& array, int64_t row_offset) const {
    return reinterpret_cast<T*>(in_global_memory(array.data)) +
           (row_offset + this->entry(0) * array.entries.step[0]);
  }

  template <class T>
  [[nodiscard]] __device__ bool are_vectors(const Matrix& array, const T* first) const {
    bool are_whole = true;
#pragma unroll
    for (int i = 0; i < kSlots && !kInGroups; i += kWidth) {
      are_whole &= group_at(i) == (1U << kWidth) - 1 || (kSlots > kWidth && group_at(i) == 0);
    }
    return are_whole && array.entries.step[0] == 1 && is_aligned<kWidth>(first);
  }

  [[nodiscard]] __device__ unsigned group_at(int slot) const {
    return this->held() >> slot & (1U << kWidth) - 1;
  }

  template <class T, class Visit>
  __device__ __forceinline__ void for_each_held(const Matrix& array, T* at,
                                                const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (this->holds(i)) visit(i, at);
      at += (this->offset(i + 1) - this->offset(i)) * array.entries.step[0];
    }
  }

  // Entries along several axes are rare, so they get little code and no registers.
  template <class Real, class Visit>
  __device__ __forceinline__ void for_each_scattered(const Matrix& array, int64_t row_offset,
                                                     const Visit& visit) const {
#pragma unroll 1
    for (int i = 0; i < kSlots; ++i) {
      if (!this->holds(i)) continue;
      const int64_t offset = row_offset + offset_of(*entries_, array.entries, this->entry(i));
      visit_loadable<Real>(array.dtype, [&]<class T>(T /*element*/) {
        visit(i, reinterpret_cast<T*>(array.data) + offset);
      });
    }
  }

  const Extent* entries_;
};

using Fragment = GlobalFragment<kFragmentSize, kFragmentSize>;

}  // namespace softfuse::cuda
