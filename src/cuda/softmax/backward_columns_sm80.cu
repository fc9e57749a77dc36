// Gradients of rows that lie side by side in memory. A block has a chunk of some neighbouring rows,
// and a warp's lanes have different ones. A short chunk's second reading finds it in cache.
#include "core/product.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/softmax/plain_gradient.cuh"

namespace softfuse::cuda {
namespace {

// One entry of each of a thread's rows.
template <class T, int kWidth>
struct Across {
  std::conditional_t<kWidth == 1, T, Packed<T, kVector<T>>> bits{};

  __device__ void load(const T* at) { bits = *reinterpret_cast<const decltype(bits)*>(at); }
  __device__ void unpack(float* values) const {
    if constexpr (kWidth == 1) {
      values[0] = widen(bits);
    } else {
      bits.unpack(values);
    }
  }
  __device__ static void store(T* at, const float* values) {
    if constexpr (kWidth == 1) {
      *at = narrow<T>(values[0]);
    } else {
      store_vector(at, values);
    }
  }
};

// A thread's rows, and every `parts`th entry of the block's chunk.
template <class T, int kWidth, bool kHasUpstream>
class Columns {
 public:
  __device__ Columns(const GradientProblem& problem, const ColumnPlan& plan, int64_t block)
      : problem_(problem), plan_(plan) {
    const int64_t within = take_digit(block, plan.tiles) * plan.lanes * kWidth;
    chunk_ = take_digit(block, problem.chunks.per_row);
    first_row_ = block * problem.rows.size[0] + within;
    rows_ = static_cast<int>(clamped(problem.rows.size[0] - within, 0, plan.lanes * kWidth));
    const Span span = problem.chunks.span_of(chunk_, problem.length());
    first_ = span.first + part();
    count_ = has_rows() ? ceil_div(static_cast<int>(span.size()) - part(), plan.parts) : 0;
  }

  [[nodiscard]] __device__ int64_t chunk() const { return chunk_; }
  [[nodiscard]] __device__ int64_t first_row() const { return first_row_; }
  [[nodiscard]] __device__ int rows() const { return rows_; }
  [[nodiscard]] __device__ int own_row() const {
    return static_cast<int>(threadIdx.x & (plan_.lanes - 1)) * kWidth;
  }
  [[nodiscard]] __device__ bool has_rows() const { return own_row() < rows_; }

  // Calls `visit(entry, x, upstream, gradient's address)`, with several entries' loads in flight.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    constexpr int kSteps = column_steps(kWidth);
    const auto step_of = [&](const Matrix& array) { return plan_.parts * array.entries.step[0]; };
    const T* x = start_of(problem_.x);
    const T* upstream = start_of(problem_.upstream);
    T* gradient = start_of(problem_.x_gradient);
#pragma unroll 1
    for (int done = 0; done < count_; done += kSteps) {
      Across<T, kWidth> loaded[kSteps][2];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (done + i < count_) loaded[i][0].load(x);
        if (done + i < count_ && kHasUpstream) loaded[i][1].load(upstream);
        x += step_of(problem_.x);
        upstream += step_of(problem_.upstream);
      }
#pragma unroll
      for (int i = 0; i < kSteps; ++i, gradient += step_of(problem_.x_gradient)) {
        float values[2][kWidth];
        loaded[i][0].unpack(values[0]);
        loaded[i][1].unpack(values[1]);
        if (done + i < count_)
          visit(first_ + (done + i) * plan_.parts, values[0], values[1], gradient);
      }
    }
  }

 private:
  [[nodiscard]] __device__ int part() const {
    return static_cast<int>(threadIdx.x >> (__ffs(plan_.lanes) - 1));
  }
  [[nodiscard]] __device__ T* start_of(const Matrix& array) const {
    return in_global_memory(array.at<T>(problem_.rows, first_row_)) + own_row() +
           first_ * array.entries.step[0];
  }

  const GradientProblem& problem_;
  const ColumnPlan& plan_;
  int64_t chunk_;
  int64_t first_row_;
  int rows_;
  int64_t first_;
  int count_;
};

// Leaves the sum of each of the block's rows at its index in `sums`.
template <class Formula, class T, int kWidth>
__device__ __forceinline__ void add_up(const Columns<T, kWidth, true>& columns,
                                       const ColumnPlan& plan, float* sums) {
  float own[kWidth] = {};
  columns.for_each([&](int64_t /*entry*/, const float* x, const float* upstream, T* /*gradient*/) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) own[i] = Formula::add_term(own[i], x[i], upstream[i]);
  });
  store_aligned<kWidth>(sums + threadIdx.x * kWidth, own);
  __syncthreads();
  for (int row = static_cast<int>(threadIdx.x); row < columns.rows(); row += kColumnThreads) {
    float sum = sums[row];
    for (int part = 1; part < plan.parts; ++part) sum += sums[part * plan.lanes * kWidth + row];
    sums[row] = sum;
  }
  __syncthreads();
}

template <class T, int kWidth, class Formula>
__global__ __launch_bounds__(kColumnThreads, 4) void column_gradient_kernel(
    int64_t first_block, const __grid_constant__ GradientProblem problem,
    const __grid_constant__ ColumnPlan plan, Pass pass) {
  const Columns<T, kWidth, Formula::kSums> columns(problem, plan, first_block + blockIdx.x);
  await_previous_kernel();
  alignas(kVectorBytes) __shared__ float sums[kColumnThreads * kWidth];
  if constexpr (Formula::kSums) {
    if (pass != Pass::kApply) add_up<Formula>(columns, plan, sums);
    if (pass == Pass::kMeasure) {
      for (int row = static_cast<int>(threadIdx.x); row < columns.rows(); row += kColumnThreads) {
        Totals<double, GradientSums> totals{.max = 0};
        totals.sums[Formula::kSum] = sums[row];
        problem.chunks.at(columns.first_row() + row, columns.chunk()) = totals;
      }
      return;
    }
  }
  const Coefficients<float>* found = nullptr;
  if constexpr (!Formula::kSums) {
    found =
        find_coefficients(problem, columns.first_row(), columns.rows(), dynamic_shared_memory());
  }
  if (!columns.has_rows()) return;

  Formula formulas[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int row = columns.own_row() + i;
    if constexpr (Formula::kSums) {
      const auto kept = [&] { return problem.kept<float>(columns.first_row() + row).weight; };
      formulas[i] = {pass == Pass::kApply ? kept() : -sums[row],
                     problem.narrow_scorer.linear_slope()};
    } else {
      formulas[i] = {found[row]};
    }
  }
  columns.for_each([&](int64_t entry, const float* x, const float* upstream, T* gradient) {
    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = formulas[i].at(entry, x[i], upstream[i]);
    Across<T, kWidth>::store(gradient, values);
  });
}

}  // namespace

void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                          const ColumnPlan& plan, Pass pass) {
  const auto kernel = plain_kernel(problem, [&]<class T, class Formula>(T, Formula) {
    if constexpr (Formula::kSums) {
      if (plan.width > 1) return column_gradient_kernel<T, kVector<T>, Formula>;
    }
    return column_gradient_kernel<T, 1, Formula>;
  });
  const int64_t lines = problem.rows.count / problem.rows.size[0];
  const Grid grid{.blocks = lines * problem.chunks.per_row * plan.tiles,
                  .threads = kColumnThreads,
                  .shared_bytes = coefficient_bytes(problem, plan.lanes),
                  .dependent = true};
  launch(kernel, queue, grid, problem, plan, pass);
}

}  // namespace softfuse::cuda
