// The state of a row, or of a piece of one: its largest score, and the sum of exp(score - max).
#pragma once

#include <cstddef>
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
SOFTFUSE_API std::size_t merge_states_workspace_size(std::span<const ConstStateView> states,
                                                     const StateView& out,
                                                     const Context& context = {});

// max + log(sum). Needs no workspace.
SOFTFUSE_API void state_logsumexp(const ConstStateView& state, const View& out,
                                  const Context& context = {});

}  // namespace softfuse
