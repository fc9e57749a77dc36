// Which draws from a linear layer stay on chip.
#include "core/sample/linear.h"
#include "cuda/sample/kernels.h"

namespace softfuse::cuda {
namespace {

// The kernel has wide tiles, and cannot split their sums. That shows once those are long.
bool wastes_chip(const Logits& logits, const DeviceLimits& limits) {
  constexpr int64_t kLongSum = 1024;
  if (logits.features() < kLongSum || logits.is_invariant) return false;
  const Tiling tiling = plan_draw(logits, limits).tiling;
  const int64_t tiles =
      ceil_div(logits.height(), tiling.rows) * ceil_div(logits.weight.rows, tiling.columns);
  return 2 * logits.weight.rows <= sm90::kWidestLinear || 4 * tiles < tiling.slots;
}

}  // namespace

bool fuses_draw(const Queue& queue, const LinearSampleProblem& problem) {
  return !problem.wide && !problem.masking.given && problem.narrow_scorer.scale > 0 &&
         suits_hopper(problem.logits, queue.limits()) &&
         !wastes_chip(problem.logits, queue.limits());
}

Tiling tiling(const Queue& queue, const LinearSampleProblem& problem) {
  return plan_draw(problem.logits, queue.limits()).tiling;
}

void run(const Queue& queue, const LinearSampleProblem& problem) {
  if constexpr (kWithHopper)
    sm90::launch_linear(queue, problem, plan_draw(problem.logits, queue.limits()));
}

}  // namespace softfuse::cuda
