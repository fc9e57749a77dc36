// The general kernel of losses and backward passes. The threads that share a chunk go through it
// fragment by fragment; a second pass in the same launch finds it in cache.
#include "core/loss/divergence.h"
#include "core/loss/loss.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/loss/kernels.h"

namespace softfuse::cuda {
namespace {

// The threads that share a row.
template <class Real>
class Team {
 public:
  __device__ explicit Team(const RowReductionPlan& plan) : plan_(plan) {}

  [[nodiscard]] __device__ int part() const {
    const int thread = static_cast<int>(threadIdx.x);
    return plan_.along ? thread & (plan_.parts - 1) : thread >> (__ffs(plan_.columns) - 1);
  }
  [[nodiscard]] __device__ int column() const {
    const int thread = static_cast<int>(threadIdx.x);
    return plan_.along ? thread >> (__ffs(plan_.parts) - 1) : thread & (plan_.columns - 1);
  }

  [[nodiscard]] __device__ Real max(Real value) const {
    return reduce(value, [](Real a, Real b) { return max_or_nan(a, b); });
  }
  [[nodiscard]] __device__ Real sum(Real value) const {
    return reduce(value, [](Real a, Real b) { return a + b; });
  }

  // Calls `visit(fragment)` for this thread's fragments of a span, which start `skip` entries
  // before it.
  template <int kSlots, class Visit>
  __device__ __forceinline__ void for_each_fragment(const Extent& entries, Span span, int skip,
                                                    const Visit& visit) const {
    const auto length = static_cast<int>(span.last - span.first);
    const int pitch = plan_.parts * kFragmentSize;
#pragma unroll 1
    for (int at = part() * kFragmentSize - skip; at < length; at += plan_.parts * kSlots) {
      visit(
          GlobalFragment<kSlots, kFragmentSize>(entries, span.first + at, -at, length - at, pitch));
    }
  }

  // Asks L2 for a span of the row, which the team would otherwise wait for fragment by fragment.
  __device__ void prefetch(const Matrix& array, int64_t row_offset, Span span) const {
    constexpr int kLineBytes = 128;
    const int64_t entry_bytes = array.entries.step[0] * size_of(array.dtype);
    const int entries =
        array.entries.step[0] == 1 ? kLineBytes >> (__ffs(size_of(array.dtype)) - 1) : 1;
    const std::byte* at = array.data + row_offset * size_of(array.dtype) +
                          (span.first + part() * entries) * entry_bytes;
#pragma unroll 1
    for (int left = static_cast<int>(span.last - span.first) - part() * entries; left > 0;
         left -= plan_.parts * entries) {
      prefetch_to_l2(at);
      at += plan_.parts * entries * entry_bytes;
    }
  }

 private:
  template <class Operation>
  __device__ Real reduce(Real value, Operation operation) const {
    if (plan_.parts == 1 || (plan_.along && plan_.parts <= kWarpSize)) {
      return LaneScope(plan_.parts).reduce<0>(value, operation);
    }
    __syncthreads();  // The scope's buffer may still be being read.
    return ColumnScope<Real>(plan_.columns).template reduce<0>(value, operation);
  }

  const RowReductionPlan& plan_;
};

template <class Real, class Problem, class Row>
__device__ __forceinline__ auto measure(const Problem& problem, const Team<Real>& team,
                                        const Row& row, Span span) {
  Totals<Real, typename Problem::Sums> totals;
  // A loss holds fewer arrays than a gradient, and so can have more loads in flight.
  constexpr int kSlots =
      Problem::kApplies || sizeof(Real) > sizeof(float) ? kFragmentSize : 2 * kFragmentSize;
  const Span wanted = overlap(span, problem.measured(row));
  const bool is_all = wanted.first == span.first && wanted.last == span.last;
  team.template for_each_fragment<kSlots>(problem.entries, span, 0, [&](const auto& fragment) {
    if (is_all || !fragment.within(wanted).is_empty()) totals.merge(problem.measure(row, fragment));
  });
  totals.raise_to(team.max(totals.max));
#pragma unroll
  for (Real& sum : totals.sums) sum = team.sum(sum);
  return totals;
}

// How far before a chunk its fragments start, so that their stores are vectors.
template <class Problem, class Row>
__device__ int skip_for(const Problem& problem, const Row& row) {
  const Matrix& out = problem.x_gradient;
  if (!problem.is_contiguous(out)) return 0;
  const auto element =
      reinterpret_cast<std::uintptr_t>(out.data) >> (__ffs(size_of(out.dtype)) - 1);
  return static_cast<int>((element + row.gradient_offset) % kFragmentSize);
}

template <class Real>
constexpr int kBlocks = sizeof(Real) == sizeof(float) ? 2 : 1;

template <class Real, class Problem>
__global__ __launch_bounds__(kRowReductionThreads, kBlocks<Real>) void row_reduction_kernel(
    int64_t first_block, const __grid_constant__ Problem problem,
    const __grid_constant__ RowReductionPlan plan, Pass pass) {
  const Team<Real> team(plan);
  const int64_t block = first_block + blockIdx.x;
  const int64_t tile = block / problem.chunks.per_row;
  const int64_t chunk = block - tile * problem.chunks.per_row;
  const int64_t index = tile * plan.columns + team.column();
  await_previous_kernel();
  const int64_t rows = problem.targets.order.live.among(problem.rows.count);
  if (tile * plan.columns >= rows) return;
  const bool has_row = index < rows;
  const bool leads = has_row && team.part() == 0;
  const Span span = has_row ? problem.chunks.span_of(chunk, problem.length()) : Span{};

  const auto row = problem.template reduce_row<Real>(has_row ? index : 0);
  const auto prefetch = [&](const Matrix& array, int64_t row_offset) {
    if (array.present() && problem.entries.rank == 1)
      team.prefetch(array, row_offset, overlap(span, row.visible));
  };
  prefetch(problem.x, row.x_offset);
  prefetch(problem.second_input(), row.second_offset);

  Totals<Real, typename Problem::Sums> totals;
  if (pass != Pass::kApply) totals = measure(problem, team, row, span);
  if (pass == Pass::kMeasure) {
    if (leads) problem.chunks.at(index, chunk) = totals.template as<double>();
  } else if constexpr (std::is_same_v<Problem, DivergenceProblem>) {
    if (!has_row) return;
    const auto coefficients = problem.template from_saved<Real>(index);
    team.template for_each_fragment<kFragmentSize>(
        problem.entries, span, skip_for(problem, row),
        [&](const Fragment& fragment) { problem.apply(row, coefficients, fragment); });
  } else if constexpr (Problem::kApplies) {
    const Coefficients<Real> coefficients =
        pass == Pass::kApply ? problem.template kept<Real>(row.index)
                             : problem.template from_totals<Real>(row.index, totals, leads);
    // A sum's order must not depend on an address.
    const int skip = has_row && problem.temperature_terms == nullptr ? skip_for(problem, row) : 0;
    Real moment = 0;
    team.template for_each_fragment<kFragmentSize>(
        problem.entries, span, skip,
        [&](const Fragment& fragment) { moment += problem.apply(row, coefficients, fragment); });
    if (problem.temperature_terms == nullptr) return;
    moment = team.sum(moment);
    if (leads) problem.keep_moment(index, chunk, moment);
  }
}

}  // namespace

template <class Problem>
void launch_row_reduction(const Queue& queue, const Problem& problem, const RowReductionPlan& plan,
                          Pass pass) {
  const Grid grid{.blocks = ceil_div(problem.rows.count, plan.columns) * problem.chunks.per_row,
                  .threads = plan.columns * plan.parts,
                  .dependent = true};
  launch(
      problem.wide ? row_reduction_kernel<double, Problem> : row_reduction_kernel<float, Problem>,
      queue, grid, problem, plan, pass);
}

template void launch_row_reduction(const Queue&, const LossProblem&, const RowReductionPlan&, Pass);
template void launch_row_reduction(const Queue&, const GradientProblem&, const RowReductionPlan&,
                                   Pass);
template void launch_row_reduction(const Queue&, const DivergenceProblem&, const RowReductionPlan&,
                                   Pass);

}  // namespace softfuse::cuda
