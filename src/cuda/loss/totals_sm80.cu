// The totals of a loss without options. Entropy needs each score's gap times its weight, and label
// smoothing the gap alone; no call needs both.
#include <cfloat>

#include "core/loss/loss.h"
#include "core/product.h"
#include "cuda/common/launch.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/softmax/segment.cuh"

namespace softfuse::cuda {
namespace {

using NarrowTotals = Totals<float, LossSums>;

// Sums of some fragments whose max is known, kept slot by slot.
// With smoothing no loss is small, so ties need not be counted apart.
template <int kSlots, bool kSmooths, bool kCountsTies = !kSmooths>
class SlotSums {
 public:
  __device__ explicit SlotSums(float max) : max_(max) {}

  // Slots that the fragment does not hold have scores of -inf.
  template <class Fragment>
  __device__ __forceinline__ void add(const Fragment& fragment, const float* scores) {
    const float shift = shift_for(max_);
    float gaps[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) gaps[i] = -(scores[i] - shift);  // As exp_below has it.
    if (kSmooths) fragment.hide(gaps, 0.0F);
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const float weight = exp_below(scores[i], shift);
      if (kCountsTies && gaps[i] == 0) {
        ties_ += 1;
      } else {
        weights_[i] += weight;
      }
      // An infinite gap has a weight of 0.
      gaps_[i] = kSmooths ? gaps_[i] + gaps[i] : fmaf(weight, fminf(gaps[i], FLT_MAX), gaps_[i]);
    }
  }

  // Of `count` entries, which so many `lanes` share. `total(sums)` adds up the slots.
  template <class Total>
  [[nodiscard]] __device__ __forceinline__ NarrowTotals totals(int64_t count, int lanes,
                                                               const Total& total) {
    NarrowTotals result{.max = max_};
    result.sums[LossSums::kWeight] = total(weights_);
    result.sums[kSmooths ? LossSums::kSpreadGap : LossSums::kWeightGap] = total(gaps_);
    if (kSmooths) {
      result.sums[LossSums::kSpread] = result.sums[LossSums::kVisible] = static_cast<float>(count);
    }
    if (kCountsTies) result.sums[LossSums::kTies] = LaneScope(lanes).sum(ties_);
    return result;
  }

 private:
  float max_;
  float ties_ = 0;
  float weights_[kSlots] = {};
  float gaps_[kSlots] = {};
};

// To the problem's map, or in its place.
__device__ __forceinline__ void deliver(const LossProblem& problem, Pass pass, int64_t row,
                                        int64_t chunk, LossTotals totals) {
  if (pass == Pass::kMeasure) {
    problem.chunks.at(row, chunk) = totals;
    return;
  }
  const Matrix& x = problem.x;
  const Targets::OfRow target = problem.targets.of(problem, row);
  if (target.index >= 0) {
    const int64_t offset = x.offset(problem.rows, row) + target.index * x.entries.step[0];
    LossProblem::add_target(totals, target, x.number_at(offset));
  }
  problem.conclude(row, 0, target, {totals});
}

template <bool kSmooths>
__global__ __launch_bounds__(kLossThreads) void thread_totals_kernel(
    int64_t first_block, const __grid_constant__ LossProblem problem, Pass pass) {
  const int64_t row = (first_block + blockIdx.x) * kLossThreads + threadIdx.x;
  await_previous_kernel();
  let_next_kernel_start();
  if (row >= problem.rows.count) return;

  const int64_t offset = problem.x.offset(problem.rows, row);
  const auto length = static_cast<int>(problem.length());
  NarrowTotals totals;
#pragma unroll 1
  for (int first = 0; first < length; first += kFragmentSize) {
    const int count = min(length - first, kFragmentSize);
    const GlobalFragment<kFragmentSize, kFragmentSize, RowKind::kOneAxis> fragment(problem.entries,
                                                                                   first, count);
    float scores[kFragmentSize];
    fragment.load(problem.x, offset, scores);
    fragment.hide(scores);
    SlotSums<kFragmentSize, kSmooths> sums(Fragment::max(scores));
    sums.add(fragment, scores);
    const NarrowTotals own =
        sums.totals(count, 1, [](const float* terms) { return Fragment::sum(terms); });
    if (first == 0) {
      totals = own;
    } else {
      totals.merge(own);
    }
  }
  deliver(problem, pass, row, 0, totals.as<double>());
}

template <class T, bool kSmooths, bool kCountsTies>
__device__ __forceinline__ NarrowTotals add_up_segment(const LossProblem& problem,
                                                       const VectorPlan& plan, int64_t row,
                                                       int64_t index) {
  constexpr int kWidth = kVector<T>;
  const Segment<T> segment(problem, problem.x, plan, row, index, {});
  Vector<T> x[kLaneVectors];
  segment.fetch(problem.x, problem.x.offset(problem.rows, row), x);
  float scores[kLaneVectors][kWidth];
  float max = -kInfinity<float>;
#pragma unroll
  for (int step = 0; step < kLaneVectors; ++step) {
    x[step].unpack(scores[step]);
    segment.fragment(step).hide(scores[step]);
    max = max_or_nan(max, Segment<T>::Fragment::max(scores[step]));
  }
  SlotSums<kWidth, kSmooths, kCountsTies> sums(LaneScope(plan.lanes).max(max));
#pragma unroll
  for (int step = 0; step < kLaneVectors; ++step) sums.add(segment.fragment(step), scores[step]);
  return sums.totals(clamped(problem.length() - index * plan.segment, 0, plan.segment), plan.lanes,
                     [&](float (&terms)[kWidth]) { return segment.total(terms); });
}

// A whole warp's segment is seldom confident, so its ties are counted only on a second look.
template <class T, bool kSmooths>
__device__ __forceinline__ NarrowTotals measure_segment(const LossProblem& problem,
                                                        const VectorPlan& plan, int64_t row,
                                                        int64_t index) {
  if (kSmooths || plan.lanes == kWarpSize) {
    const NarrowTotals totals = add_up_segment<T, kSmooths, false>(problem, plan, row, index);
    if (kSmooths || !(totals.sums[LossSums::kWeight] < kConfidentSum)) return totals;
    asm volatile("" : "+l"(index));  // Or the scores would wait in registers.
  }
  return add_up_segment<T, kSmooths, true>(problem, plan, row, index);
}

template <class T, bool kSmooths>
__global__ __maxnreg__(kSmooths ? 96 : 80) void segment_totals_kernel(
    int64_t first_block, const __grid_constant__ LossProblem problem,
    const __grid_constant__ TotalsPlan plan, Pass pass) {
  assume_none(problem.masking);
  const VectorPlan& vectors = plan.vectors;
  int64_t tile = first_block + blockIdx.x;
  const int64_t chunk = problem.chunks.per_row == 1 ? 0 : take_digit(tile, problem.chunks.per_row);
  const int64_t first_row = tile * plan.rows;
  const auto group = static_cast<int>(group_index(0, vectors));
  const int64_t row = min(first_row + (plan.warps == 1 ? group : 0), problem.rows.count - 1);
  int64_t index = chunk * plan.chunk_segments + (plan.warps == 1 ? 0 : group);
  const int64_t last = min((chunk + 1) * plan.chunk_segments, vectors.segments);
  await_previous_kernel();

  // Only a long row is worth the wait for its target.
  if (plan.warps > 1 && problem.targets.ignores(problem.rows, row)) index = last;
  NarrowTotals totals;
#pragma unroll 1
  for (; index < last; index += plan.warps) {
    totals.merge(measure_segment<T, kSmooths>(problem, vectors, row, index));
  }

  // From here on, neighbouring threads take a row each.
  alignas(NarrowTotals) __shared__ std::byte room[kLossThreads * sizeof(NarrowTotals)];
  auto* of_groups = reinterpret_cast<NarrowTotals*>(room);
  if ((lane_index() & (vectors.lanes - 1)) == 0) of_groups[group] = totals;
  __syncthreads();
  const auto own = static_cast<int>(threadIdx.x);
  if (own >= plan.rows || first_row + own >= problem.rows.count) return;
  totals = of_groups[own];
#pragma unroll 1
  for (int warp = 1; warp < plan.warps; ++warp) totals.merge(of_groups[warp]);
  deliver(problem, pass, first_row + own, chunk, totals.as<double>());
}

}  // namespace

void launch_row_reduction(const Queue& queue, const LossProblem& problem,
                          const ThreadPlan& /*plan*/, Pass pass) {
  const Grid grid{.blocks = ceil_div(problem.rows.count, kLossThreads),
                  .threads = kLossThreads,
                  .dependent = true};
  launch(problem.targets.smoothing > 0 ? thread_totals_kernel<true> : thread_totals_kernel<false>,
         queue, grid, problem, pass);
}

void launch_row_reduction(const Queue& queue, const LossProblem& problem, const TotalsPlan& plan,
                          Pass pass) {
  const auto kernel = visit_narrow_dtype(problem.x.dtype, [&]<class T>(T /*element*/) {
    return problem.targets.smoothing > 0 ? segment_totals_kernel<T, true>
                                         : segment_totals_kernel<T, false>;
  });
  const Grid grid{.blocks = ceil_div(problem.rows.count, plan.rows) * problem.chunks.per_row,
                  .threads = plan.rows * plan.warps * plan.vectors.lanes,
                  .dependent = true};
  launch(kernel, queue, grid, problem, plan, pass);
}

}  // namespace softfuse::cuda
