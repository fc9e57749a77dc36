// merge_outputs: results over pieces of the keys, each weighted by its share of the merged sum.
#pragma once

#include "core/problems.h"
#include "core/totals.h"

namespace softfuse {

struct PartOperand {
  Matrix out{};
  StateOperand state{};
};

// An item is a run of one row's result.
struct MergeOutputsTask {
  static constexpr int kMostParts = 5;

  Extent rows{};
  int64_t width = 0;
  int run_size = 1;
  bool wide = false;
  int part_count = 0;
  PartOperand parts[kMostParts]{};
  PartOperand merged{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t runs() const {
    return width == 0 ? 1 : ceil_div(width, run_size);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count * runs(); }
  [[nodiscard]] int64_t cost() const { return part_count * (32 + width / runs()); }

  SOFTFUSE_EITHER_SIDE
  template <class Run>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t row = item / runs();
    const int64_t first = (item - row * runs()) * run_size;
    const Extent one_axis;
    const Run run(one_axis, first, static_cast<int>(clamped(width - first, 0, run_size)));
    const State<double> whole = merge<double>(
        ThreadScope{}, part_count, [&](int i) { return parts[i].state.read<double>(rows, row); });
    if (first == 0) write_reduction(whole, rows, row, merged.state, {});
    if (wide) {
      add<double>(row, run, whole);
    } else {
      add<float>(row, run, whole);
    }
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Run>
  SOFTFUSE_INLINE void add(int64_t row, const Run& run, const State<double>& whole) const {
    Real sums[Run::kSize] = {};
    for (int index = 0; index < part_count; ++index) {
      const PartOperand& part = parts[index];
      const double sum = total(rescaled(part.state.read<double>(rows, row), whole.max));
      if (sum == 0) continue;
      const auto weight = static_cast<Real>(sum / total(whole.sum));
      Real values[Run::kSize];
      run.load(part.out, part.out.offset(rows, row), values);
      SOFTFUSE_UNROLL
      for (int i = 0; i < run.count(); ++i) sums[i] += weight * values[i];
    }
    run.store(merged.out, merged.out.offset(rows, row), sums);
  }
};

// The gradients of one part. An item is a row.
struct OutputGradientTask {
  Extent rows{};
  int64_t width = 0;
  bool wide = false;
  PartOperand part{};
  PartOperand merged{};
  Matrix upstream{};
  Operand sum_upstream{};
  Matrix out_gradient{};
  Operand sum_gradient{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  [[nodiscard]] int64_t cost() const { return 64 + width; }

  SOFTFUSE_EITHER_SIDE
  template <class Run>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    const State<double> own = part.state.read<double>(rows, row);
    const State<double> whole = merged.state.read<double>(rows, row);
    const double sum = total(whole.sum);
    const bool is_empty = own.max == -kInfinity<double> || sum == 0;
    const double decay = is_empty ? 0 : exp_below(own.max, whole.max);
    const double weight = weighted(decay, total(own.sum) / sum);
    const double dot = sum_along<Run>(width, [&](const Run& run) {
      return wide ? spread<double>(row, run, weight) : spread<float>(row, run, weight);
    });
    if (!sum_gradient.present()) return;
    const double direct = sum_upstream.present() ? sum_upstream.read(rows, row) : 0;
    sum_gradient.write(rows, row, weighted(decay, direct + dot / sum));
  }

 private:
  // Writes a run of the gradient, and returns its share of upstream . (part - merged).
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Run>
  [[nodiscard]] SOFTFUSE_INLINE double spread(int64_t row, const Run& run, double weight) const {
    Real from[Run::kSize];
    Real own[Run::kSize];
    Real whole[Run::kSize];
    run.load(upstream, upstream.offset(rows, row), from);
    run.load(part.out, part.out.offset(rows, row), own);
    run.load(merged.out, merged.out.offset(rows, row), whole);
    const Real dot = sum_over<Real>(
        run, [&](int i) { return run.holds(i) ? from[i] * (own[i] - whole[i]) : 0; });
    SOFTFUSE_UNROLL
    for (int i = 0; i < run.count(); ++i) from[i] = weighted(static_cast<Real>(weight), from[i]);
    if (out_gradient.present()) run.store(out_gradient, out_gradient.offset(rows, row), from);
    return dot;
  }
};

}  // namespace softfuse
