// How the mainloops that use mma.sync's layout add up q's gradient. A tile's accumulator in global
// memory is in the order of the registers of a block with a warp for each 16 rows, so that a warp's
// access is whole lines.
#pragma once

#include "cuda/attention/backward_visits.cuh"
#include "cuda/attention/panels.cuh"
#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda {

// Neighbouring terms of a thread, which move as one.
template <class Real, int kCount>
struct alignas(kCount * sizeof(Real)) Terms {
  Real values[kCount];

  // atomicAdd would wait for the old values.
  __device__ __forceinline__ void add_to(Terms* sums) const {
    if constexpr (std::is_same_v<Real, double>) {
      atomicAdd(sums->values, values[0]);
    } else if constexpr (kCount == 1) {
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(sums)),
                   "f"(values[0])
                   : "memory");
    } else {
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(sums)),
          "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
          : "memory");
    }
  }
};

// One thread's share of a tile's accumulator, of which it has kCount neighbours at a time.
template <class Real, int kCount>
struct QueryTerms {
  Real* terms;
  int thread;
  int threads;
  int columns;

  // For an `acc` that begins at the `first` column.
  template <int kColumns>
  __device__ __forceinline__ void add(Accumulator<Real, kColumns>& acc, int first,
                                      bool overwrites) const {
    if (overwrites) {
      for_each(acc, first, [](const auto& own, auto* sums) { *sums = own; });
    } else {
      for_each(acc, first, [](const auto& own, auto* sums) { own.add_to(sums); });
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void add_to(Accumulator<Real, kColumns>& acc) const {
    Accumulator<Real, kColumns> more;  // All loads come first, so that they overlap.
    for_each(more, 0, [](auto& own, const auto* sums) { own = *sums; });
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) acc.values[i] += more.values[i];
  }

 private:
  template <int kColumns, class Visit>
  __device__ __forceinline__ void for_each(Accumulator<Real, kColumns>& acc, int first,
                                           const Visit& visit) const {
    using Own = Terms<Real, kCount>;
    Own* sums = in_global_memory(reinterpret_cast<Own*>(terms + first / 2 * threads)) + thread;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += kCount) {
      if (first + i / 8 * 16 >= columns) continue;
      Own own;
      memcpy(own.values, acc.values + i, sizeof own);
      visit(own, sums + i / kCount * threads);
      memcpy(acc.values + i, own.values, sizeof own);
    }
  }
};

// A block turns a tile's accumulators into q's gradient. `problem` has a work tile for each.
template <class Panel>
__global__ __launch_bounds__(
    PanelShape<Panel>::kGradientRows / kWarpRows *
    kWarpSize) void query_gradient_kernel(int64_t /*first_block*/,
                                          const __grid_constant__ AttentionGradientProblem problem,
                                          const __grid_constant__ BackwardPlan plan) {
  using Shape = PanelShape<Panel>;
  using Real = Arithmetic<typename Shape::Element>;
  const FoldWorkTile work_tile = problem.work_tile(blockIdx.x);
  const auto tile = static_cast<int>(work_tile.rows.first) / problem.tiling.rows;
  Accumulator<Real, Shape::kColumns> acc;
  const auto first = static_cast<int>(work_tile.columns.first);
  const auto add = [&](Real* terms) {
    QueryTerms<Real, Shape::kAddedAtOnce>{terms, static_cast<int>(threadIdx.x),
                                          static_cast<int>(blockDim.x),
                                          static_cast<int>(problem.depth()) - first}
        .add_to(acc);
  };
  for_each_copy<Real>(plan, static_cast<int>(work_tile.kept), tile, add, first / Shape::kColumns);
  store_warps_rows(work_tile.target, acc, Panel::in(dynamic_shared_memory()));
  check_query_gradients(problem, blockIdx.x, warps_first_row(), acc);
}

// `panel_bytes` is what that kernel's panel of q takes.
template <class Kernel>
void launch_query_gradient(Kernel kernel, const Queue& queue,
                           const AttentionGradientProblem& problem, const BackwardPlan& plan,
                           int panel_bytes) {
  if (!problem.wants_queries()) return;
  const Tiling& tiling = problem.tiling;
  const auto pieces = query_pieces(problem, tiling.rows, tiling.columns);
  const Grid grid{.blocks = pieces.work_tiles(),
                  .threads = tiling.rows / kWarpRows * kWarpSize,
                  .shared_bytes = panel_bytes};
  launch(kernel, queue, grid, pieces, plan);
}

}  // namespace softfuse::cuda
