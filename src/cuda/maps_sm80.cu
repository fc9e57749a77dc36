// Maps: a thread for each item.
#include "core/array_maps.h"
#include "core/attention/attention.h"
#include "core/attention/infinite_queries.h"
#include "core/linear/loss.h"
#include "core/linear/row_maps.h"
#include "core/matmul/output_maps.h"
#include "core/sample/draft.h"
#include "core/softmax/mask_gradient.h"
#include "core/softmax/state_maps.h"
#include "core/sums.h"
#include "cuda/attention/block_mask.h"
#include "cuda/backend.h"
#include "cuda/common/copy.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/linear/row_order.h"
#include "cuda/loss/sum.h"
#include "cuda/matmul/row_terms.h"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 128;

template <class Map>
__global__ void map_kernel(int64_t first_block, const __grid_constant__ Map map) {
  const int64_t item = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  await_previous_kernel();
  let_next_kernel_start();
  if (item < map.count()) map.template solve<Fragment>(item);
}

}  // namespace

MapShape map_shape(const Queue& queue) {
  return {.fragment_size = Fragment::kSize,
          .items = int64_t{queue.limits().multiprocessors} * 4 * kThreads};
}

template <class Map>
void run_map(const Queue& queue, const Map& map) {
  if constexpr (std::is_same_v<Map, CopyMap>) {
    if (try_launch_copy(queue, map)) return;
  }
  if constexpr (std::is_same_v<Map, RowTermsMap>) {
    if (try_launch_row_terms(queue, map)) return;
  }
  if constexpr (std::is_same_v<Map, MoveRowsMap>) {
    if (try_launch_move(queue, map)) return;
  }
  if constexpr (std::is_same_v<Map, SumMap>) {
    if (try_launch_long_sum(queue, map)) return;
  }
  if constexpr (std::is_same_v<Map, BlockMaskMap>) {
    launch_block_mask(queue, map);
  } else if constexpr (std::is_same_v<Map, OrderMap>) {
    launch_order(queue, map);
  } else {
    const Grid grid{
        .blocks = ceil_div(map.count(), kThreads), .threads = kThreads, .dependent = true};
    launch(map_kernel<Map>, queue, grid, map);
  }
}

#define SOFTFUSE_INSTANTIATE(Map) template void run_map(const Queue&, const Map&);
SOFTFUSE_FOR_EACH_MAP(SOFTFUSE_INSTANTIATE)

}  // namespace softfuse::cuda
