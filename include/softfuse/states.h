// The state of a row, or of a piece of one: its largest score, and the sum of exp(score - max).
#pragma once

#include <span>

#include "softfuse/export.h"
#include "softfuse/runtime.h"
#include "softfuse/view.h"

namespace softfuse {

// Two arrays of one shape and one type, float32 or float64. (-inf, 0) is the empty state.
struct ConstStateView {
  ConstView max;
  ConstView sum;
};

struct StateView {
  View max;
  View sum;

  operator ConstStateView() const { return {max, sum}; }
};

// The states of a row's pieces become the row's. Each is 0-d or has the shape of `out`, which may
// be one of them.
SOFTFUSE_API void merge_states(std::span<const ConstStateView> states, const StateView& out,
                               const Context& context = {});

// max + log(sum).
SOFTFUSE_API void state_logsumexp(const ConstStateView& state, const View& out,
                                  const Context& context = {});

// Maxima count as constants, so only sums have gradients. A merge's backward pass takes one call
// for each of its states. The inputs are 0-d, or have the shape of `grad_sum`.
SOFTFUSE_API void merge_states_backward(const ConstStateView& state, const ConstStateView& merged,
                                        const ConstView& grad_merged_sum, const View& grad_sum,
                                        const Context& context = {});
SOFTFUSE_API void state_logsumexp_backward(const ConstStateView& state, const ConstView& grad_out,
                                           const View& grad_sum, const Context& context = {});

}  // namespace softfuse
