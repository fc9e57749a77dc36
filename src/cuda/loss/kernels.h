// The launchers of the kernels for losses and backward passes.
#pragma once

#include "cuda/backend.h"
#include "cuda/loss/plan.h"

namespace softfuse::cuda {

template <class Problem>
void launch_row_reduction(const Queue& queue, const Problem& problem, const RowReductionPlan& plan,
                          Pass pass);

void launch_row_reduction(const Queue& queue, const LossProblem& problem, const ThreadPlan& plan,
                          Pass pass);
void launch_row_reduction(const Queue& queue, const LossProblem& problem, const TotalsPlan& plan,
                          Pass pass);

void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                          const DirectPlan& plan, Pass pass);
void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                          const ShortRowPlan& plan, Pass pass);
void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                          const ColumnPlan& plan, Pass pass);

void launch_row_reduction(const Queue& queue, const DivergenceProblem& problem,
                          const PairPlan& plan, Pass pass);

void launch_from_output(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan,
                        Pass pass);
void launch_from_state(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan,
                       Pass pass);
inline void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                                 const VectorPlan& plan, Pass pass) {
  (problem.from_output ? launch_from_output : launch_from_state)(queue, problem, plan, pass);
}

}  // namespace softfuse::cuda
