#include "cuda/sweep_plan.h"

#include <algorithm>
#include <cstdlib>

namespace softfuse::cuda {
namespace {

// Blocks of many segments, whichever rows they belong to.
VectorPlan cut_into_segments(const GradientProblem& problem, const Tuning& tuning) {
  const int width = kVectorBytes / size_of(problem.x.dtype);
  const int64_t length = problem.length();
  VectorPlan plan{.by_address = length % width != 0, .threads = tuning.vector_threads};
  // Up to a memory sector before the segment.
  const int slack = plan.by_address ? 2 * width : 0;
  plan.lanes =
      power_of_two_above(at_most(ceil_div(length + slack, kLaneVectors * width), kWarpSize));
  plan.segment = plan.lanes * kLaneVectors * width - slack;
  plan.segments = ceil_div(length, plan.segment);
  plan.blocks = ceil_div(problem.rows.count * plan.segments, plan.threads / plan.lanes);
  return plan;
}

bool has_contiguous_rows(const GradientProblem& problem) {
  return !problem.wide && problem.length() > 0 && problem.x_gradient.present() &&
         problem.is_contiguous(problem.x) && problem.is_contiguous(problem.x_gradient);
}

}  // namespace

SweepPlan plan_sweep(const ScoreSource& problem, const Tuning& tuning) {
  constexpr int kMostRuns = 16;  // That a thread adds up one after another.
  const int64_t row_step = std::abs(problem.x.strides.step[0]);
  SweepPlan plan{.along = problem.rows.count < kWarpSize || row_step == 0 ||
                          std::abs(problem.x.entries.step[0]) <= row_step};
  const int64_t parts = ceil_div(problem.length(), kRunSize * tuning.sweep_runs);
  plan.parts =
      power_of_two_above(at_most(parts, plan.along ? kSweepThreads : kSweepThreads / kWarpSize));
  plan.columns = plan.parts > kWarpSize ? 1 : kSweepThreads / plan.parts;
  plan.leaf_length = int64_t{plan.parts} * kRunSize * kMostRuns;
  return plan;
}

std::optional<VectorPlan> plan_from_output(const GradientProblem& problem,
                                           const DeviceLimits& device, const Tuning& tuning) {
  const DType dtype = problem.x.dtype;
  if (!problem.from_output || !has_contiguous_rows(problem) ||
      !problem.is_contiguous(problem.upstream) || problem.upstream.dtype != dtype ||
      (problem.x_gradient.dtype != dtype && dtype != DType::kFloat32)) {
    return std::nullopt;
  }
  VectorPlan plan = cut_into_segments(problem, tuning);
  if (plan.segments == 1) return plan;

  // Even shares, of whole cache lines where they fit, since all wait for the longest.
  const int line = 8 * kVectorBytes / size_of(dtype);
  plan.segment = at_most(round_up(ceil_div(problem.length(), plan.segments), line), plan.segment);
  plan.segments = ceil_div(problem.length(), plan.segment);

  // A warp for each segment, in one block or one cluster.
  if (plan.segments > tuning.block_segments) {
    plan.slices = at_most(ceil_div(plan.segments, tuning.slice_segments), device.largest_cluster);
  }
  const int64_t warps = ceil_div(plan.segments, plan.slices);
  // The largest cluster was found for blocks of kMaxSliceThreads.
  if (warps * kWarpSize > (plan.slices > 1 ? kMaxSliceThreads : kMaxVectorThreads))
    return std::nullopt;
  plan.threads = static_cast<int>(warps) * kWarpSize;
  plan.slices = static_cast<int>(ceil_div(plan.segments, warps));
  plan.blocks = problem.rows.count * plan.slices;
  return plan;
}

std::optional<VectorPlan> plan_from_state(const GradientProblem& problem, const Tuning& tuning) {
  const Targets& targets = problem.targets;
  const bool reads_only_x = !problem.needs_totals() && !problem.masking.mask.present() &&
                            targets.are_indices &&
                            (targets.smoothing == 0 || !targets.class_weight.present());
  if (!reads_only_x || !has_contiguous_rows(problem) || problem.temperature_terms != nullptr ||
      (problem.x_gradient.dtype != problem.x.dtype && problem.x.dtype != DType::kFloat32)) {
    return std::nullopt;
  }
  return cut_into_segments(problem, tuning);
}

}  // namespace softfuse::cuda
