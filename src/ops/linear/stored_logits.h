// The linear operations by way of logits in scratch memory, where fusing does not pay. These are
// steps for Backend::perform().
#pragma once

#include "core/linear/linear.h"
#include "ops/common/backend.h"

namespace softfuse {

// Of nearly equal stripes that have at most `most` rows, or one.
inline int64_t stripe_height(int64_t rows, int64_t most) {
  return ceil_div(rows, ceil_div(rows, std::max<int64_t>(most, 1)));
}

void run_on_logits(const Backend& backend, Arena& arena, const LinearProblem& problem);

// Top-k, by that way or by the fused kernel.
void choose_classes(const Backend& backend, Arena& arena, LinearTopKProblem& problem);

}  // namespace softfuse
