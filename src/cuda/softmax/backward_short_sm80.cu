// Gradients of short rows that would fill vectors badly. As in the forward pass, a block copies a
// tile of whole rows through shared memory, so that global memory sees only wide accesses.
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/softmax/plain_gradient.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kCopySteps = 2;

template <class T>
struct RowArrays {
  const T* x;
  const T* upstream;
  T* gradient;
};

// A lane takes every `lanes`th entry. With a length of 0, it only joins in.
template <class Formula, class T>
__device__ __forceinline__ void solve(const GradientProblem& problem,
                                      const Coefficients<float>* found, int length, int lanes,
                                      const RowArrays<T>& arrays) {
  const int first = static_cast<int>(threadIdx.x) & (lanes - 1);
  Formula formula;
  if constexpr (Formula::kSums) {
    float sum = 0;
#pragma unroll 4
    for (int i = first; i < length; i += lanes) {
      sum = Formula::add_term(sum, widen(arrays.x[i]), widen(arrays.upstream[i]));
    }
    formula = {-LaneScope(lanes).sum(sum), problem.narrow_scorer.linear_slope()};
  } else {
    formula = {*found};
  }
#pragma unroll 4
  for (int i = first; i < length; i += lanes) {
    const float upstream = Formula::kSums ? widen(arrays.upstream[i]) : 0;
    arrays.gradient[i] = narrow<T>(formula.at(i, widen(arrays.x[i]), upstream));
  }
}

template <class T, class Formula>
__global__ __launch_bounds__(kTiledThreads) void short_gradient_kernel(
    int64_t first_block, const __grid_constant__ GradientProblem problem,
    const __grid_constant__ ShortRowPlan plan) {
  const int length = static_cast<int>(problem.length());
  const int64_t first_row = (first_block + blockIdx.x) * plan.rows;
  const int rows = static_cast<int>(min(int64_t{plan.rows}, problem.rows.count - first_row));
  const int warp = warp_index();
  std::byte* of_gradient = dynamic_shared_memory();
  std::byte* of_x = of_gradient + plan.room_bytes;
  std::byte* of_upstream = of_x + plan.room_bytes;  // Or of the coefficients.
  const auto find = [&] {
    return Formula::kSums ? nullptr : find_coefficients(problem, first_row, rows, of_upstream);
  };
  const auto for_each_row = [&](const Coefficients<float>* found, const auto& arrays_of) {
    const int first = first_row_of_thread(plan.lanes, plan.spacing, warp);
#pragma unroll 1
    for (int pass = 0; pass < rows; pass += kTiledThreads >> (__ffs(plan.lanes) - 1)) {
      const int row = pass + first;
      const int own = min(row, rows - 1);
      solve<Formula>(problem, found + own, row < rows ? length : 0, plan.lanes, arrays_of(own));
    }
  };
  const auto in_memory = [&](int row) {
    const auto at = [&](const Matrix& array) { return array.at<T>(problem.rows, first_row + row); };
    return RowArrays<T>{at(problem.x), at(problem.upstream), at(problem.x_gradient)};
  };
  const RowArrays<T> tile = in_memory(0);
  await_previous_kernel();
  let_next_kernel_start();
  if (!plan.staged) {
    for_each_row(find(), in_memory);
    return;
  }

  stage_in<kCopySteps>(of_x, tile.x, rows * length, problem.x.end, warp, warp_count());
  if (Formula::kSums) {
    stage_in<kCopySteps>(of_upstream, tile.upstream, rows * length, problem.upstream.end, warp,
                         warp_count());
  }
  commit_staged();
  const Coefficients<float>* found = find();
  await_staged();
  __syncthreads();
  for_each_row(found, [&](int row) {
    return RowArrays<T>{staged_at(of_x, tile.x) + row * length,
                        staged_at(of_upstream, tile.upstream) + row * length,
                        staged_at(of_gradient, tile.gradient) + row * length};
  });
  __syncthreads();
  stage_out<kCopySteps>(tile.gradient, of_gradient, rows * length, warp);
}

}  // namespace

void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                          const ShortRowPlan& plan, Pass /*whole*/) {
  const Grid grid{.blocks = ceil_div(problem.rows.count, plan.rows),
                  .threads = kTiledThreads,
                  .shared_bytes = (problem.from_output ? 3 : 2) * plan.room_bytes +
                                  coefficient_bytes(problem, plan.rows),
                  .dependent = true};
  const auto kernel = plain_kernel(problem, []<class T, class Formula>(T, Formula) {
    return short_gradient_kernel<T, Formula>;
  });
  launch(kernel, queue, grid, problem, plan);
}

}  // namespace softfuse::cuda
