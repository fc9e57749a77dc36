// Copies v to where TMA and the tensor cores can take it: see PackedValues.
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kSide = kWarpSize;
constexpr int kWarps = 8;

// An infinity has no rest, and the largest floats do not round up to one.
__device__ void write_split(float value, float* high, float* rest) {
  const float nearest = __uint_as_float(round_to_tf32(value));
  const bool is_finite = isfinite(value);
  *high = is_finite && isinf(nearest) ? truncate_to_tf32(value) : nearest;
  *rest = is_finite ? __uint_as_float(round_to_tf32(value - *high)) : 0;
}

template <class T>
__global__ __launch_bounds__(kWarps* kWarpSize) void pack_kernel(
    int64_t first_block, const __grid_constant__ PackedValues values) {
  __shared__ T tile[kSide][kSide + 1];
  const MatrixView& whole = values.source.first;
  int64_t matrix = first_block + blockIdx.x;
  const Span columns = tile_span(take_digit(matrix, ceil_div(whole.columns, kSide)), kSide);
  const Span rows = tile_span(take_digit(matrix, ceil_div(whole.rows, kSide)), kSide);
  const MatrixView source = values.source.at(values.distinct, matrix).cut(rows, columns);
  const MatrixView target = values.packed.at(values.distinct, matrix).cut(rows, columns);

  const auto for_each_element = [&](bool down, const auto& visit) {
#pragma unroll
    for (int i = 0; i < kSide; i += kWarps) {
      const int line = i + static_cast<int>(threadIdx.x) / kWarpSize;
      const int row = down ? lane_index() : line;
      const int column = down ? line : lane_index();
      if (row < source.rows && column < source.columns) visit(row, column);
    }
  };
  for_each_element(llabs(source.row_step) < llabs(source.column_step), [&](int row, int column) {
    tile[row][column] = reinterpret_cast<const T*>(
        source.data)[row * source.row_step + column * source.column_step];
  });
  __syncthreads();
  for_each_element(false, [&](int row, int column) {
    T* own = reinterpret_cast<T*>(target.data) + row * target.row_step + column;
    if constexpr (std::is_same_v<T, float>) {
      write_split(tile[row][column], own, own + whole.rows * target.row_step);
    } else {
      *own = tile[row][column];
    }
  });
}

}  // namespace

void launch_pack(const Queue& queue, const PackedValues& values) {
  const MatrixView& matrix = values.source.first;
  const Grid grid{.blocks = values.distinct.count * ceil_div(matrix.rows, kSide) *
                            ceil_div(matrix.columns, kSide),
                  .threads = kWarps * kWarpSize};
  launch(matrix.dtype == DType::kFloat32 ? pack_kernel<float> : pack_kernel<std::uint16_t>, queue,
         grid, values);
}

}  // namespace softfuse::cuda::sm90
