// The launchers of the linear operations' kernels.
#pragma once

#include "cuda/backend.h"
#include "cuda/common/blas.h"
#include "cuda/linear/plan.h"
#include "cuda/topk/plan.h"

namespace softfuse::cuda {

// The first step of top-k, which leaves a list and a state for each chunk of each row.
struct ChoiceProblem : LinearTopKProblem {
  Lists lists;
  State<double>* states;
};

void launch_linear(const Queue& queue, const LinearProblem& problem, const LinearPlan& plan);
void launch_linear(const Queue& queue, const ChoiceProblem& problem, const LinearPlan& plan);
void launch_linear(const Queue& queue, const ProductProblem& problem, const LinearPlan& plan);
void launch_correction(const Queue& queue, const LinearProblem& problem);

void launch_target_columns(const Queue& queue, const LinearLossProblem& problem);
void launch_chunk_merge(const Queue& queue, const LinearLossProblem& problem);
void launch_gradient_of_weights(const Queue& queue, const LinearGradientProblem& problem);

namespace sm90 {

void launch_linear(const Queue& queue, const LinearProblem& problem, const LinearPlan& plan);
void launch_linear(const Queue& queue, const LinearTopKProblem& problem, const LinearPlan& plan);
void launch_linear(const Queue& queue, const ChoiceProblem& problem, const LinearPlan& plan);
void launch_linear(const Queue& queue, const ProductProblem& problem, const LinearPlan& plan);
void launch_linear(const Queue& queue, const LinearLossProblem& problem, const LinearPlan& plan);
void launch_linear(const Queue& queue, const LinearGradientProblem& problem,
                   const LinearPlan& plan);
void launch_floats(const Queue& queue, const LinearProblem& problem, const LinearPlan& plan);
void launch_floats(const Queue& queue, const ChoiceProblem& problem, const LinearPlan& plan);
void launch_floats(const Queue& queue, const ProductProblem& problem, const LinearPlan& plan);
// As multiply(), for aligned float32 operands that are not broadcast.
void multiply_floats(const Queue& queue, const EvenBatchedView& left, const EvenBatchedView& right,
                     const EvenBatchedView& result, int count, bool tf32);
void launch_with_any_options(const Queue& queue, const LinearLossProblem& problem,
                             const LinearPlan& plan);
void launch_with_any_options(const Queue& queue, const LinearGradientProblem& problem,
                             const LinearPlan& plan);
void launch_live_product(const Queue& queue, const ProductProblem& whole, const LinearPlan& plan,
                         std::byte* workspace);

}  // namespace sm90
}  // namespace softfuse::cuda
