// Maps that only move numbers, to and from scratch memory.
#pragma once

#include "core/blend.h"
#include "core/live_rows.h"
#include "core/product.h"

namespace softfuse {

// Copies an array, and sums it along the axes that the target lacks. An item is a fragment along
// the first kept axis, and one part of its terms.
struct CopyMap {
  Extent kept{};
  Extent summed{};
  Matrix source{};  // Its strides, like the target's, are over the kept axes.
  Strides summed_source{};
  LiveRows live{};  // Of the summed positions.
  Matrix target{};
  Blend blend{};
  bool only_finite = false;  // Any other number becomes 0.
  int width = 1;             // Of a fragment.
  int64_t parts = 1;
  double* partials = nullptr;  // Several parts go here, densely, for a SumMap.

  [[nodiscard]] SOFTFUSE_INLINE int64_t fragments_per_line() const {
    return ceil_div(kept.size[0], width);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t fragments() const {
    return kept.count / kept.size[0] * fragments_per_line();
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return fragments() * parts; }
  [[nodiscard]] int64_t cost() const {
    return (clamped(kept.size[0], 0, width) + 16) * (summed.count / parts + 1);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real filtered(Real value) const {
    return only_finite && !(std::fabs(value) < kInfinity<Real>) ? 0 : value;
  }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    if (source.dtype == DType::kFloat64 || target.dtype == DType::kFloat64) {
      solve_in<double, Fragment>(item);
    } else {
      solve_in<float, Fragment>(item);
    }
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void solve_in(int64_t item) const {
    const int64_t along = take_digit(item, fragments_per_line()) * width;
    const int64_t line = parts == 1 ? item : take_digit(item, kept.count / kept.size[0]);
    const int64_t part = parts == 1 ? 0 : item;
    const int64_t position = line * kept.size[0] + along;
    const int64_t origin = source.offset(kept, position);
    const int64_t place = target.offset(kept, position);
    const Extent one_axis;
    const Fragment fragment(one_axis, 0, static_cast<int>(clamped(kept.size[0] - along, 0, width)));
    Real values[Fragment::kSize];
    if (summed.count == 1 && !live.present()) {
      fragment.load(source, origin, values);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count() && only_finite; ++i) values[i] = filtered(values[i]);
      blend.apply(fragment, target, place, part, values);
      fragment.store(target, place, values);
      return;
    }

    double sums[Fragment::kSize] = {};
    const int64_t terms = live.among(summed.count);
    for (int64_t term = part; term < terms; term += parts) {
      fragment.load(source, origin + offset_of(summed, summed_source, term), values);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) sums[i] += values[i];
    }
    blend.apply(fragment, target, place, part, sums);
    if (parts == 1) fragment.store(target, place, sums);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count() && parts > 1; ++i) {
      if (fragment.holds(i)) partials[part * kept.count + position + i] = sums[i];
    }
  }
};

// Sets every element of a contiguous array.
struct FillMap {
  Matrix target{};
  int64_t elements = 0;
  double value = 0;
  int width = 1;

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return ceil_div(elements, width); }
  [[nodiscard]] int64_t cost() const { return width; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const Extent one_axis;
    const Fragment fragment(one_axis, 0,
                            static_cast<int>(clamped(elements - item * width, 0, width)));
    double values[Fragment::kSize];
    SOFTFUSE_UNROLL
    for (double& each : values) each = value;
    fragment.store(target, item * width, values);
  }
};

// Puts a number at each of k indices in each row of a float32 or float64 array.
struct ScatterMap {
  Extent rows{};
  int64_t length = 0;
  int64_t k = 0;
  Matrix indices{};
  Matrix source{};
  bool by_index = false;  // The source has whole rows, not k numbers for each.
  Matrix target{};        // Of contiguous rows.

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count * k; }
  static int64_t cost() { return 16; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t row = item / k;
    const int64_t place = item - row * k;
    const int64_t index =
        indices.integer_at(indices.offset(rows, row) + place * indices.entries.step[0]);
    if (index < 0 || index >= length) return;
    const double value = source.number_at(source.offset(rows, row) +
                                          (by_index ? index : place) * source.entries.step[0]);
    if (target.dtype == DType::kFloat64) {
      target.at<double>(rows, row)[index] = value;
    } else {
      target.at<float>(rows, row)[index] = static_cast<float>(value);
    }
  }
};

}  // namespace softfuse
