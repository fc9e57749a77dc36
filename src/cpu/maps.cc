// Shares the items of a map among threads.
#include "core/array_maps.h"
#include "core/attention/attention.h"
#include "core/attention/block_mask_map.h"
#include "core/attention/infinite_queries.h"
#include "core/linear/loss.h"
#include "core/linear/row_maps.h"
#include "core/matmul/output_maps.h"
#include "core/sample/draft.h"
#include "core/softmax/mask_gradient.h"
#include "core/softmax/state_maps.h"
#include "core/sums.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/simd/sizes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/maps.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Map>
void solve_work_tiles(const Map& map, int64_t first, int64_t last) {
  for (int64_t item = first; item < last; ++item) map.template solve<Fragment>(item);
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

MapShape map_shape(int /*threads*/) { return {.fragment_size = kFragmentSize, .items = 128}; }

template <class Map>
void run_map(int threads, const Map& map) {
  auto* solve = SOFTFUSE_DISPATCH(solve_work_tiles<Map>);
  parallel_for(map.count(), useful_threads(threads, map.count() * map.cost()),
               [&](int64_t first, int64_t last, int /*thread*/) { solve(map, first, last); });
}

#define SOFTFUSE_INSTANTIATE(Map) template void run_map(int, const Map&);
SOFTFUSE_FOR_EACH_MAP(SOFTFUSE_INSTANTIATE)

}  // namespace softfuse::cpu
#endif
