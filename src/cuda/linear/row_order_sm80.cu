// Orders a linear loss's rows by a prefix sum, and moves them. As a map, a move would have too few
// loads in flight.
#include "cuda/linear/row_order.h"

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kScanThreads = 1024;
constexpr int kInFlight = 4;  // Rows or fragments of a thread.
constexpr int kMoveWarps = 4;
constexpr int kStretch = kWarpSize * kInFlight * kFragmentSize;  // Of a row, for a warp.

__global__ __launch_bounds__(kScanThreads) void order_kernel(int64_t /*first_block*/,
                                                             const __grid_constant__ OrderMap map) {
  using Scan = cub::BlockScan<int, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  await_previous_kernel();
  let_next_kernel_start();
  int counted = 0;
  for (int64_t first = 0; first < map.rows.count; first += kScanThreads * kInFlight) {
    const int64_t own = first + threadIdx.x * kInFlight;
    int counts[kInFlight];
    int before[kInFlight];
    int total = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      counts[i] = own + i < map.rows.count && !map.targets.ignores(map.rows, own + i) ? 1 : 0;
    }
    Scan(storage).ExclusiveSum(counts, before, total);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (own + i < map.rows.count) map.place(own + i, counts[i] != 0, counted + before[i]);
    }
    counted += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) *map.counted = counted;
}

template <class In, class Out>
__global__ __launch_bounds__(kMoveWarps* kWarpSize) void move_kernel(
    int64_t first_block, const __grid_constant__ MoveRowsMap map, int64_t per_row) {
  int64_t place = (first_block + blockIdx.x) * kMoveWarps + warp_index();
  const int64_t first = take_digit(place, per_row) * kStretch + lane_index() * kFragmentSize;
  await_previous_kernel();
  let_next_kernel_start();
  if (!map.writes(place)) return;
  const MoveRowsMap::Row row = map.row_at(place);
  const In* source = in_global_memory(reinterpret_cast<const In*>(map.source().data)) + row.source;
  Out* target = in_global_memory(reinterpret_cast<Out*>(map.target().data)) + row.target;
  const auto for_each_fragment = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int64_t at = first + i * kWarpSize * kFragmentSize; at < map.tile.columns)
        visit(i, at);
    }
  };
  Packed<In, kFragmentSize> fragments[kInFlight] = {};
  for_each_fragment([&](int i, int64_t at) {
    if (row.counts) fragments[i] = *reinterpret_cast<const Packed<In, kFragmentSize>*>(source + at);
  });
  for_each_fragment([&](int i, int64_t at) {
    float values[kFragmentSize];
    fragments[i].unpack(values);
#pragma unroll
    for (float& value : values) value = map.moved(value, row);
    store_packed(target + at, Packed<Out, kFragmentSize>::pack(values));
  });
}

}  // namespace

void launch_order(const Queue& queue, const OrderMap& map) {
  launch(order_kernel, queue, {.blocks = 1, .threads = kScanThreads, .dependent = true}, map);
}

bool try_launch_move(const Queue& queue, const MoveRowsMap& map) {
  const Matrix& whole = map.whole;
  const auto is_whole = [](int64_t count) { return count % kFragmentSize == 0; };
  if (whole.dtype == DType::kFloat64 || whole.entries.step[0] != 1 || !is_whole(map.tile.columns) ||
      !std::all_of(whole.strides.step, whole.strides.step + map.rows.rank, is_whole) ||
      reinterpret_cast<std::uintptr_t>(whole.data) % kVectorBytes != 0) {
    return false;
  }
  const auto kernel = visit_narrow_dtype(map.source().dtype, [&]<class In>(In /*element*/) {
    return visit_narrow_dtype(map.target().dtype,
                              []<class Out>(Out /*element*/) { return move_kernel<In, Out>; });
  });
  const int64_t per_row = ceil_div(map.tile.columns, kStretch);
  const Grid grid{.blocks = ceil_div(map.tile.rows * per_row, kMoveWarps),
                  .threads = kMoveWarps * kWarpSize,
                  .dependent = true};
  launch(kernel, queue, grid, map, per_row);
  return true;
}

}  // namespace softfuse::cuda
