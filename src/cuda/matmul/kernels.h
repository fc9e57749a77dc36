// The launchers of softmax_matmul's kernels.
#pragma once

#include "cuda/backend.h"
#include "cuda/matmul/plan.h"

namespace softfuse::cuda {

void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan);
void launch_pipelined(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan);
void launch_matmul(const Queue& queue, const ScoreGradientProblem& problem, const MatmulPlan& plan);
void launch_matmul(const Queue& queue, const ValueGradientProblem& problem, const MatmulPlan& plan);
void launch_small_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan);
void launch_small_matmul(const Queue& queue, const ValueGradientProblem& problem,
                         const MatmulPlan& plan, std::byte* workspace);
void launch_merge(const Queue& queue, const MatmulProblem& problem);

std::size_t panel_workspace_size(const Queue& queue, const MatmulProblem& problem,
                                 const PanelPlan& plan);
void launch_panels(const Queue& queue, const MatmulProblem& problem, const PanelPlan& plan,
                   std::byte* workspace);
std::size_t panel_workspace_size(const Queue& queue, const ValueGradientProblem& problem,
                                 const PanelPlan& plan);
void launch_panels(const Queue& queue, const ValueGradientProblem& problem, const PanelPlan& plan,
                   std::byte* workspace);

namespace sm90 {

void launch_pack(const Queue& queue, const PackedValues& values);
void launch_pack(const Queue& queue, const PackedMask& mask);
void launch_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan,
                   std::byte* workspace);
void launch_matmul(const Queue& queue, const ValueGradientProblem& problem, const MatmulPlan& plan);

}  // namespace sm90
}  // namespace softfuse::cuda
