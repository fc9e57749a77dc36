// The rows' terms at the speed of memory. A lane has a row, as in a map, but eight lanes read each
// other's rows together, a line at a time. The order of addition is the map's, so that an array's
// layout changes no bit.
#include "cuda/matmul/row_terms.h"
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ __launch_bounds__(kThreads) void row_terms_kernel(
    int64_t first_block, const __grid_constant__ RowTermsMap map) {
  using Vector = Packed<T, kVector<T>>;
  const int64_t row = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  const auto offsets = map.offsets_of(min(row, map.count() - 1));
  const int place = lane_index() % kLineVectors;
  const auto width = static_cast<int>(map.width());
  await_previous_kernel();
  let_next_kernel_start();

  // The sums of a line's fragments. The padding spreads the rows over the banks.
  __shared__ float sums[kThreads][kLineVectors + 1];
  double dot = 0;
#pragma unroll 1
  for (int done = 0; done < width; done += kLineVectors * kVector<T>) {
    const int column = done + place * kVector<T>;
    const auto load = [&](const BatchedView& array, int64_t own, int i) {
      const T* first =
          reinterpret_cast<const T*>(array.first.data) + __shfl_sync(~0U, own, i, kLineVectors);
      return column < width ? *reinterpret_cast<const Vector*>(in_global_memory(first) + column)
                            : Vector{};
    };
    Vector pairs[kLineVectors][2];
#pragma unroll
    for (int i = 0; i < kLineVectors; ++i) {
      pairs[i][0] = load(map.out, offsets.out, i);
      pairs[i][1] = load(map.upstream, offsets.upstream, i);
    }
#pragma unroll
    for (int i = 0; i < kLineVectors; ++i) {
      float values[2][kVector<T>];
      pairs[i][0].unpack(values[0]);
      pairs[i][1].unpack(values[1]);
#pragma unroll
      for (int j = 0; j < kVector<T>; ++j) values[0][j] *= values[1][j];
      sums[threadIdx.x - place + i][place] = Fragment::sum(values[0]);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLineVectors; ++i) dot += sums[threadIdx.x][i];
    __syncwarp();
  }
  if (row < map.count()) map.keep<float>(row, dot);
}

}  // namespace

bool try_launch_row_terms(const Queue& queue, const RowTermsMap& map) {
  const DType dtype = map.upstream.first.dtype;
  if (map.residues != nullptr || map.wide || size_of(dtype) != 2 || map.out.first.dtype != dtype ||
      map.width() % kFragmentSize != 0 || map.width() >= MatmulSource::kPlainLength ||
      !has_aligned_rows(map.out, map.batch) || !has_aligned_rows(map.upstream, map.batch)) {
    return false;
  }
  const Grid grid{
      .blocks = ceil_div(map.count(), kThreads), .threads = kThreads, .dependent = true};
  launch(dtype == DType::kFloat16 ? row_terms_kernel<Float16> : row_terms_kernel<BFloat16>, queue,
         grid, map);
  return true;
}

}  // namespace softfuse::cuda
