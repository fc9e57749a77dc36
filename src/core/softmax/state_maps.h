// Arithmetic on arrays of states.
#pragma once

#include "core/problems.h"

namespace softfuse {

// Merges two arrays of states, position by position. An absent `second` is the empty state.
struct MergeMap {
  Extent rows{};
  StateOperand first{};
  StateOperand second{};
  StateOperand merged{};
  Operand logsumexp{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  static int64_t cost() { return 32; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    const auto other = second.present() ? second.read<double>(rows, row) : State<double>::empty();
    write_reduction(merge(first.read<double>(rows, row), other), rows, row, merged, logsumexp);
  }
};

// The gradient of a state's sum: through its merge or, where `merged_max` is absent, its logsumexp.
struct StateGradientMap {
  Extent rows{};
  StateOperand state{};
  Operand merged_max{};
  Operand upstream{};
  Operand gradient{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  static int64_t cost() { return 32; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    const State<double> own = state.read<double>(rows, row);
    double slope = 0;
    if (own.max != -kInfinity<double>) {
      slope = merged_max.present() ? exp_below(own.max, merged_max.read(rows, row))
                                   : 1 / total(own.sum);
    }
    gradient.write(rows, row, weighted(slope, upstream.read(rows, row)));
  }
};

}  // namespace softfuse
