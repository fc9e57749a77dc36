// The launchers of attention's kernels.
#pragma once

#include "cuda/attention/decode_plan.h"
#include "cuda/attention/plan.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

void launch_attention(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan);
void launch_attention(const Queue& queue, const PagedProblem& problem, const MatmulPlan& plan);
void launch_attention(const Queue& queue, const AttentionGradientProblem& problem,
                      const MatmulPlan& plan);
void launch_five_products(const Queue& queue, const AttentionGradientProblem& problem,
                          const MatmulPlan& shape, std::byte* workspace);

void launch_pipelined(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan);
void launch_pipelined(const Queue& queue, const PagedProblem& problem, const MatmulPlan& plan);
void launch_pipelined(const Queue& queue, const AttentionGradientProblem& problem,
                      const MatmulPlan& shape, std::byte* workspace);

class BackwardPlan;
void launch_row_tiles(const Queue& queue, const AttentionGradientProblem& problem,
                      const BackwardPlan& plan);

void launch_tile_lists(const Queue& queue, const PagedProblem& problem, const DecodePlan& plan);
void launch_decoding(const Queue& queue, const PagedProblem& problem, const DecodePlan& plan);
void launch_merge(const Queue& queue, const PagedProblem& problem, const DecodePlan& plan);

namespace sm90 {

void launch_attention(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan,
                      std::byte* workspace);
void launch_attention(const Queue& queue, const PagedProblem& problem, const MatmulPlan& plan,
                      std::byte* workspace);
void launch_five_products(const Queue& queue, const AttentionGradientProblem& problem,
                          const MatmulPlan& shape, std::byte* workspace);

void launch_floats(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan);
void launch_floats(const Queue& queue, const AttentionGradientProblem& problem,
                   const MatmulPlan& plan, std::byte* workspace);

// Before and after the backward pass's mainloop.
struct HopperBackwardPlan;
void launch_row_notes(const Queue& queue, const AttentionGradientProblem& problem,
                      const HopperBackwardPlan& plan);
void launch_query_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                           const MatmulPlan& shape, const HopperBackwardPlan& plan);

}  // namespace sm90
}  // namespace softfuse::cuda
