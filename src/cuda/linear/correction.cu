// The second pass over rows of several leaves. One kernel turns each leaf's max into its
// correction, and another applies those to the results in place.
#include "cuda/linear/kernels.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/run.cuh"
#include "cuda/primitives/scopes.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 256;

// For the thread that has `place` among the `threads` of the scope.
template <class Real, class Scope>
__device__ void find_corrections(const LinearProblem& problem, int64_t row, const Scope& scope,
                                 int place, int threads) {
  State<Real>* states = problem.states_of<Real>(row) + place;
  const auto count = static_cast<int>(ceil_div(problem.logits.leaves - place, threads));
  const auto state_at = [&](int i) -> State<Real>& { return states[int64_t{i} * threads]; };
  const Normaliser<double> whole = problem.normaliser(
      merge<double>(scope, count, [&](int i) { return in_double(state_at(i)); }));
  for (int i = 0; i < count; ++i)
    state_at(i).max = static_cast<Real>(problem.correction<double>(state_at(i).max, whole));
}

template <class Real>
__global__ void few_leaves_kernel(int64_t first_block,
                                  const __grid_constant__ LinearProblem problem) {
  const int64_t row = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  if (row < problem.rows.count) find_corrections<Real>(problem, row, ThreadScope{}, 0, 1);
}

template <class Real>
__global__ void many_leaves_kernel(int64_t first_block,
                                   const __grid_constant__ LinearProblem problem) {
  find_corrections<Real>(problem, first_block + blockIdx.x, ColumnScope<double>(1),
                         static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x));
}

// A thread has one run. Runs start at aligned addresses, so the first may start before its row, and
// any may reach into a second leaf.
template <class Real>
__global__ __launch_bounds__(kThreads) void correct_kernel(
    int64_t first_block, const __grid_constant__ LinearProblem problem, int64_t runs_per_row) {
  __builtin_assume(problem.entries.rank == 1);
  int64_t row = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  const int64_t place = take_digit(row, runs_per_row);
  if (row >= problem.rows.count) return;
  const Matrix& out = problem.out;
  const int64_t offset = out.offset(problem.rows, row);
  const int bytes = size_of(out.dtype);
  const int64_t first =
      place * kRunSize - (phase_of(out.data + offset * bytes) >> (__ffs(bytes) - 1));
  const Run run = Run(problem.entries, first, kRunSize).within({0, problem.length()});
  if (run.is_empty()) return;

  Real values[kRunSize];
  run.load(out, offset, values);
  const int leaf_bits = __ffs(problem.logits.tiling.columns) - 1;
  const int64_t last_leaf = min(first + kRunSize - 1, problem.length() - 1) >> leaf_bits;
  const auto earlier = static_cast<int>((last_leaf << leaf_bits) - first);
  const State<Real>* states = problem.states_of<Real>(row) + last_leaf;
  const Real of_last = states[0].max;
  const Real of_first = earlier > 0 && last_leaf > 0 ? states[-1].max : of_last;
#pragma unroll
  for (int i = 0; i < kRunSize; ++i)
    values[i] = problem.corrected(values[i], i < earlier ? of_first : of_last);
  run.store(out, offset, values);
}

template <class Real>
void launch_both(const Queue& queue, const LinearProblem& problem) {
  constexpr int kFewLeaves = 16;
  const int64_t rows = problem.rows.count;
  if (const int64_t leaves = problem.logits.leaves; leaves <= kFewLeaves) {
    launch(few_leaves_kernel<Real>, queue, {ceil_div(rows, kThreads), kThreads}, problem);
  } else {
    launch(many_leaves_kernel<Real>, queue, {rows, round_up(at_most(leaves, kThreads), kWarpSize)},
           problem);
  }
  const int64_t runs = ceil_div(problem.length() + kRunSize - 1, kRunSize);
  launch(correct_kernel<Real>, queue, {ceil_div(rows * runs, kThreads), kThreads}, problem, runs);
}

}  // namespace

void launch_correction(const Queue& queue, const LinearProblem& problem) {
  (problem.wide ? launch_both<double> : launch_both<float>)(queue, problem);
}

}  // namespace softfuse::cuda
