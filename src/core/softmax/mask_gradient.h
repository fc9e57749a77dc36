// The gradient of a floating-point mask. Each of its elements adds up the gradients of the scores
// that it was broadcast to, which are computed again: no array of their size exists.
#pragma once

#include "core/softmax/gradient.h"

namespace softfuse {

// An item is a fragment of the mask's elements, and one part of the positions that they were sent
// to.
struct MaskGradientMap {
  // Axes of x, as steps in the index of a row and in that of an entry.
  struct Traversal {
    Extent extent;
    Strides rows;
    Strides entries;
  };

  GradientProblem problem{};
  Traversal kept;
  Traversal summed;
  int width = 1;  // Of a fragment, along the first kept axis.
  int64_t parts = 1;
  Operand out{};               // Over the kept axes. With several parts...
  double* partials = nullptr;  // ...each goes here, densely, for a SumMap.

  [[nodiscard]] SOFTFUSE_INLINE int64_t fragments_per_line() const {
    return ceil_div(kept.extent.size[0], width);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t fragments() const {
    return kept.extent.count / kept.extent.size[0] * fragments_per_line();
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return fragments() * parts; }
  [[nodiscard]] int64_t cost() const { return (width + 64) * (summed.extent.count / parts); }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t part = item / fragments();
    const int64_t line = item % fragments() / fragments_per_line();
    const int64_t along = item % fragments_per_line() * width;
    const int64_t position = line * kept.extent.size[0] + along;
    const auto size = static_cast<int>(clamped(kept.extent.size[0] - along, 0, width));

    double sums[Fragment::kSize] = {};
    if (problem.wide) {
      add<double, Fragment>(position, size, part, sums);
    } else {
      add<float, Fragment>(position, size, part, sums);
    }
    const Extent one_axis;
    const Fragment fragment(one_axis, 0, size);
    if (parts == 1) {
      fragment.store(Matrix{out, {{out.strides.step[0]}}}, out.offset(kept.extent, position), sums);
    } else {
      const Matrix dense{{.data = reinterpret_cast<std::byte*>(partials), .dtype = DType::kFloat64},
                         {{1}}};
      fragment.store(dense, part * kept.extent.count + position, sums);
    }
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void add(int64_t position, int size, int64_t part, double* sums) const {
    const int64_t first_row = offset_of(kept.extent, kept.rows, position);
    const int64_t first_entry = offset_of(kept.extent, kept.entries, position);
    for (int64_t at = part; at < summed.extent.count; at += parts) {
      const auto row =
          problem.reduce_row<Real>(first_row + offset_of(summed.extent, summed.rows, at));
      const Fragment fragment(problem.entries,
                              first_entry + offset_of(summed.extent, summed.entries, at), size);
      GradientProblem::Entries<Real, Fragment::kSize> entries;
      problem.differentiate(row, problem.kept<Real>(row.index), fragment, entries);
      const double slope = row.scorer.mask_slope();
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) sums[i] += entries.gradients[i] * slope;
    }
  }
};

}  // namespace softfuse
