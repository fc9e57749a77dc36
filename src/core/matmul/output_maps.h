// merge_outputs: results over pieces of the keys, each weighted by its share of the merged sum.
#pragma once

#include "core/problems.h"
#include "core/totals.h"

namespace softfuse {

struct PartOperand {
  Matrix out{};
  StateOperand state{};
};

// An item is a fragment of one row's result.
struct MergeOutputsMap {
  static constexpr int kMostParts = 5;

  Extent rows{};
  int64_t width = 0;
  int fragment_size = 1;
  bool wide = false;
  int part_count = 0;
  PartOperand parts[kMostParts]{};
  PartOperand merged{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t fragments() const {
    return width == 0 ? 1 : ceil_div(width, fragment_size);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count * fragments(); }
  [[nodiscard]] int64_t cost() const { return part_count * (32 + width / fragments()); }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t row = item / fragments();
    const int64_t first = (item - row * fragments()) * fragment_size;
    const Extent one_axis;
    const Fragment fragment(one_axis, first,
                            static_cast<int>(clamped(width - first, 0, fragment_size)));
    const State<double> whole = merge<double>(
        ThreadScope{}, part_count, [&](int i) { return parts[i].state.read<double>(rows, row); });
    if (first == 0) write_reduction(whole, rows, row, merged.state, {});
    if (wide) {
      add<double>(row, fragment, whole);
    } else {
      add<float>(row, fragment, whole);
    }
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void add(int64_t row, const Fragment& fragment,
                           const State<double>& whole) const {
    Real sums[Fragment::kSize] = {};
    for (int index = 0; index < part_count; ++index) {
      const PartOperand& part = parts[index];
      const double sum = total(rescaled(part.state.read<double>(rows, row), whole.max));
      if (sum == 0) continue;
      const auto weight = static_cast<Real>(sum / total(whole.sum));
      Real values[Fragment::kSize];
      fragment.load(part.out, part.out.offset(rows, row), values);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) sums[i] += weight * values[i];
    }
    fragment.store(merged.out, merged.out.offset(rows, row), sums);
  }
};

// The gradients of one part. An item is a row.
struct OutputGradientMap {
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
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    const State<double> own = part.state.read<double>(rows, row);
    const State<double> whole = merged.state.read<double>(rows, row);
    const double sum = total(whole.sum);
    const bool is_empty = own.max == -kInfinity<double> || sum == 0;
    const double rescale = is_empty ? 0 : exp_below(own.max, whole.max);
    const double weight = weighted(rescale, total(own.sum) / sum);
    const double dot = sum_along<Fragment>(width, [&](const Fragment& fragment) {
      return wide ? spread<double>(row, fragment, weight) : spread<float>(row, fragment, weight);
    });
    if (!sum_gradient.present()) return;
    const double direct = sum_upstream.present() ? sum_upstream.read(rows, row) : 0;
    sum_gradient.write(rows, row, weighted(rescale, direct + dot / sum));
  }

 private:
  // Writes a fragment of the gradient, and returns its share of upstream . (part - merged).
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE double spread(int64_t row, const Fragment& fragment,
                                              double weight) const {
    Real from[Fragment::kSize];
    Real own[Fragment::kSize];
    Real whole[Fragment::kSize];
    fragment.load(upstream, upstream.offset(rows, row), from);
    fragment.load(part.out, part.out.offset(rows, row), own);
    fragment.load(merged.out, merged.out.offset(rows, row), whole);
    const Real dot = sum_over<Real>(
        fragment, [&](int i) { return fragment.holds(i) ? from[i] * (own[i] - whole[i]) : 0; });
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i)
      from[i] = weighted(static_cast<Real>(weight), from[i]);
    if (out_gradient.present()) fragment.store(out_gradient, out_gradient.offset(rows, row), from);
    return dot;
  }
};

}  // namespace softfuse
