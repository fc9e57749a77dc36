// The kernels of the steps in core/topk/ranked.h: a warp for some chunks, a block for a row or a
// slice of one, or a thread for a tiny row.
#pragma once

#include "core/product.h"
#include "cuda/topk/team.cuh"
#include "cuda/topk/tiny_team.cuh"

namespace softfuse::cuda {

inline constexpr int kChunkThreads = 128;
inline constexpr int kSliceThreads = 256;
// With fewer in all, the time is that of a warp's share, so the shares are smaller.
inline constexpr int64_t kManyChunks = 8192;

template <class Step>
concept Choosy = requires(const Step& step) { step.template wants<float>(0); };

template <class Step>
__global__ __launch_bounds__(kChunkThreads) void tiny_rows_kernel(
    int64_t first_block, const __grid_constant__ Step step) {
  const int64_t row = step.stripe.first + (first_block + blockIdx.x) * kChunkThreads + threadIdx.x;
  Team<float>::await_earlier_steps();
  if (row >= step.stripe.last) return;
  if constexpr (Choosy<Step>) {
    if (!step.template wants<float>(row)) return;
  }
  TinyTeam team(step, row);
  if constexpr (requires { step.solve(team); }) {
    step.solve(team);
  } else {
    step.solve(row, 0, step.template weigher<float>(row, OneValue{}), team.read(0), LoneTeam{});
  }
}

template <class Step>
bool try_on_tiny_rows(const Queue& queue, const Step& step) {
  if (step.length() == 0 || step.length() > TinyTeam::kLongestRow || !ranks_plainly(step))
    return false;
  const Grid grid{.blocks = ceil_div(step.stripe.size(), kChunkThreads),
                  .threads = kChunkThreads,
                  .dependent = true};
  launch(tiny_rows_kernel<Step>, queue, grid, step);
  return true;
}

template <class Step, class Real, int kChunks, bool kPlain>
__global__ __launch_bounds__(kChunkThreads) void chunks_kernel(int64_t first_block,
                                                               const __grid_constant__ Step step) {
  int64_t row = (first_block + blockIdx.x) * (kChunkThreads / kWarpSize) + warp_index();
  const int first = static_cast<int>(take_digit(row, ceil_div(step.chunks(), kChunks))) * kChunks;
  row += step.stripe.first;
  await_previous_kernel();
  let_next_kernel_start();  // Only now: it reads its arguments before it waits for this one.
  if (row >= step.stripe.last) return;

  const auto values =
      RankedValues<Real, kChunks>::template read<kPlain>(step, RowPlace(step, row), first);
  const auto weigher = step.template weigher<Real>(row, OneValue{});
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (first + i < step.chunks())
      step.solve(row, first + i, weigher, values.part(step, i, first + i), Lanes{});
  }
}

template <class Step, class Real>
__global__ __launch_bounds__(kMaxTopKThreads,
                             1) void rows_kernel(int64_t first_block,
                                                 const __grid_constant__ Step step) {
  Team<Real> team(step, step.stripe.first + first_block + blockIdx.x, {0, step.chunks()});
  step.solve(team);
}

// A step that `wants` only some rows has its chunks shared among many blocks. All rows
// get their first slice before any gets its last, which it may then no longer want.
template <class Step, class Real>
__global__ __launch_bounds__(kSliceThreads, sizeof(Real) == 4 ? 3 : 1) void slices_kernel(
    int64_t first_block, const __grid_constant__ Step step, int size) {
  int64_t slice = first_block + blockIdx.x;
  const int64_t row = step.stripe.first + take_digit(slice, step.stripe.size());
  Team<Real>::await_earlier_steps();
  if (!step.template wants<Real>(row)) return;
  Team<Real> team(step, row, overlap({0, step.chunks()}, tile_span(slice, size)));
  step.solve(team);
}

template <class Step>
void run_on_slices(const Queue& queue, const Step& step) {
  const int64_t chunks = step.stripe.size() * step.chunks();
  const int size = chunks < 8 * kManyChunks ? 32 : 64;
  const int slices = ceil_div(step.chunks(), size);
  const int warps = power_of_two_above(std::min(step.chunks(), kSliceThreads / kWarpSize));
  const Grid grid{
      .blocks = step.stripe.size() * slices, .threads = warps * kWarpSize, .dependent = true};
  launch(step.wide ? slices_kernel<Step, double> : slices_kernel<Step, float>, queue, grid, step,
         size);
}

// Not a lambda, whose template parameters nvcc 12.6 confuses with another's.
template <class Real, int kChunks, bool kPlain, class Step>
void launch_chunks(const Queue& queue, const Step& step) {
  const int64_t warps = step.stripe.size() * ceil_div(step.chunks(), kChunks);
  const Grid grid{.blocks = ceil_div(warps, kChunkThreads / kWarpSize),
                  .threads = kChunkThreads,
                  .dependent = true};
  launch(chunks_kernel<Step, Real, kChunks, kPlain>, queue, grid, step);
}

template <class Step>
void run_on_chunks(const Queue& queue, const Step& step) {
  if (try_on_tiny_rows(queue, step)) return;
  if (step.wide) {
    launch_chunks<double, 1, false>(queue, step);
  } else if constexpr (requires { Step::kHasOneChunk; }) {
    ranks_plainly(step) ? launch_chunks<float, 1, true>(queue, step)
                        : launch_chunks<float, 1, false>(queue, step);
  } else if (ranks_plainly(step) &&
             (size_of(step.x.dtype) == 4 || step.stripe.size() * step.chunks() < kManyChunks)) {
    launch_chunks<float, 2, true>(queue, step);
  } else if (ranks_plainly(step)) {
    launch_chunks<float, 4, true>(queue, step);
  } else {
    launch_chunks<float, 2, false>(queue, step);
  }
}

// Threads shorten a row's time, but each repeats its decisions. So many rows get few. In double,
// the order of a sum depends on them, so they depend on the row's length alone.
template <class Step>
void run_on_whole_rows(const Queue& queue, const Step& step) {
  const int64_t useful = int64_t{step.chunks()} * (Step::kReadsChunks ? kWarpSize : 1);
  const int64_t share =
      queue.limits().multiprocessors * int64_t{kMaxTopKThreads} / step.stripe.size();
  const int64_t fewest = Step::kReadsChunks ? 2 * kWarpSize : kWarpSize;
  const int64_t wanted = step.wide ? useful : std::min(useful, std::max(share / 2 + 1, fewest));
  const Grid grid{
      .blocks = step.stripe.size(),
      .threads = std::max(power_of_two_above(at_most(wanted, kMaxTopKThreads)), kWarpSize),
      .dependent = true};
  launch(step.wide ? rows_kernel<Step, double> : rows_kernel<Step, float>, queue, grid, step);
}

template <class Step>
void run_on_rows(const Queue& queue, const Step& step) {
  if (try_on_tiny_rows(queue, step)) return;
  if constexpr (Choosy<Step>) {
    run_on_slices(queue, step);
  } else {
    run_on_whole_rows(queue, step);
  }
}

}  // namespace softfuse::cuda
