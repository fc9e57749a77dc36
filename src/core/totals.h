// The online state, widened by the further sums that a loss or a gradient needs.
//
// A *row reduction* is a problem whose rows are measured, fragment by fragment, into such totals,
// and then perhaps read again to write results. A row is cut into chunks, so that many threads can
// share it.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "core/state.h"

namespace softfuse {

enum class Pass : std::uint8_t {
  kMeasure,  // Each chunk's totals go to memory.
  kApply,    // Each chunk's results are written, from its row's coefficients in memory.
  kWhole,    // Both, and the problem's map, where no chunk waits for another's totals.
};

// `Sums` names the kCount sums, and shifts them when the max that they are measured against grows.
template <class Real, class Sums>
struct Totals {
  Real max = -kInfinity<Real>;
  Real sums[Sums::kCount] = {};

  SOFTFUSE_INLINE void raise_to(Real new_max) {
    if (new_max != max) Sums::shift(sums, new_max - max, exp_below(max, new_max));
    max = new_max;
  }

  template <class Wider>
  [[nodiscard]] SOFTFUSE_INLINE Totals<Wider, Sums> as() const {
    Totals<Wider, Sums> result{.max = max};
    SOFTFUSE_UNROLL
    for (int i = 0; i < Sums::kCount; ++i) result.sums[i] = sums[i];
    return result;
  }

  template <class Other>
  SOFTFUSE_INLINE void merge(const Totals<Other, Sums>& other) {
    Totals same = other.template as<Real>();
    const Real new_max = max_or_nan(max, same.max);
    raise_to(new_max);
    same.raise_to(new_max);
    SOFTFUSE_UNROLL
    for (int i = 0; i < Sums::kCount; ++i) sums[i] += same.sums[i];
  }
};

// The totals of every chunk of every row, between two passes.
template <class Sums>
struct ChunkTotals {
  Totals<double, Sums>* totals = nullptr;  // Null if the rows need no measuring.
  int64_t per_row = 1;
  int64_t length = 0;  // Of a chunk, in entries.

  [[nodiscard]] SOFTFUSE_INLINE Span span_of(int64_t chunk, int64_t row_length) const {
    return {.first = chunk * length, .last = clamped(row_length, 0, (chunk + 1) * length)};
  }

  [[nodiscard]] SOFTFUSE_INLINE Totals<double, Sums>& at(int64_t row, int64_t chunk) const {
    return totals[row * per_row + chunk];
  }

  [[nodiscard]] SOFTFUSE_INLINE Totals<double, Sums> of_row(int64_t row) const {
    Totals<double, Sums> result;
    for (int64_t chunk = 0; chunk < per_row; ++chunk) result.merge(at(row, chunk));
    return result;
  }
};

// The sum over a fragment of term(slot).
SOFTFUSE_EITHER_SIDE
template <class Real, class Fragment, class Term>
SOFTFUSE_INLINE Real sum_over(const Fragment& fragment, const Term& term) {
  Real terms[Fragment::kSize];
  terms[0] = 0;  // For a compiler that thinks the fragment may have no slots.
  SOFTFUSE_UNROLL
  for (int i = 0; i < fragment.count(); ++i) terms[i] = term(i);
  return fragment.sum(terms);
}

// The sum of term(fragment) over the fragments of one evenly spaced row.
SOFTFUSE_EITHER_SIDE
template <class Fragment, class Term>
SOFTFUSE_INLINE double sum_along(int64_t length, const Term& term) {
  const Extent one_axis;
  double sum = 0;
  for (int64_t first = 0; first < length; first += Fragment::kSize) {
    sum += term(
        Fragment(one_axis, first, static_cast<int>(clamped(length - first, 0, Fragment::kSize))));
  }
  return sum;
}

}  // namespace softfuse
