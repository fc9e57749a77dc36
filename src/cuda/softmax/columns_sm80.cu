// The states of rows that lie side by side in memory.
#include "cuda/common/launch.cuh"
#include "cuda/softmax/columns.cuh"
#include "cuda/softmax/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int kSteps = 8;

__device__ __forceinline__ void absorb(State<float>& state, float (&scores)[kSteps]) {
  float max = state.max;
#pragma unroll
  for (const float score : scores) max = max_or_nan(max, score);
#pragma unroll
  for (float& score : scores) score = exp_below(score, shift_for(max));
  state = {.max = max, .sum = rescaled(state, max) + pairwise_sum<kSteps>(scores)};
}

// `chunks` is null if rows have only one.
template <class T, bool kLeavesOut>
__global__ __launch_bounds__(kColumnThreads, 3) void column_states_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ ColumnPlan plan, State<float>* chunks) {
  using Word = typename Columns<T>::Word;
  constexpr int kWidth = kVector<T>;
  constexpr int kPerWord = Columns<T>::kPerWord;
  const Columns<T> columns(problem, problem.x, plan, first_block + blockIdx.x);
  auto cursor = columns.cursor(problem.x);
  await_previous_kernel();

  State<float> states[kWidth];
  std::uint64_t left_out = 0;  // For each slot, a byte with the place among this thread's entries.
#pragma unroll
  for (int slot = 0; slot < kWidth; ++slot) {
    states[slot] = State<float>::empty();
    if (!kLeavesOut) continue;
    const int entry = problem.left_out_among(columns.first_row() + columns.row_of(slot),
                                             columns.entry(0), columns.count() * plan.parts);
    const int place = (entry & (plan.parts - 1)) == 0 ? entry >> (__ffs(plan.parts) - 1) : -1;
    left_out |= std::uint64_t{static_cast<std::uint8_t>(place)} << 8 * slot;
  }
  const float nothing[] = {-kInfinity<float>, -kInfinity<float>};
  const std::uint32_t hidden = Word::pack(nothing).words[0];
#pragma unroll 1
  for (int done = 0; done < columns.count(); done += kSteps) {
    Vector<T> x[kSteps];
#pragma unroll
    for (Vector<T>& vector : x) vector = {{hidden, hidden, hidden, hidden}};
    columns.fetch(cursor, done, x);
#pragma unroll
    for (int slot = 0; slot < kWidth; ++slot) {
      const int left_step = static_cast<std::uint8_t>(left_out >> 8 * slot) - done;
      float scores[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        float values[kPerWord];
        Word{{x[step].words[slot / kPerWord]}}.unpack(values);
        scores[step] =
            kLeavesOut && step == left_step ? -kInfinity<float> : values[slot % kPerWord];
      }
      absorb(states[slot], scores);
    }
  }

  alignas(kVectorBytes) __shared__ State<float> of_parts[kColumnThreads * kWidth];
#pragma unroll
  for (int slot = 0; slot < kWidth; ++slot) of_parts[threadIdx.x * kWidth + slot] = states[slot];
  __syncthreads();
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x); row < columns.rows(); row += kColumnThreads) {
    const State<float> state = merge<float>(
        ThreadScope{}, plan.parts, [&](int part) { return of_parts[columns.place_of(row, part)]; });
    if (chunks == nullptr) {
      problem.write_result(columns.first_row() + row, state);
    } else {
      chunks[(columns.first_row() + row) * plan.chunks + columns.chunk()] = state;
    }
  }
}

}  // namespace

void launch_column_states(const RowLaunch& call, const ColumnPlan& plan) {
  const auto kernel = visit_narrow_dtype(call.problem.x.dtype, [&]<class T>(T /*element*/) {
    return call.problem.left_out.present() ? column_states_kernel<T, true>
                                           : column_states_kernel<T, false>;
  });
  const Grid grid{.blocks = plan.blocks, .threads = kColumnThreads, .dependent = true};
  run_stages<float>(call, plan.chunks, [&](Stage /*stage*/, State<float>* chunks) {
    launch(kernel, call.queue, grid, call.problem, plan, chunks);
  });
}

}  // namespace softfuse::cuda
