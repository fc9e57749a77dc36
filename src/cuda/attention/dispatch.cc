// attention and its backward pass: plans a problem and starts its kernel.
#include <optional>

#include "cuda/attention/backward_plan.h"
#include "cuda/attention/kernels.h"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {
namespace {

template <class Problem>
void run_tiles(const Queue& queue, const Problem& problem, const MatmulPlan& plan,
               std::byte* claimed) {
  if (has_pieces(plan)) {
    if constexpr (kWithHopper && !kIsPaged<Problem>) sm90::launch_floats(queue, problem, plan);
  } else if (plan.hopper) {
    if constexpr (kWithHopper) sm90::launch_attention(queue, problem, plan, claimed);
  } else if (plan.in_strips) {
    launch_pipelined(queue, problem, plan);
  } else {
    launch_attention(queue, problem, plan);
  }
  if (problem.parts > 1) launch_merge(queue, problem);
}

// Rows that have no parts, since the decoding kernel makes its own.
constexpr Tiling kUnsplit{};

std::optional<PagedProblem> as_decoding(const AttentionProblem& dense, const DeviceLimits& limits) {
  if (!may_decode(dense, limits)) return std::nullopt;
  PagedProblem paged{dense};
  paged.view_as_one_page();
  return CachePlan(paged, limits, nullptr).decodes_all() ? std::optional(paged) : std::nullopt;
}

}  // namespace

Tiling tiling(const Queue& queue, const AttentionProblem& problem) {
  if (as_decoding(problem, queue.limits())) return kUnsplit;
  return plan_attention(problem, queue.limits()).tiling;
}

Tiling tiling(const Queue& queue, const PagedProblem& problem) {
  if (!problem.packing.present() && CachePlan(problem, queue.limits(), nullptr).decodes_all())
    return kUnsplit;
  return plan_attention(problem, queue.limits()).tiling;
}

Tiling tiling(const Queue& queue, const AttentionGradientProblem& problem) {
  return plan_attention(problem, queue.limits()).tiling;
}

std::size_t workspace_size(const Queue& queue, const AttentionProblem& problem) {
  if (const auto paged = as_decoding(problem, queue.limits())) return workspace_size(queue, *paged);
  const bool counts = claims_work_tiles(problem, plan_attention(problem, queue.limits()));
  return counts ? sizeof(sm90::ClaimCount) : 0;
}

std::size_t workspace_size(const Queue& queue, const PagedProblem& problem) {
  return CachePlan(problem, queue.limits(), nullptr).bytes;
}

void run(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  if (const auto paged = as_decoding(problem, queue.limits())) {
    run(queue, *paged, workspace);
  } else {
    run_tiles(queue, problem, plan_attention(problem, queue.limits()), workspace);
  }
}

void run(const Queue& queue, const PagedProblem& problem, std::byte* workspace) {
  const CachePlan plan(problem, queue.limits(), workspace);
  PagedProblem own = problem;
  if (problem.packing.present()) {
    own.row_tiles = plan.row_tiles;
    own.listed_tiles = plan.listed_tiles;
  }
  if (plan.decoding.is_listed || own.listed_tiles != nullptr)
    launch_tile_lists(queue, own, plan.decoding);
  if (!plan.decodes_all()) run_tiles(queue, own, plan.tiles, plan.claimed);
  if (plan.decoding.tiles == 0) return;
  own.partial_outs = plan.partial_outs;
  own.partial_states = plan.partial_states;
  launch_decoding(queue, own, plan.decoding);
  if (plan.decoding.most_parts > 1) launch_merge(queue, own, plan.decoding);
}

std::size_t workspace_size(const Queue& queue, const AttentionGradientProblem& problem) {
  if (problem.side != Side::kAll) return 0;
  const MatmulPlan plan = plan_attention(problem, queue.limits());
  if (!is_pipelined(plan)) return BackwardPlan(problem, plan, nullptr).bytes;
  return plan.hopper ? sm90::HopperBackwardPlan(problem, plan, nullptr).bytes
                     : NotedBackwardPlan(problem, plan, nullptr).bytes;
}

void run(const Queue& queue, const AttentionGradientProblem& problem, std::byte* workspace) {
  if (const MatmulPlan plan = plan_attention(problem, queue.limits()); has_pieces(plan)) {
    if constexpr (kWithHopper) sm90::launch_floats(queue, problem, plan, workspace);
  } else if (plan.hopper) {
    if constexpr (kWithHopper) sm90::launch_five_products(queue, problem, plan, workspace);
  } else if (plan.in_strips) {
    launch_pipelined(queue, problem, plan, workspace);
  } else if (problem.side == Side::kAll) {
    launch_five_products(queue, problem, plan, workspace);
  } else {
    launch_attention(queue, problem, plan);
  }
}

}  // namespace softfuse::cuda
