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

#include "cpu/loss/plain_losses-inl.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// Many short sums side by side, as the parts of a product leave them.
bool has_adjacent_sums(const SumMap& map) {
  constexpr int kFewest = 16;
  return map.parts() == 1 && !map.is_mean && !map.total_weight.present() && map.summed.rank == 1 &&
         map.kept.size[0] >= kFewest;
}

void add_adjacent_sums(const SumMap& map, int64_t first, int64_t last) {
  const int64_t length = map.kept.size[0];
  const int64_t step = map.kept_terms.step[0];
  alignas(kCacheLine) double sums[Fragment::kSize];
  while (first < last) {
    const auto count = static_cast<int>(
        std::min<int64_t>({last - first, length - first % length, Fragment::kSize}));
    const double* terms = map.terms + offset_of(map.kept, map.kept_terms, first);
    std::fill_n(sums, count, 0.0);
    for (int64_t term = 0; term < map.summed.count; ++term) {
      const double* own = terms + term * map.summed_terms.step[0];
      for (int i = 0; i < count; ++i) sums[i] += own[i * step];
    }
    scatter(sums, Line::of(map.out, map.out.offset(map.kept, first), map.out.strides.step[0]),
            count);
    first += count;
  }
}

constexpr int kRowsAhead = 8;

// A row's target has left the cache since the row was measured.
HWY_INLINE void fetch_target(const LossProblem& problem, int64_t place) {
  const Targets& targets = problem.targets;
  if (!targets.index.present() || targets.per_row > 1 || targets.order.present()) return;
  const auto entry = static_cast<std::uintptr_t>(
      targets.index.integer_at(targets.index.offset(problem.rows, place)));
  const Matrix& x = problem.x;
  prefetch(address_of(x, x.offset(problem.rows, place)) +
           (entry - targets.first_class) * x.entries.step[0] * size_of(x.dtype));
}

template <class Map>
void solve_work_tiles(const Map& map, int64_t first, int64_t last) {
  if constexpr (std::is_same_v<Map, SumMap>) {
    if (has_adjacent_sums(map)) {
      add_adjacent_sums(map, first, last);
      return;
    }
  } else if constexpr (std::is_same_v<Map, LossProblem>) {
    if (PlainLosses::serves(map)) {
      PlainLosses::solve(map, first, last);
      return;
    }
  }
  for (int64_t item = first; item < last; ++item) {
    if constexpr (std::is_same_v<Map, LossProblem>)
      fetch_target(map, std::min(item + kRowsAhead, last - 1));
    map.template solve<Fragment>(item);
  }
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
