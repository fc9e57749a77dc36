// Square tiles turn round in shared memory. They move element by element, so any address serves.
#include "cuda/common/transpose.h"

#include "cuda/common/launch.cuh"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;
constexpr int kLines = kThreads / kSide;  // That the block moves at once.

template <class Bits>
__global__ __launch_bounds__(kThreads) void transpose_kernel(
    int64_t first_block, const __grid_constant__ Transposition map) {
  // Lines an odd number of words apart.
  __shared__ Bits tile[kSide][kSide + 4 / sizeof(Bits)];
  // Neighbours finish each other's partly written sectors while those are in L2.
  int64_t matrix = first_block + blockIdx.x;
  const MatrixView& whole = map.target.first;
  const Span columns = tile_span(take_digit(matrix, ceil_div(whole.columns, kSide)), kSide);
  const Span rows = tile_span(take_digit(matrix, ceil_div(whole.rows, kSide)), kSide);
  const int line = static_cast<int>(threadIdx.x) / kSide;
  const int place = static_cast<int>(threadIdx.x) % kSide;
  const auto for_each_line = [&](const MatrixView& lines, const auto& visit) {
    Bits* at =
        in_global_memory(reinterpret_cast<Bits*>(lines.data)) + line * lines.row_step + place;
    const int count = place < lines.columns ? static_cast<int>(lines.rows) - line : 0;
#pragma unroll
    for (int i = 0; i < kSide; i += kLines, at += kLines * lines.row_step) {
      if (i < count) visit(i, at);
    }
  };
  await_previous_kernel();

  Bits held[kSide / kLines] = {};
  for_each_line(map.source.at(map.batch, matrix).cut(rows, columns).transposed(),
                [&](int i, const Bits* at) { held[i / kLines] = *at; });
#pragma unroll
  for (int i = 0; i < kSide; i += kLines) tile[line + i][place] = held[i / kLines];
  __syncthreads();
  for_each_line(map.target.at(map.batch, matrix).cut(rows, columns),
                [&](int i, Bits* at) { *at = tile[place][line + i]; });
}

}  // namespace

std::optional<Transposition> Transposition::of(const Extent& axes, const Operand& source,
                                               const Operand& target) {
  constexpr int64_t kShortestSide = 16;
  const auto contiguous_axis = [&](const Operand& array) {
    const int64_t* steps = array.strides.step;
    return static_cast<int>(std::find(steps, steps + axes.rank, 1) - steps);
  };
  const int down = contiguous_axis(source);
  const int across = contiguous_axis(target);
  if (source.dtype != target.dtype || source.dtype == DType::kFloat64 || down == across ||
      std::max(down, across) == axes.rank ||
      std::min(axes.size[down], axes.size[across]) < kShortestSide) {
    return std::nullopt;
  }
  const auto batched_view_of = [&](const Operand& array) {
    const int64_t* steps = array.strides.step;
    return BatchedView{
        {array.data, array.dtype, axes.size[down], axes.size[across], steps[down], steps[across]}};
  };
  Transposition result{
      batched_view_of(source), batched_view_of(target), {.rank = std::max(axes.rank - 2, 1)}};
  for (int axis = 0, outer = 0; axis < axes.rank; ++axis) {
    if (axis == down || axis == across) continue;
    result.batch.size[outer] = axes.size[axis];
    result.batch.count *= axes.size[axis];
    result.source.strides.step[outer] = source.strides.step[axis];
    result.target.strides.step[outer++] = target.strides.step[axis];
  }
  return result;
}

std::optional<Transposition> Transposition::of(const ScoreSource& problem, const Matrix& source,
                                               const Matrix& target) {
  Extent axes = problem.rows;
  if (problem.entries.rank > 1 || axes.rank == kMaxAxes) return std::nullopt;
  const int last = axes.rank++;
  axes.size[last] = problem.length();
  const auto with_entries = [&](Matrix array) {
    array.strides.step[last] = array.entries.step[0];
    return array;
  };
  return of(axes, with_entries(source), with_entries(target));
}

void launch_transposition(const Queue& queue, const Transposition& transposition) {
  const MatrixView& matrix = transposition.target.first;
  const int64_t tiles = ceil_div(matrix.rows, kSide) * ceil_div(matrix.columns, kSide);
  launch(size_of(matrix.dtype) == 2 ? transpose_kernel<std::uint16_t>
                                    : transpose_kernel<std::uint32_t>,
         queue,
         {.blocks = transposition.batch.count * tiles, .threads = kThreads, .dependent = true},
         transposition);
}

}  // namespace softfuse::cuda
