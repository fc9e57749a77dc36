// A warp computes the spoiled ones of its rows again, and overwrites them: see
// core/attention/repair.h.
#pragma once

#include "core/attention/repair.h"
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {

struct WholeWarp : LaneScope {
  static constexpr int kLanes = kWarpSize;
  static constexpr int kColumns = 4;

  __device__ WholeWarp() : LaneScope(kWarpSize) {}

  __device__ static int lane() { return lane_index(); }
  template <class T>
  __device__ static T from(T value, int lane) {
    return __shfl_sync(~0U, value, lane);
  }
};

// A bit for each of the warp's rows whose accumulator may not be finite. One multiply-add tests two
// of them, so those beyond the square root of the largest number count too.
template <class Real, int kColumns>
__device__ __forceinline__ unsigned spoiled_rows(const Accumulator<Real, kColumns>& acc) {
  Real probes[2] = {};
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 2) {
    probes[i / 2 % 2] = fma(acc.values[i], acc.values[i + 1], probes[i / 2 % 2]);
  }
  if (all_in_warp(isfinite(probes[0] + probes[1]))) return 0;
  const auto bit = [&](int half) {
    return (isfinite(probes[half]) ? 0U : 1U) << row_in_warp(half);
  };
  return __reduce_or_sync(~0U, bit(0) | bit(1));
}

__device__ inline void write_element(const MatrixView& target, int row, int64_t column,
                                     double value) {
  visit_dtype<double>(target.dtype, [&]<class Out>(Out /*element*/) {
    reinterpret_cast<Out*>(target.data)[row * target.row_step + column * target.column_step] =
        narrow<Out>(value);
  });
}

// Calls `repair(row, write)` for each of the `spoiled` rows of `target`, counted from `first`.
template <class Repair>
__device__ __forceinline__ void overwrite_rows(const MatrixView& target, int first,
                                               unsigned spoiled, const Repair& repair) {
  __syncwarp();  // Other lanes have written these elements.
#pragma unroll 1
  for (; spoiled != 0; spoiled &= spoiled - 1) {
    const int row = first + __ffs(spoiled) - 1;
    if (row >= target.rows) return;
    repair(row, [&](int64_t column, double value) { write_element(target, row, column, value); });
  }
}

// These two are not inlined, so that they cost a kernel's loops no registers. The warp's rows begin
// `first` into the work tile's.
template <class Real, class Problem>
__device__ __noinline__ void repair_results(const Problem& problem, MatmulWorkTile work_tile,
                                            int first, unsigned spoiled) {
  const Span keys = problem.keys_for(
      work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows), problem.tiling.keys);
  overwrite_rows(
      problem.template target<Real>(work_tile), first, spoiled, [&](int row, auto write) {
        repair_result<Real, WholeWarp>(problem, work_tile, work_tile.rows.first + row, keys, write);
      });
}

template <class Real>
__device__ __noinline__ void repair_query_gradients(const AttentionGradientProblem& problem,
                                                    int64_t index, int first, unsigned spoiled) {
  const FoldWorkTile work_tile = problem.work_tile(index);
  overwrite_rows(work_tile.target, first, spoiled, [&](int row, auto write) {
    repair_query_gradient<Real, WholeWarp>(problem, work_tile, work_tile.rows.first + row, write);
  });
}

// After a warp has stored its `acc` of the work tile with this `index`.
template <class Real, int kColumns>
__device__ __forceinline__ void check_query_gradients(const AttentionGradientProblem& problem,
                                                      int64_t index, int first,
                                                      Accumulator<Real, kColumns>& acc) {
  if (!problem.may_meet_hidden_keys()) return;
  const unsigned spoiled = spoiled_rows(acc);
  if (spoiled != 0) repair_query_gradients<Real>(problem, index, first, spoiled);
}

}  // namespace softfuse::cuda
