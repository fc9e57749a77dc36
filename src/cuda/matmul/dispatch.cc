// softmax_matmul and its backward pass: plans a problem and starts its kernel.
#include "cuda/common/blas.h"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {
namespace {

template <class Problem>
std::optional<PanelPlan> panels_for(const Queue& queue, const Problem& problem) {
  const std::optional<PanelPlan> plan = plan_panels(problem, queue.limits());
  return plan && has_blas() ? plan : std::nullopt;
}

}  // namespace

std::size_t workspace_size(const Queue& queue, const MatmulProblem& problem) {
  if (const auto panels = panels_for(queue, problem))
    return panel_workspace_size(queue, problem, *panels);
  Arena arena;
  const sm90::PackedOperands packing(problem, plan_matmul(problem, queue.limits()), arena);
  return arena.used();
}

Tiling tiling(const Queue& queue, const MatmulProblem& problem) {
  // With one slot, no row is split.
  return panels_for(queue, problem) ? Tiling{} : plan_matmul(problem, queue.limits()).tiling;
}

Tiling tiling(const Queue& queue, const ScoreGradientProblem& problem) {
  return plan_matmul(problem, queue.limits()).tiling;
}

std::size_t workspace_size(const Queue& queue, const ValueGradientProblem& problem) {
  if (const auto panels = panels_for(queue, problem))
    return panel_workspace_size(queue, problem, *panels);
  const bool shares_residues = problem.tiling.finds_residues && problem.key_tiles > 1;
  return shares_residues ? problem.rows.count * problem.key_tiles * sizeof(float) : 0;
}

Tiling tiling(const Queue& queue, const ValueGradientProblem& problem) {
  if (panels_for(queue, problem)) return {.takes_both = true, .needs_terms = false};
  return plan_matmul(problem, queue.limits()).tiling;
}

void run(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  if (const auto panels = panels_for(queue, problem)) {
    launch_panels(queue, problem, *panels, workspace);
  } else if (const MatmulPlan plan = plan_matmul(problem, queue.limits()); plan.hopper) {
    if constexpr (kWithHopper) sm90::launch_matmul(queue, problem, plan, workspace);
  } else if (plan.small) {
    launch_small_matmul(queue, problem, plan);
  } else if (plan.in_strips) {
    launch_pipelined(queue, problem, plan);
  } else {
    launch_matmul(queue, problem, plan);
  }
  if (problem.parts > 1) launch_merge(queue, problem);
}

void run(const Queue& queue, const ScoreGradientProblem& problem, std::byte* /*workspace*/) {
  launch_matmul(queue, problem, plan_matmul(problem, queue.limits()));
}

void run(const Queue& queue, const ValueGradientProblem& problem, std::byte* workspace) {
  if (const auto panels = panels_for(queue, problem)) {
    launch_panels(queue, problem, *panels, workspace);
  } else if (const MatmulPlan plan = plan_matmul(problem, queue.limits()); plan.hopper) {
    if constexpr (kWithHopper) sm90::launch_matmul(queue, problem, plan);
  } else if (plan.small) {
    launch_small_matmul(queue, problem, plan, workspace);
  } else {
    launch_matmul(queue, problem, plan);
  }
}

}  // namespace softfuse::cuda
