// Writes a strip of rows in a 16-bit forward kernel. A short work tile spends much of its time
// here, so the usual case is a few straight instructions, on addresses that have been found ahead.
#pragma once

#include "cuda/attention/softmax_rows.cuh"
#include "cuda/common/lines.cuh"

namespace softfuse::cuda {

// What the host knows about the states and factors of all rows.
struct UsualRows {
  bool are_all;  // They are final, evenly spaced, and have no sink and no scale.
  float scale;   // Dropout's. A conversion from double would wait for the tensor cores.
  float of_empty;

  template <class Problem>
  explicit UsualRows(const Problem& problem)
      : are_all(problem.parts == 1 && problem.height() == problem.queries &&
                !problem.sinks.present()),
        scale(problem.factor_for(1.0F)),
        of_empty(problem.factor_for(0.0F)) {
    if constexpr (kIsPaged<Problem>) are_all &= !problem.v_scale.changes();
  }
};

// Where a work tile's results go.
struct StripTargets {
  static constexpr int kMostStrips = 12;

  MatrixView of_strips[kMostStrips];
  float* states[2];  // The first row's max and sum, if they are wanted.
  bool has_spoiled_row;

  // For a whole warp.
  __device__ __forceinline__ void find(const AttentionProblem& problem,
                                       const MatmulWorkTile& work_tile) {
    const int lane = lane_index();
    if (lane < kMostStrips) {
      of_strips[lane] =
          problem.target<float>(work_tile).cut(tile_span(lane, kWarpRows), work_tile.columns);
    }
    if (lane >= 2 || !problem.state.present()) return;
    const int64_t first = work_tile.matrix * problem.height() + work_tile.rows.first;
    states[lane] =
        (lane == 0 ? problem.state.max : problem.state.sum).at<float>(problem.rows, first);
  }
};

// For any row. Returns its factor, as MatmulProblem::finish() does.
template <class Problem>
__device__ __noinline__ float finish_row(const Problem& problem, const MatmulWorkTile& work_tile,
                                         int64_t row, RunningState<float> running, bool leads) {
  row = min(row, problem.height() - 1);
  float rescale = 1;
  if (problem.ends_with_sink(work_tile)) {
    rescale =
        running.add_sink(problem.template sink<float>(work_tile.matrix * problem.height() + row));
  }
  // The state would otherwise be rescaled in double.
  rescale *= running.measure_from_max();
  return rescale * problem.finish(work_tile, row, running, leads);
}

template <class T, bool kHasStmatrix = true, int kSize, class Problem, class Rows>
__device__ __forceinline__ void finish_strip(const Problem& problem, const UsualRows& usual,
                                             const MatmulWorkTile& work_tile,
                                             const StripTargets& targets, int strip,
                                             const Rows& rows, Accumulator<float, kSize>& acc,
                                             std::byte* spare) {
  const MatrixView target = targets.of_strips[strip];
  const int first = strip * kWarpRows;
  const auto finish_own_row = [&](int half, bool leads) {
    RunningState<float> own = rows.state(half);
    const int row = first + row_in_warp(half);
    if (!usual.are_all || targets.has_spoiled_row) [[unlikely]] {
      return finish_row(problem, work_tile, work_tile.rows.first + row, own, leads);
    }
    const float rescale = own.measure_from_max();
    const State<float> state = State<float>::from(own.max, own.sum);
    if (leads && problem.state.present()) {
      in_global_memory(targets.states[0])[row * problem.state.max.strides.step[0]] = state.max;
      in_global_memory(targets.states[1])[row * problem.state.sum.strides.step[0]] = state.sum;
    }
    return rescale * (own.sum == 0 ? usual.of_empty : usual.scale * reciprocal(own.sum));
  };
  finish_rows(problem, work_tile, target, first, acc, finish_own_row,
              [&] { store_by_lines<T, kHasStmatrix>(target, acc, spare); });
}

}  // namespace softfuse::cuda
