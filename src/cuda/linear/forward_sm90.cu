// The forms of Hopper's linear kernel for softmax, top-k and plain products.
#include "cuda/linear/mainloop_sm90.cuh"

#include "cuda/linear/choice_epilogue.cuh"
#include "cuda/linear/routing_epilogue.cuh"
#include "cuda/linear/softmax_epilogues.cuh"

namespace softfuse::cuda::sm90 {
namespace {

template <template <class, int> class Epilogue, int kNarrowest, class Problem>
void launch_plain(const Queue& queue, const Problem& problem, const LinearPlan& plan) {
  if constexpr (kNarrowest < kWidestLinear) {
    if (plan.columns > kNarrowest) {
      launch_plain<Epilogue, 2 * kNarrowest>(queue, problem, plan);
      return;
    }
  }
  launch_form<kNarrowest, Epilogue>(queue, problem, plan);
}

}  // namespace

void launch_linear(const Queue& queue, const LinearProblem& problem, const LinearPlan& plan) {
  if (plan.epilogue == EpilogueKind::kGeneral) {
    launch_form<2 * kBox, GeneralEpilogue>(queue, problem, plan);
  } else {
    launch_plain<PlainEpilogue, kFewClasses>(queue, problem, plan);
  }
}

void launch_linear(const Queue& queue, const LinearTopKProblem& problem, const LinearPlan& plan) {
  launch_plain<RoutingEpilogue, kBox>(queue, problem, plan);
}

void launch_linear(const Queue& queue, const ChoiceProblem& problem, const LinearPlan& plan) {
  launch_form<2 * kBox, ChoiceEpilogue>(queue, problem, plan);
}

void launch_linear(const Queue& queue, const ProductProblem& problem, const LinearPlan& plan) {
  launch_form<2 * kBox, ProductEpilogue>(queue, problem, plan);
}

}  // namespace softfuse::cuda::sm90
