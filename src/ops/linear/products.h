// Plain GEMMs. These are steps for Backend::perform().
#pragma once

#include <limits>
#include <optional>

#include "core/linear/linear.h"
#include "ops/common/backend.h"

namespace softfuse {

// An invariant call copies every factor that may pay for it, since a copy can change the kernel.
inline int64_t uses_for(int64_t uses, bool is_invariant) {
  return is_invariant ? std::numeric_limits<int>::max() : uses;
}

// An array as a matrix of its last axis and all the others, if those are evenly spaced.
std::optional<MatrixView> as_matrix(const ConstView& array);

// The same, or a copy in `arena` if no such matrix exists, if that is faster for so many `uses` of
// each element, or with `only_finite`.
MatrixView as_factor(const Backend& backend, Arena& arena, const ConstView& array, int64_t uses,
                     bool only_finite = false);

// The same for a layer's x, which may also be copied for being transposed.
MatrixView as_inputs(const Backend& backend, Arena& arena, const ConstView& x, int64_t uses);

// For a problem that has its `rows` and `out`.
void multiply(const Backend& backend, Arena& arena, ProductProblem& problem);
// For one without a residual. The last axis of `out` is that of the logits.
void multiply_into(const Backend& backend, Arena& arena, ProductProblem problem,
                   const ConstView& out);

inline ProductProblem product_of(const MatrixView& left, const MatrixView& right, bool tf32,
                                 const Blend& blend = {}) {
  return {.logits = {.x = left, .weight = right.transposed(), .tf32 = tf32}, .blend = blend};
}

}  // namespace softfuse
