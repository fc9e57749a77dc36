// Picks the form of a slice.
#pragma once

#include <type_traits>

#include "cuda/rows/plain_slice.cuh"
#include "cuda/rows/scored_slice.cuh"

namespace softfuse::cuda {

// Calls `visit` with the plan's kind of slice, as a std::type_identity.
template <class Visit>
auto visit_slice(const RowProblem& problem, const Plan& plan, const Visit& visit) {
  if (!plan.plain) return visit(std::type_identity<ScoredSlice>{});
  return visit_narrow_dtype(problem.x.dtype, [&](auto element) {
    return visit(std::type_identity<PlainSlice<decltype(element)>>{});
  });
}

}  // namespace softfuse::cuda
