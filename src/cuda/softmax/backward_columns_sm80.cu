// Gradients of rows that lie side by side in memory. A short chunk's second reading finds it in
// cache.
#include "cuda/common/launch.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/softmax/columns.cuh"
#include "cuda/softmax/plain_gradient.cuh"

namespace softfuse::cuda {
namespace {

// A thread's vectors of x and of the upstream gradient, as many as it has in flight.
template <class T, class Formula>
class Operands {
 public:
  static constexpr int kSteps = 4;

  __device__ Operands(const GradientProblem& problem, const Columns<T>& columns)
      : columns_(columns), of_x_(columns.cursor(problem.x)) {
    if (Formula::kSums) of_upstream_ = columns.cursor(problem.upstream);
  }

  __device__ __forceinline__ void fetch(int done, bool needs_x = true) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) x_[step] = upstream_[step] = {};
    if (needs_x) columns_.fetch(of_x_, done, x_);
    if (Formula::kSums) columns_.fetch(of_upstream_, done, upstream_);
  }

  // Replaces x. `function_for(slot)` gives a function of the step, x and the upstream gradient.
  template <class FunctionFor>
  __device__ __forceinline__ const auto& map(const FunctionFor& function_for) {
    using Word = typename Columns<T>::Word;
    constexpr int kPerWord = Columns<T>::kPerWord;
#pragma unroll
    for (int word = 0; word < Vector<T>::kWords; ++word) {
      float values[kSteps][kPerWord];
      float upstream[kSteps][kPerWord];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        Word{{x_[step].words[word]}}.unpack(values[step]);
        Word{{upstream_[step].words[word]}}.unpack(upstream[step]);
      }
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        const auto function = function_for(word * kPerWord + i);
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          values[step][i] = function(step, values[step][i], upstream[step][i]);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        x_[step].words[word] = Word::pack(values[step]).words[0];
    }
    return x_;
  }

 private:
  const Columns<T>& columns_;
  typename Columns<T>::Cursor of_x_;
  typename Columns<T>::Cursor of_upstream_{};
  Vector<T> x_[kSteps];
  Vector<T> upstream_[kSteps];
};

// Calls `deliver(row, sum)` for each row of the tile.
template <class T, class Formula, class Deliver>
__device__ __forceinline__ void add_up(const GradientProblem& problem, const ColumnPlan& plan,
                                       const Columns<T>& columns, const Deliver& deliver) {
  constexpr int kWidth = kVector<T>;
  float own[kWidth] = {};
  Operands<T, Formula> operands(problem, columns);
#pragma unroll 1
  for (int done = 0; done < columns.count(); done += operands.kSteps) {
    operands.fetch(done, Formula::kSum == GradientSums::kDot);
    operands.map([&](int slot) {
      return [&sum = own[slot]](int /*step*/, float x, float upstream) {
        return sum = Formula::add_term(sum, x, upstream);
      };
    });
  }
  alignas(kVectorBytes) __shared__ float sums[kColumnThreads * kWidth];
  store_aligned<kWidth>(sums + threadIdx.x * kWidth, own);
  __syncthreads();
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x); row < columns.rows(); row += kColumnThreads) {
    float sum = 0;
#pragma unroll 4
    for (int part = 0; part < plan.parts; ++part) sum += sums[columns.place_of(row, part)];
    deliver(row, sum);
  }
}

template <class T, class Formula, class FormulaOf>
__device__ __forceinline__ void apply(const GradientProblem& problem, const Columns<T>& columns,
                                      const FormulaOf& formula_of) {
  Operands<T, Formula> operands(problem, columns);
  auto target = columns.cursor(problem.x_gradient);
#pragma unroll 1
  for (int done = 0; done < columns.count(); done += operands.kSteps) {
    operands.fetch(done);
    columns.store(target, done, operands.map([&](int slot) {
      return [&, formula = formula_of(slot)](int step, float x, float upstream) {
        return formula.at(columns.entry(done + step), x, upstream);
      };
    }));
  }
}

template <class T, class Formula>
__global__ __launch_bounds__(kColumnThreads, 3) void column_gradient_kernel(
    int64_t first_block, const __grid_constant__ GradientProblem problem,
    const __grid_constant__ ColumnPlan plan, Pass pass) {
  constexpr int kWidth = kVector<T>;
  // Backwards, to start with what the previous pass left in L2.
  const int64_t block = first_block + blockIdx.x;
  const Columns<T> columns(problem, problem.x_gradient, plan,
                           pass == Pass::kMeasure ? block : plan.blocks - 1 - block);
  await_previous_kernel();
  if constexpr (!Formula::kSums) {
    const Coefficients<float>* found = find_coefficients<kWidth>(
        problem, columns.first_row(), columns.rows(), dynamic_shared_memory());
    apply<T, Formula>(problem, columns, [&](int slot) {
      return Formula{found[spaced<kWidth>(columns.row_of(slot))]};
    });
  } else {
    auto* of_tile = reinterpret_cast<float*>(dynamic_shared_memory());
    if (pass == Pass::kApply) {
#pragma unroll 1
      for (int row = static_cast<int>(threadIdx.x); row < columns.rows(); row += kColumnThreads)
        of_tile[row] = problem.kept<float>(columns.first_row() + row).weight;
    } else {
      add_up<T, Formula>(problem, plan, columns, [&](int row, float sum) {
        Totals<double, GradientSums> totals{.max = 0};
        totals.sums[Formula::kSum] = sum;
        if (pass == Pass::kMeasure)
          problem.chunks.at(columns.first_row() + row, columns.chunk()) = totals;
        of_tile[row] = -sum;
      });
    }
    if (pass == Pass::kMeasure) return;
    __syncthreads();
    float weights[kWidth];
#pragma unroll
    for (int slot = 0; slot < kWidth; ++slot) weights[slot] = of_tile[columns.row_of(slot)];
    apply<T, Formula>(problem, columns, [&](int slot) {
      return Formula{weights[slot], problem.narrow_scorer.linear_slope()};
    });
  }
}

}  // namespace

void launch_row_reduction(const Queue& queue, const GradientProblem& problem,
                          const ColumnPlan& plan, Pass pass) {
  // Neighbouring tiles share the sectors at their edges. Blocks that are soon done keep in step, so
  // L2 has both halves before it writes one back.
  const bool only_writes = plan.chunks > 1 && pass != Pass::kMeasure;
  const ColumnPlan own =
      only_writes ? plan.cut(problem.length(), problem.from_output ? 8 : 32) : plan;
  const auto kernel = plain_kernel(problem, []<class T, class Formula>(T, Formula) {
    return column_gradient_kernel<T, Formula>;
  });
  const Grid grid{.blocks = own.blocks,
                  .threads = kColumnThreads,
                  .shared_bytes = problem.from_output
                                      ? own.rows * int{sizeof(float)}
                                      : coefficient_bytes(problem, own.rows + own.lanes),
                  .dependent = true};
  launch(kernel, queue, grid, problem, own, pass);
}

}  // namespace softfuse::cuda
