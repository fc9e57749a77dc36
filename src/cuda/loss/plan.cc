#include "cuda/loss/plan.h"

#include <algorithm>
#include <cstdlib>

#include "core/loss/divergence.h"
#include "core/loss/loss.h"

namespace softfuse::cuda {
namespace {

// Blocks of many segments, whichever rows they belong to.
VectorPlan cut_into_segments(const ScoreSource& problem, const Tuning& tuning) {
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
  plan.chunk_length = length;
  return plan;
}

bool has_contiguous_rows(const GradientProblem& problem) {
  return !problem.wide && problem.length() > 0 && problem.x_gradient.present() &&
         problem.is_contiguous(problem.x) && problem.is_contiguous(problem.x_gradient);
}

// Smoothing with class weights would read a weight for every entry.
bool needs_no_array_per_class(const Targets& targets) {
  return targets.are_indices && (targets.smoothing == 0 || !targets.class_weight.present());
}

bool reads_only_x(const GradientProblem& problem) {
  return !problem.needs_totals() && !problem.masking.mask.present() &&
         needs_no_array_per_class(problem.targets);
}

// One type, and no option but, for a gradient from the result, a factor that all rows share.
bool is_plain(const GradientProblem& problem) {
  const DType dtype = problem.x.dtype;
  if (problem.wide || problem.length() == 0 || problem.entries.rank != 1 ||
      !problem.x_gradient.present() || problem.x_gradient.dtype != dtype) {
    return false;
  }
  if (!problem.from_output) return reads_only_x(problem) && !problem.has_score_options();
  return problem.upstream.dtype == dtype && !problem.masking.given &&
         !problem.temperature.present() && !problem.state.present() &&
         !problem.row_upstream.present();
}

template <class Predicate>
bool holds_for_every_array(const GradientProblem& problem, const Predicate& holds) {
  return holds(problem.x) && holds(problem.x_gradient) &&
         (!problem.from_output || holds(problem.upstream));
}

// Whether rows would leave many of the vector kernels' slots empty, or straddle too many vectors.
bool wastes_vectors(const GradientProblem& problem, const Tuning& tuning) {
  constexpr int kShortestOddRow = 64;
  const int64_t length = problem.length();
  const int width = kVectorBytes / size_of(problem.x.dtype);
  if (length % width == 0) return length < 2 * int64_t{width};
  if (length < kShortestOddRow) return true;
  const VectorPlan plan = cut_into_segments(problem, tuning);
  const int64_t slots = plan.segments * plan.lanes * kLaneVectors * width;
  return problem.from_output && size_of(problem.x.dtype) == 2 && 16 * length < 9 * slots;
}

std::optional<VectorPlan> plan_from_output(const GradientProblem& problem,
                                           const DeviceLimits& device, const Tuning& tuning) {
  const DType dtype = problem.x.dtype;
  if (!problem.from_output || problem.row_upstream.present() || !has_contiguous_rows(problem) ||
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
  // The largest cluster was found for blocks of kMaxSliceThreads.
  const int most_warps = (plan.slices > 1 ? kMaxSliceThreads : kMaxVectorThreads) / kWarpSize;
  const int64_t turns = ceil_div(plan.segments, plan.slices * most_warps);
  const int64_t warps = ceil_div(plan.segments, plan.slices * turns);
  if (turns > tuning.most_turns) {
    plan.slices = 1;
    plan.threads = tuning.slice_segments * kWarpSize;
    plan.chunks = ceil_div(plan.segments, tuning.slice_segments);
    plan.blocks = problem.rows.count * plan.chunks;
    plan.chunk_length = int64_t{tuning.slice_segments} * plan.segment;
    return plan;
  }
  plan.threads = static_cast<int>(warps) * kWarpSize;
  plan.turns = static_cast<int>(turns);
  plan.slices = static_cast<int>(ceil_div(plan.segments, warps * turns));
  plan.blocks = problem.rows.count * plan.slices;
  return plan;
}

std::optional<VectorPlan> plan_from_state(const GradientProblem& problem, const Tuning& tuning) {
  if (!reads_only_x(problem) || !has_contiguous_rows(problem) ||
      problem.temperature_terms != nullptr ||
      (problem.x_gradient.dtype != problem.x.dtype && problem.x.dtype != DType::kFloat32)) {
    return std::nullopt;
  }
  return cut_into_segments(problem, tuning);
}

// The width fixes the order of a row's sum, so only its length and type may count for that.
std::optional<DirectPlan> plan_direct(const GradientProblem& problem, const DeviceLimits& device,
                                      const Tuning& tuning) {
  constexpr int kMostFragments = 512;
  constexpr int kUsualStretch = 64;  // Bytes that a row's lanes read together.
  const auto is_contiguous = [&](const Matrix& array) { return problem.is_contiguous(array); };
  const int64_t length = problem.length();
  const int element_bytes = size_of(problem.x.dtype);
  const int vector = kVectorBytes / element_bytes;
  const int width = length % vector == 0 ? vector : vector / 2;
  if (!problem.from_output || !is_plain(problem) ||
      !holds_for_every_array(problem, is_contiguous) || length % width != 0 ||
      length < (width == vector ? 2 : 4) * vector || length > kMostFragments * width) {
    return std::nullopt;
  }
  const int fragments = static_cast<int>(length) / width;
  const int fragment_bytes = width * element_bytes;
  const int vectors = static_cast<int>(length) / vector;
  // A thread needs about a vector to keep memory busy. A small batch takes more, to fill the chip.
  const int64_t to_fill_chip = int64_t{device.multiprocessors} * tuning.resident_threads /
                               std::max<int64_t>(problem.rows.count, 1);
  DirectPlan plan{.width = width, .chunk_length = length};
  plan.lanes =
      power_of_two_above(std::max({ceil_div(fragments, kLaneVectors * vector / width),
                                   std::min(kUsualStretch / fragment_bytes, vectors / 2 + 1),
                                   at_most(to_fill_chip, std::min(fragments, kMostRowThreads))}));
  plan.steps = ceil_div(fragments, plan.lanes);
  plan.rows = std::max(tuning.vector_threads / plan.lanes, 1);
  plan.is_aligned = holds_for_every_array(
      problem, [&](const Matrix& array) { return has_aligned_rows(problem, array, width); });
  return plan;
}

// The lanes fix the order of a row's sum, so only its length and type may count for them.
std::optional<ShortRowPlan> plan_short_rows(const GradientProblem& problem, const Tuning& tuning) {
  constexpr int kMostPerLane = 16;
  const auto is_contiguous = [&](const Matrix& array) { return problem.is_contiguous(array); };
  if (!is_plain(problem) || !wastes_vectors(problem, tuning) ||
      !holds_for_every_array(problem, is_contiguous)) {
    return std::nullopt;
  }
  const int row_bytes = static_cast<int>(problem.length()) * size_of(problem.x.dtype);
  // With fewer lanes, rows an even number of words apart would meet in the same banks.
  const int alignment = row_bytes & -row_bytes;
  const int lanes =
      std::max(alignment / 4,
               power_of_two_above(at_most(ceil_div(problem.length(), kMostPerLane), kWarpSize)));
  const int spacing =
      std::clamp(lanes * size_of(problem.x.dtype) / alignment, 1, kTiledThreads / kWarpSize);
  const int rows_per_pass = kTiledThreads / lanes;
  int64_t passes = std::min<int64_t>(tuning.gradient_tile_bytes / (rows_per_pass * row_bytes),
                                     problem.rows.count / rows_per_pass / kFanIn);
  // The rows' coefficients take shared memory too.
  if (!problem.from_output) passes = std::min<int64_t>(passes, 2 * int64_t{lanes});
  const int rows = rows_per_pass * std::max(static_cast<int>(passes), 1);
  const bool staged = holds_for_every_array(
      problem, [&](const Matrix& array) { return has_dense_rows(problem, array); });
  const int room_bytes = staged ? round_up(rows * row_bytes, kVectorBytes) + kVectorBytes : 0;
  return ShortRowPlan{lanes, spacing, rows, staged, room_bytes, problem.length()};
}

std::optional<ColumnPlan> plan_gradient_columns(const GradientProblem& problem,
                                                const DeviceLimits& device) {
  const auto has_neighbours = [](const Matrix& array) { return array.strides.step[0] == 1; };
  if (!is_plain(problem) || !holds_for_every_array(problem, has_neighbours)) return std::nullopt;
  // A thread needs more entries to pay for the wait for the coefficients, which fill shared memory.
  constexpr ColumnShape kFromState{.thread_entries = 32, .most_rows = 512};
  // A row's second reading finds it in cache if few tiles are open at once.
  constexpr ColumnShape kFromOutput{.thread_entries = 8, .most_parts = 16};
  return plan_columns(problem, problem.x_gradient, problem.from_output ? kFromOutput : kFromState,
                      device);
}

bool is_plain(const LossProblem& problem) {
  return !problem.wide && problem.length() > 0 && problem.entries.rank == 1 &&
         !problem.has_score_options() && needs_no_array_per_class(problem.targets);
}

// These numbers fix the order of a row's sums, so only its length and type may count for them.
TotalsPlan plan_totals(const LossProblem& problem, const Tuning& tuning) {
  constexpr int kUsualTurns = 4;  // Of a warp, until a row has a whole block.
  constexpr int kMostTurns = 8;
  TotalsPlan plan{.vectors = cut_into_segments(problem, tuning)};
  const int64_t segments = plan.vectors.segments;
  const int64_t chunks = ceil_div(segments, kMostLossWarps * kMostTurns);
  plan.chunk_segments = static_cast<int>(ceil_div(segments, chunks));
  plan.chunk_length = int64_t{plan.chunk_segments} * plan.vectors.segment;
  plan.warps = std::min(ceil_div(plan.chunk_segments, kUsualTurns), kMostLossWarps);
  if (plan.warps == 1) plan.rows = kLossThreads / plan.vectors.lanes;
  return plan;
}

// The chunks fix the order of a row's sums. The batch only decides how many of them a warp takes.
std::optional<PairPlan> plan_pairs(const DivergenceProblem& problem, const DeviceLimits& device) {
  constexpr int kMostChunkSegments = 4;  // A second reading still finds them in L2.
  constexpr int kMostTurns = 16;         // Enough to make up for what a warp does only once...
  constexpr int kFewestWarps = 256;      // ...if a multiprocessor still gets so many.
  const auto suits = [&](const ScoreSource& source, const Matrix& array) {
    return array.dtype == problem.x.dtype && source.is_contiguous(array);
  };
  if (problem.wide || problem.length() == 0 || problem.masking.given ||
      !suits(problem, problem.x) || !suits(problem.teacher, problem.teacher.x) ||
      (problem.x_gradient.present() && !suits(problem, problem.x_gradient))) {
    return std::nullopt;
  }
  PairPlan plan{.vectors = cut_into_segments(problem, {})};
  const int64_t chunks = ceil_div(plan.vectors.segments, kMostChunkSegments);
  plan.chunk_segments = static_cast<int>(ceil_div(plan.vectors.segments, chunks));
  plan.chunk_length = int64_t{plan.chunk_segments} * plan.vectors.segment;
  const int groups = kWarpSize / plan.vectors.lanes;
  const int rounds =
      at_most(problem.rows.count * chunks / groups / device.multiprocessors / kFewestWarps,
              std::min(kMostTurns / plan.chunk_segments, plan.vectors.lanes));
  plan.warp_chunks = groups * std::max(rounds, 1);
  return plan;
}

}  // namespace

RowReductionPlan plan_row_reduction(const ScoreSource& problem, const Tuning& tuning) {
  constexpr int kMostFragments = 16;  // That a thread adds up one after another.
  const int64_t row_step = std::abs(problem.x.strides.step[0]);
  RowReductionPlan plan{.along = problem.rows.count < kWarpSize || row_step == 0 ||
                                 std::abs(problem.x.entries.step[0]) <= row_step};
  const int64_t parts = ceil_div(problem.length(), kFragmentSize * tuning.reduction_fragments);
  plan.parts = power_of_two_above(
      at_most(parts, plan.along ? kRowReductionThreads : kRowReductionThreads / kWarpSize));
  plan.columns = plan.parts > kWarpSize ? 1 : kRowReductionThreads / plan.parts;
  plan.chunk_length = int64_t{plan.parts} * kFragmentSize * kMostFragments;
  return plan;
}

DivergencePlan plan_divergence(const DivergenceProblem& problem, const DeviceLimits& device) {
  if (const auto pairs = plan_pairs(problem, device)) return *pairs;
  // Each thread finds both models' normalisers, which takes as long as several fragments.
  const RowReductionPlan usual = plan_row_reduction(problem);
  if (usual.parts == kRowReductionThreads) return usual;
  return plan_row_reduction(problem, {.reduction_fragments = usual.parts > 8 ? 16 : 8});
}

LossPlan plan_loss(const LossProblem& problem, const Tuning& tuning) {
  // A warp's loads of longer contiguous rows would each meet too many cache lines.
  constexpr int kLongestContiguous = 16;
  constexpr int kLongestSideBySide = 256;
  if (!is_plain(problem)) return plan_row_reduction(problem, tuning);
  if (problem.length() <= kLongestContiguous) return ThreadPlan{problem.length()};
  if (problem.is_contiguous(problem.x)) return plan_totals(problem, tuning);
  if (problem.x.strides.step[0] == 1 && problem.length() <= kLongestSideBySide) {
    return ThreadPlan{problem.length()};
  }
  return plan_row_reduction(problem, tuning);
}

GradientPlan plan_gradient(const GradientProblem& problem, const DeviceLimits& device,
                           const Tuning& tuning) {
  if (const auto direct = plan_direct(problem, device, tuning)) return *direct;
  if (const auto tiles = plan_short_rows(problem, tuning)) return *tiles;
  if (const auto vectors = plan_from_output(problem, device, tuning)) return *vectors;
  if (const auto vectors = plan_from_state(problem, tuning)) return *vectors;
  if (const auto columns = plan_gradient_columns(problem, device)) return *columns;
  return plan_row_reduction(problem, tuning);
}

// Where a state is enough, the row kernels and a map are faster, but for the shortest rows.
bool absorbs_map(const LossProblem& problem) {
  constexpr int kFewClasses = 32;
  if (problem.predictions.present() || problem.targets.per_row > 1) return false;
  const LossPlan plan = plan_loss(problem);
  if (const auto* totals = std::get_if<TotalsPlan>(&plan)) {
    return problem.needs_totals() && totals->vectors.lanes < kWarpSize;
  }
  return std::holds_alternative<ThreadPlan>(plan) &&
         (problem.needs_totals() || problem.length() <= kFewClasses);
}

bool absorbs_map(const DivergenceProblem& problem, const DeviceLimits& device) {
  const auto pairs = plan_pairs(problem, device);
  return pairs && pairs->chunk_length >= problem.length();
}

bool absorbs_map(const GradientProblem& problem, const DeviceLimits& device) {
  constexpr int kFewLanes = 2;
  const GradientPlan plan = plan_gradient(problem, device);
  if (const auto* vectors = std::get_if<VectorPlan>(&plan)) {
    return !problem.has_score_options() && vectors->lanes <= kFewLanes;
  }
  return !std::holds_alternative<RowReductionPlan>(plan);
}

}  // namespace softfuse::cuda
