// Picks the form of a slice.
#pragma once

#include <type_traits>

#include "cuda/softmax/raw_slice.cuh"
#include "cuda/softmax/scored_slice.cuh"

namespace softfuse::cuda {

// Calls `visit` with the plan's kind of slice, as a std::type_identity.
template <class Visit>
auto visit_slice(const RowProblem& problem, const Plan& plan, const Visit& visit) {
  if (plan.slice.keeps_scores) return visit(std::type_identity<ScoredSlice<AnyCall>>{});
  return visit_narrow_dtype(problem.x.dtype, [&]<class T>(T /*element*/) {
    return plan.plain ? visit(std::type_identity<RawSlice<T, true>>{})
                      : visit(std::type_identity<RawSlice<T, false>>{});
  });
}

// The same, for a kernel that is worth copies for the usual calls.
template <class Visit>
void visit_usual_slice(const RowProblem& problem, const Plan& plan, const Visit& visit) {
  const auto with_type = [&]<class T>(T /*element*/) {
    if (plan.slice.mask_bytes == 0) {
      visit(std::type_identity<ScoredSlice<UsualCall<T, void>>>{});
    } else if (plan.slice.mask_bytes == 1) {
      visit(std::type_identity<ScoredSlice<UsualCall<T, Keep>>>{});
    } else {
      visit(std::type_identity<ScoredSlice<UsualCall<T, T>>>{});
    }
  };
  if (!plan.usual) {
    visit_slice(problem, plan, visit);
  } else if (problem.x.dtype == DType::kBFloat16) {
    with_type(BFloat16{});
  } else {
    with_type(Float16{});
  }
}

}  // namespace softfuse::cuda
