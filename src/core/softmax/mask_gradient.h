// The gradient of a floating-point mask. Each of its elements adds up the gradients of the scores
// that it was broadcast to, which are computed again: no array of their size exists.
#pragma once

#include "core/softmax/gradient.h"

namespace softfuse {

// An item is a run of the mask's elements, and one part of the positions that they were sent to.
struct MaskGradientTask {
  // Axes of x, as steps in the index of a row and in that of an entry.
  struct Walk {
    Extent extent;
    Strides rows;
    Strides entries;
  };

  GradientProblem problem{};
  Walk kept;
  Walk summed;
  int width = 1;  // Of a run, along the first kept axis.
  int64_t parts = 1;
  Operand out{};               // Over the kept axes. With several parts...
  double* partials = nullptr;  // ...each goes here, densely, for a SumTask.

  [[nodiscard]] SOFTFUSE_INLINE int64_t runs_per_line() const {
    return ceil_div(kept.extent.size[0], width);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t runs() const {
    return kept.extent.count / kept.extent.size[0] * runs_per_line();
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return runs() * parts; }
  [[nodiscard]] int64_t cost() const { return (width + 64) * (summed.extent.count / parts); }

  SOFTFUSE_EITHER_SIDE
  template <class Run>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t part = item / runs();
    const int64_t line = item % runs() / runs_per_line();
    const int64_t along = item % runs_per_line() * width;
    const int64_t position = line * kept.extent.size[0] + along;
    const auto size = static_cast<int>(clamped(kept.extent.size[0] - along, 0, width));

    double sums[Run::kSize] = {};
    if (problem.wide) {
      add<double, Run>(position, size, part, sums);
    } else {
      add<float, Run>(position, size, part, sums);
    }
    const Extent one_axis;
    const Run run(one_axis, 0, size);
    if (parts == 1) {
      run.store(Matrix{out, {{out.strides.step[0]}}}, out.offset(kept.extent, position), sums);
    } else {
      const Matrix dense{{.data = reinterpret_cast<std::byte*>(partials), .dtype = DType::kFloat64},
                         {{1}}};
      run.store(dense, part * kept.extent.count + position, sums);
    }
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Run>
  SOFTFUSE_INLINE void add(int64_t position, int size, int64_t part, double* sums) const {
    const int64_t first_row = offset_of(kept.extent, kept.rows, position);
    const int64_t first_entry = offset_of(kept.extent, kept.entries, position);
    for (int64_t at = part; at < summed.extent.count; at += parts) {
      const auto row =
          problem.sweep_row<Real>(first_row + offset_of(summed.extent, summed.rows, at));
      const Run run(problem.entries, first_entry + offset_of(summed.extent, summed.entries, at),
                    size);
      GradientProblem::Entries<Real, Run::kSize> entries;
      problem.differentiate(row, problem.kept<Real>(row.index), run, entries);
      const double slope = row.scorer.mask_slope();
      SOFTFUSE_UNROLL
      for (int i = 0; i < run.count(); ++i) sums[i] += entries.gradients[i] * slope;
    }
  }
};

}  // namespace softfuse
