// The gradient of softmax or log_softmax from its result. The row and its upstream gradient wait in
// the registers of some lanes, a block or a cluster while one sum goes round: two reads, one write.
// Longer rows are read twice, at first from L2.
#include "core/product.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/sm90/cluster.cuh"
#include "cuda/softmax/plain_gradient.cuh"
#include "cuda/softmax/segment.cuh"

namespace softfuse::cuda {
namespace {

// A lane's share of the result and of its gradient.
template <class T, class Out, bool kLogs>
class Operands {
 public:
  static constexpr int kWidth = kVector<T>;

  __device__ __forceinline__ Operands(const GradientProblem& problem, const VectorPlan& plan,
                                      int64_t row, int64_t segment)
      : problem_(problem),
        segment_(problem, problem.x_gradient, plan, row, segment,
                 problem.masking.visible(problem.rows, row, problem.length())),
        result_offset_(problem.x.offset(problem.rows, row)),
        upstream_offset_(problem.upstream.offset(problem.rows, row)) {}

  // The sum of a logarithm's upstream needs the results only to tell which are constants.
  __device__ __forceinline__ void fetch(bool only_to_sum = false) {
    if (!(only_to_sum && kLogs && !problem_.masking.given)) {
      segment_.fetch(problem_.x, result_offset_, results_);
    }
    segment_.fetch(problem_.upstream, upstream_offset_, upstream_);
  }

  // Over the segment: of the upstream gradient, times the probability unless kLogs.
  [[nodiscard]] __device__ __forceinline__ float sum() {
    float sums[kWidth] = {};
#pragma unroll
    for (int step = 0; step < kLaneVectors; ++step) {
      if (segment_.fragment(step).is_empty()) continue;
      float results[kWidth];
      float upstream[kWidth];
      silence_constants(step, results, upstream);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[i] = FromOutput<kLogs>::add_term(sums[i], results[i], upstream[i]);
      }
    }
    return segment_.total(sums);
  }

  __device__ __forceinline__ void write(float weight, float slope) const {
#pragma unroll
    for (int step = 0; step < kLaneVectors; ++step) {
      const auto fragment = segment_.fragment(step);
      if (fragment.is_empty()) continue;
      float results[kWidth];
      float gradients[kWidth];
      results_[step].unpack(results);
      upstream_[step].unpack(gradients);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        gradients[i] = FromOutput<kLogs>{weight, slope}.unscaled(results[i], gradients[i]);
      }
      if (slope != 1) {
#pragma unroll
        for (float& gradient : gradients) gradient *= slope;
      }
      fragment.store(problem_.x_gradient, 0, gradients);
    }
  }

 private:
  // Entries that are not held, or are constants of the result, come to add nothing to either pass.
  __device__ __forceinline__ void silence_constants(int step, float* results, float* upstream) {
    const auto fragment = segment_.visible_fragment(step);
    results_[step].unpack(results);
    upstream_[step].unpack(upstream);
    constexpr float kNothing = kLogs ? -kInfinity<float> : 0;
    // Without masking there are no constants, and what is not held is not written either.
    fragment.hide(upstream, 0.0F);
    if (kLogs && !problem_.masking.given) return;
    fragment.hide(results, kNothing);
    if (!problem_.masking.given) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (kLogs && isnan(results[i])) upstream[i] = results[i];  // So that the sum shows it.
      upstream[i] = results[i] == kNothing ? 0 : upstream[i];
    }
    results_[step] = Vector<T>::pack(results);
    upstream_[step] = Vector<T>::pack(upstream);
  }

  const GradientProblem& problem_;
  Segment<T, Out> segment_;
  int64_t result_offset_;
  int64_t upstream_offset_;
  Vector<T> results_[kLaneVectors] = {};
  Vector<T> upstream_[kLaneVectors];
};

// Adds up a row's segments, a warp's each, within a block or a cluster.
class RowSum {
 public:
  __device__ explicit RowSum(const VectorPlan& plan) : plan_(plan) {
#if __CUDA_ARCH__ >= 900
    if (plan.slices > 1) inbox().open(count() * int{sizeof(float)});
#endif
  }

  [[nodiscard]] __device__ __forceinline__ float of(int segment, float own) const {
    if (count() == 1) return own;
    __shared__ float sums[kFanIn];
    if (plan_.slices == 1) {
      if (lane_index() == 0) sums[segment] = own;
      __syncthreads();
    } else {
#if __CUDA_ARCH__ >= 900
      if (segment < count() && lane_index() < plan_.slices)
        inbox().send(own, sums + segment, lane_index());
      inbox().await_full();
#endif
    }
    float total = 0;
#pragma unroll 1
    for (int i = lane_index(); i < count(); i += kWarpSize) total += sums[i];
    return LaneScope().sum(total);
  }

 private:
  [[nodiscard]] __device__ int count() const {
    return plan_.turns > 1 ? plan_.slices * warp_count() : static_cast<int>(plan_.segments);
  }
#if __CUDA_ARCH__ >= 900
  __device__ static sm90::Inbox inbox() {
    __shared__ std::uint64_t barrier;
    return sm90::Inbox(&barrier);
  }
#endif

  const VectorPlan& plan_;
};

// A hidden entry's result silences its gradient, but not where the row's sum is NaN or infinite.
__device__ inline bool spoils_hidden(const GradientProblem& problem, float sum) {
  return problem.masking.given && __any_sync(~0U, static_cast<int>(!isfinite(sum))) != 0;
}

// The lanes of such a segment then read the mask. Inlined, this would make the kernel spill.
template <class Out>
__device__ __noinline__ void clear_hidden(const GradientProblem& problem, const VectorPlan& plan,
                                          int64_t row, int64_t segment, float sum) {
  const Masking& masking = problem.masking;
  __syncwarp();  // Other lanes have written these entries.
  if (isfinite(sum)) return;
  const Span own = overlap({0, problem.length()}, tile_span(segment, plan.segment));
  const Span visible = masking.visible(problem.rows, row, problem.length());
  const int64_t mask_offset = masking.mask.offset(problem.rows, row);
  Out* gradients = problem.x_gradient.at<Out>(problem.rows, row);
#pragma unroll 1
  for (int64_t at = own.first + (lane_index() & (plan.lanes - 1)); at < own.last;
       at += plan.lanes) {
    float added = at >= visible.first && at < visible.last ? 0 : -kInfinity<float>;
    if (added == 0 && masking.mask.present()) OneEntry{at}.load(masking.mask, mask_offset, &added);
    if (added == -kInfinity<float>) gradients[at] = {};
  }
}

__device__ float slope_of(const GradientProblem& problem, int64_t row) {
  return problem.has_score_options() ? problem.scorer<float>(row).linear_slope() : 1;
}

// By the lanes of a row's first segment, for the steps that follow.
template <bool kLogs>
__device__ __forceinline__ void keep_sum(const GradientProblem& problem, const VectorPlan& plan,
                                         int64_t row, float sum) {
  if (!problem.keeps_anything() || (lane_index() & (plan.lanes - 1)) != 0) return;
  Totals<float, GradientSums> totals{.max = 0};
  totals.sums[FromOutput<kLogs>::kSum] = sum;
  static_cast<void>(problem.from_totals<float>(row, totals, true));
}

template <class T, class Out, bool kLogs>
__global__ __launch_bounds__(kMaxVectorThreads) void from_output_kernel(
    int64_t first_block, const __grid_constant__ GradientProblem problem,
    const __grid_constant__ VectorPlan plan) {
  const int64_t block = first_block + blockIdx.x;
  int64_t row = group_index(block, plan);
  int segment = 0;
  if (plan.segments > 1) {
    row = plan.slices == 1 ? block : block / plan.slices;
    segment = static_cast<int>(block - row * plan.slices) * warp_count() + warp_index();
  } else if (row >= problem.rows.count) {
    row = 0;
    segment = 1;
  }

  // Without options, finding the addresses reads no array, and overlaps the previous kernel.
  if (problem.has_score_options()) await_previous_kernel();
  const float slope = slope_of(problem, row);
  Operands<T, Out, kLogs> operands(problem, plan, row, segment);
  await_previous_kernel();
  let_next_kernel_start();
  operands.fetch();
  const RowSum row_sum(plan);
  const float sum = row_sum.of(segment, operands.sum());
  operands.write(problem.state.present() ? 0 : -sum, slope);
  if (spoils_hidden(problem, sum)) clear_hidden<Out>(problem, plan, row, segment, sum);
  if (segment == 0) keep_sum<kLogs>(problem, plan, row, sum);
}

// A warp goes through its segments to add them up, and back again to write them.
template <class T, class Out, bool kLogs>
__global__ __launch_bounds__(kMaxVectorThreads) void from_output_in_turns_kernel(
    int64_t first_block, const __grid_constant__ GradientProblem problem,
    const __grid_constant__ VectorPlan plan) {
  int64_t row = first_block + blockIdx.x;
  const int first = static_cast<int>(take_digit(row, plan.slices)) * warp_count() + warp_index();
  const RowSum row_sum(plan);
  await_previous_kernel();
  float sum = 0;
#pragma unroll 1
  for (int turn = 1 - plan.turns; turn < plan.turns; ++turn) {
    const int segment = first + abs(turn) * plan.slices * warp_count();
    Operands<T, Out, kLogs> operands(problem, plan, row, segment);
    operands.fetch(turn < 0);
    const float own = operands.sum();
    if (turn <= 0) sum += own;
    if (turn < 0) continue;
    if (turn == 0) sum = row_sum.of(first, sum);
    operands.write(problem.state.present() ? 0 : -sum, slope_of(problem, row));
    if (spoils_hidden(problem, sum)) clear_hidden<Out>(problem, plan, row, segment, sum);
  }
  if (first == 0) keep_sum<kLogs>(problem, plan, row, sum);
}

// A block has a chunk of a longer row. The second pass starts with what the first left in L2.
template <class T, class Out, bool kLogs>
__global__ __maxnreg__(64) void from_output_in_chunks_kernel(
    int64_t first_block, const __grid_constant__ GradientProblem problem,
    const __grid_constant__ VectorPlan plan, Pass pass) {
  int64_t row = first_block + blockIdx.x;
  if (pass == Pass::kApply) row = plan.blocks - 1 - row;
  const int64_t chunk = take_digit(row, plan.chunks);
  const int warp = warp_index();

  await_previous_kernel();
  Operands<T, Out, kLogs> operands(problem, plan, row, chunk * warp_count() + warp);
  operands.fetch(pass == Pass::kMeasure);
  const float own = operands.sum();
  if (pass == Pass::kApply) {
    operands.write(problem.kept<float>(row).weight, slope_of(problem, row));
    if (const float sum = own + problem.kept<float>(row).weight; spoils_hidden(problem, sum)) {
      clear_hidden<Out>(problem, plan, row, chunk * warp_count() + warp, sum);
    }
    return;
  }
  __shared__ float sums[kWarpSize];
  if (lane_index() == 0) sums[warp] = own;
  __syncthreads();
  if (warp > 0) return;
  Totals<double, GradientSums> totals{.max = 0};
  totals.sums[FromOutput<kLogs>::kSum] =
      LaneScope().sum(lane_index() < warp_count() ? sums[lane_index()] : 0);
  if (lane_index() == 0) problem.chunks.at(row, chunk) = totals;
}

template <class T, class Out, bool kLogs>
void launch_with(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan,
                 Pass pass) {
  const Grid grid{
      .blocks = plan.blocks, .threads = plan.threads, .cluster = plan.slices, .dependent = true};
  if (plan.turns > 1) {
    launch(from_output_in_turns_kernel<T, Out, kLogs>, queue, grid, problem, plan);
  } else if (plan.chunks == 1) {
    launch(from_output_kernel<T, Out, kLogs>, queue, grid, problem, plan);
  } else {
    launch(from_output_in_chunks_kernel<T, Out, kLogs>, queue, grid, problem, plan, pass);
  }
}

}  // namespace

void launch_from_output(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan,
                        Pass pass) {
  const auto launcher_for = [&]<class T, class Out>(T /*element*/, Out /*of_gradient*/) {
    return problem.logs() ? launch_with<T, Out, true> : launch_with<T, Out, false>;
  };
  visit_narrow_dtype(problem.x_gradient.dtype, [&](auto out) {
    return problem.x.dtype == DType::kFloat32 ? launcher_for(float{}, out) : launcher_for(out, out);
  })(queue, problem, plan, pass);
}

}  // namespace softfuse::cuda
