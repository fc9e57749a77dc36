// The gradient of softmax or log_softmax from its result. The row and its upstream gradient wait in
// the registers of some lanes, a block or a cluster while one sum goes round: two reads, one write.
#include "cuda/gradient/kernels.h"
#include "cuda/gradient/segment.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/scopes.cuh"
#include "cuda/sm90/cluster.cuh"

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
        visible_(problem.masking.visible(problem.rows, row, problem.length())),
        gradient_offset_(problem.x_gradient.offset(problem.rows, row)),
        segment_(problem, plan, segment, gradient_offset_) {
    const int64_t result_offset = problem.x.offset(problem.rows, row);
    const int64_t upstream_offset = problem.upstream.offset(problem.rows, row);
#pragma unroll
    for (int step = 0; step < kLaneVectors; ++step) {
      const auto run = segment_.run(step).within(visible_);
      results_[step] = run.fetch(problem.x, result_offset);
      upstream_[step] = run.fetch(problem.upstream, upstream_offset);
    }
  }

  // Over the segment: of the upstream gradient, times the probability unless kLogs.
  [[nodiscard]] __device__ __forceinline__ float sum() {
    float sums[kWidth] = {};
#pragma unroll
    for (int step = 0; step < kLaneVectors; ++step) {
      float results[kWidth];
      float upstream[kWidth];
      silence_constants(step, results, upstream);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[i] = kLogs ? sums[i] + upstream[i] : fmaf(results[i], upstream[i], sums[i]);
      }
    }
    return segment_.total(sums);
  }

  __device__ __forceinline__ void write(const Coefficients<float>& with, float slope) const {
#pragma unroll
    for (int step = 0; step < kLaneVectors; ++step) {
      const auto run = segment_.run(step);
      if (run.is_empty()) continue;
      float results[kWidth];
      float gradients[kWidth];
      results_[step].unpack(results);
      upstream_[step].unpack(gradients);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        gradients[i] = kLogs ? fmaf(exp_below(results[i], 0.0F), with.weight, gradients[i])
                             : results[i] * (gradients[i] + with.weight);
        gradients[i] *= slope;
      }
      run.store(problem_.x_gradient, gradient_offset_, gradients);
    }
  }

 private:
  // Entries that are not held, or are constants of the result, come to add nothing to either pass.
  __device__ __forceinline__ void silence_constants(int step, float* results, float* upstream) {
    const auto run = segment_.run(step).within(visible_);
    const float constant = kLogs ? problem_.constant_entry<float>() : 0;
    results_[step].unpack(results);
    upstream_[step].unpack(upstream);
    run.hide(results, kLogs ? -kInfinity<float> : 0);
    run.hide(upstream, 0.0F);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) upstream[i] = results[i] == constant ? 0 : upstream[i];
    results_[step] = Vector<T>::pack(results);
    upstream_[step] = Vector<T>::pack(upstream);
  }

  const GradientProblem& problem_;
  Span visible_;
  int64_t gradient_offset_;
  Segment<T, Out> segment_;
  Vector<T> results_[kLaneVectors];
  Vector<T> upstream_[kLaneVectors];
};

// The row's sum, from that of each warp's segment. `own()` computes it.
template <class Own>
__device__ __forceinline__ float sum_of_segments(const VectorPlan& plan, int segment,
                                                 const Own& own) {
  __shared__ float sums[kFanIn];
  const auto count = static_cast<int>(plan.segments);
  if (plan.slices == 1) {
    const float sum = own();
    if (lane_index() == 0) sums[segment] = sum;
    __syncthreads();
  } else {
#if __CUDA_ARCH__ >= 900
    __shared__ std::uint64_t barrier;
    const sm90::Inbox inbox(&barrier, count * int{sizeof(float)});
    const float sum = own();
    if (segment < count && lane_index() < plan.slices)
      inbox.send(sum, sums + segment, lane_index());
    inbox.await_full();
#endif
  }
  float total = 0;
  for (int i = lane_index(); i < count; i += kWarpSize) total += sums[i];
  return LaneScope().sum(total);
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

  await_previous_kernel();
  Operands<T, Out, kLogs> operands(problem, plan, row, segment);
  Totals<float, GradientSums> totals{.max = 0};
  totals.sums[kLogs ? GradientSums::kUpstream : GradientSums::kDot] =
      plan.segments == 1 ? operands.sum()
                         : sum_of_segments(plan, segment, [&] { return operands.sum(); });
  const bool leads = segment == 0 && (lane_index() & (plan.lanes - 1)) == 0;
  operands.write(problem.from_totals<float>(row, totals, leads),
                 problem.scorer<float>(row).linear_slope());
}

template <class T, class Out>
void launch_with(const Queue& queue, const GradientProblem& problem, const VectorPlan& plan) {
  auto* kernel =
      problem.logs() ? from_output_kernel<T, Out, true> : from_output_kernel<T, Out, false>;
  const Grid grid{
      .blocks = plan.blocks, .threads = plan.threads, .cluster = plan.slices, .dependent = true};
  launch(kernel, queue, grid, problem, plan);
}

}  // namespace

void launch_from_output(const Queue& queue, const GradientProblem& problem,
                        const VectorPlan& plan) {
  visit_narrow_dtype(problem.x_gradient.dtype, [&]<class Out>(Out /*element*/) {
    if (problem.x.dtype == DType::kFloat32) {
      launch_with<float, Out>(queue, problem, plan);
    } else {
      launch_with<Out, Out>(queue, problem, plan);
    }
  });
}

}  // namespace softfuse::cuda
