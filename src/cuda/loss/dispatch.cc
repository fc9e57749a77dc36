// Losses and backward passes: plans a problem and starts its kernel.
#include "core/loss/divergence.h"
#include "core/loss/loss.h"
#include "cuda/common/transpose.h"
#include "cuda/loss/kernels.h"

namespace softfuse::cuda {
namespace {

// An upstream gradient in another layout than the result moves to where x's gradient will be.
struct Realigned {
  GradientProblem problem;
  Transposition transposition;

  static std::optional<Realigned> of(const GradientProblem& given) {
    if (!given.from_output || !given.x_gradient.present() || !given.is_contiguous(given.x) ||
        !given.is_contiguous(given.x_gradient) || given.x.dtype != given.upstream.dtype) {
      return std::nullopt;
    }
    const auto transposition = Transposition::of(given, given.upstream, given.x_gradient);
    if (!transposition) return std::nullopt;
    Realigned result{given, *transposition};
    result.problem.upstream = given.x_gradient;
    return result;
  }
};

template <class Plan>
int64_t chunk_length_of(const Plan& any) {
  return std::visit([](const auto& plan) { return plan.chunk_length; }, any);
}

template <class Problem, class Plan>
void launch_planned(const Queue& queue, const Problem& problem, const Plan& any, Pass pass) {
  std::visit([&](const auto& plan) { launch_row_reduction(queue, problem, plan, pass); }, any);
}

}  // namespace

bool absorbs_map(const Queue& /*queue*/, const LossProblem& problem) {
  return absorbs_map(problem);
}

bool absorbs_map(const Queue& queue, const GradientProblem& problem) {
  return absorbs_map(problem, queue.limits());
}

bool absorbs_map(const Queue& queue, const DivergenceProblem& problem) {
  return absorbs_map(problem, queue.limits());
}

int64_t chunk_length(const Queue& /*queue*/, const LossProblem& problem) {
  return chunk_length_of(plan_loss(problem));
}

int64_t chunk_length(const Queue& queue, const GradientProblem& problem) {
  const auto realigned = Realigned::of(problem);
  return chunk_length_of(plan_gradient(realigned ? realigned->problem : problem, queue.limits()));
}

int64_t chunk_length(const Queue& queue, const DivergenceProblem& problem) {
  return chunk_length_of(plan_divergence(problem, queue.limits()));
}

void reduce_rows(const Queue& queue, const DivergenceProblem& problem, Pass pass) {
  launch_planned(queue, problem, plan_divergence(problem, queue.limits()), pass);
}

void reduce_rows(const Queue& queue, const LossProblem& problem, Pass pass) {
  launch_planned(queue, problem, plan_loss(problem), pass);
}

void reduce_rows(const Queue& queue, const GradientProblem& problem, Pass pass) {
  const auto realigned = Realigned::of(problem);
  if (realigned && pass != Pass::kApply) launch_transposition(queue, realigned->transposition);
  const GradientProblem& ready = realigned ? realigned->problem : problem;
  launch_planned(queue, ready, plan_gradient(ready, queue.limits()), pass);
}

}  // namespace softfuse::cuda
