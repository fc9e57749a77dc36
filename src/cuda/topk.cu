// softmax_topk. One read of the row gives each leaf's state and its best entries; see topk_plan.h.
#include "cuda/backend.h"
#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/run.cuh"
#include "cuda/primitives/scopes.cuh"
#include "cuda/primitives/staging.cuh"
#include "cuda/topk_plan.h"

namespace softfuse::cuda {
namespace {

constexpr int kMergeThreads = 256;

// An entry's key above the complement of its place in the leaf: larger is better, and none tie.
template <class Real>
using Entry = std::conditional_t<std::is_same_v<Real, float>, std::uint64_t, unsigned __int128>;
constexpr unsigned kPlaceBits = 32;

// An entry that is no better than the block's kth best, found from the best of each thread. If
// every warp has ceil(k / warps) at or above it, the block has k.
template <class Item>
__device__ Item bar_for(Item best, int64_t k, Item* room) {
  __shared__ Item bars[kMaxTopKThreads / kWarpSize];
  const int warps = warp_count();
  const int warp = warp_index();
  const int64_t wanted = ceil_div(k, warps);
  if (wanted > kWarpSize) return 0;
  // Threads are dealt to the warps in turn, which keeps the bar high in sorted or tied rows too.
  room[threadIdx.x] = best;
  __syncthreads();
  const Item own = room[lane_index() * warps + warp];
  int better = 0;
#pragma unroll 8
  for (int lane = 0; lane < kWarpSize; ++lane) better += room[lane * warps + warp] > own ? 1 : 0;
  if (better == wanted - 1) bars[warp] = own;
  __syncthreads();
  Item bar = bars[0];
  for (int i = 1; i < warps; ++i) bar = bars[i] < bar ? bars[i] : bar;
  return bar;
}

// The block sorts a power of two of items, largest first.
template <class Item>
__device__ void bitonic_sort(Item* items, int count) {
  for (int size = 2; size <= count; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = static_cast<int>(threadIdx.x); pair < count / 2; pair += blockDim.x) {
        const int first = 2 * pair - (pair & (distance - 1));
        const Item a = items[first];
        const Item b = items[first + distance];
        if ((a < b) == ((first & size) == 0)) {
          items[first] = b;
          items[first + distance] = a;
        }
      }
      // Up to this distance, a warp's pairs are its own.
      if (distance > kWarpSize || (distance == 1 && size > kWarpSize)) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }
  __syncthreads();
}

template <class Real>
__global__ __launch_bounds__(
    kMaxTopKThreads, sizeof(Real) == sizeof(float)
                         ? 2
                         : 1) void choose_kernel(int64_t first_block,
                                                 const __grid_constant__ TopKProblem problem,
                                                 Lists lists, State<double>* states) {
  using Key = typename Rank<Real>::Key;
  using Item = Entry<Real>;
  constexpr int kSlots = kTopKRuns<Real> * kRunSize;
  __shared__ int survivors;
  auto* items = reinterpret_cast<Item*>(dynamic_shared_memory());
  const int threads = static_cast<int>(blockDim.x);
  const int64_t block = first_block + blockIdx.x;
  const int64_t index = block / lists.per_row;
  const int64_t leaf = block - index * lists.per_row;
  const Span span = overlap({0, problem.length()}, {leaf * lists.span, (leaf + 1) * lists.span});
  const auto place_of = [&](int slot) {
    return (slot / kRunSize * threads + static_cast<int>(threadIdx.x)) * kRunSize + slot % kRunSize;
  };
  if (threadIdx.x == 0) survivors = 0;
  await_previous_kernel();
  let_next_kernel_start();

  const SourceRow<Real> row = problem.row<Real>(index);
  if (problem.is_contiguous(problem.x)) {
    prefetch_entries(problem.x, row.x_offset, overlap(span, row.visible), threadIdx.x, threads);
  }
  Fragment<Real, kSlots, kRunSize> scores;
  Key keys[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; slot += kRunSize) {
    const Run run = Run(problem.entries, span.first + place_of(slot), kRunSize).within(span);
    Real slopes[kRunSize];
    problem.read(row, run, scores.values + slot, slopes);
#pragma unroll
    for (int i = 0; i < kRunSize; ++i)
      keys[slot + i] = Rank<Real>::of(scores.values[slot + i], slopes[i]);
    run.hide(keys + slot, Rank<Real>::kAbsent);
  }
  const State<Real> state = scores.reduce(ColumnScope<Real>(1));
  if (threadIdx.x == 0) states[block] = in_double(state);

  const auto item_of = [&](int slot) {
    return Item{keys[slot]} << kPlaceBits | ~static_cast<std::uint32_t>(place_of(slot));
  };
  Item best = item_of(0);
#pragma unroll
  for (int slot = 1; slot < kSlots; ++slot) best = item_of(slot) > best ? item_of(slot) : best;
  Item bar = bar_for(best, problem.k, items);
  if (const Item lowest = Item{Rank<Real>::kHidden} << kPlaceBits; bar < lowest) bar = lowest;
  __syncthreads();

  // Their order here varies, but no two are equal, so the sort's result does not.
  if (best >= bar) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (item_of(slot) >= bar) items[atomicAdd(&survivors, 1)] = item_of(slot);
    }
  }
  __syncthreads();
  const int count = 1 << (32 - __clz(survivors - 1));
  for (int i = survivors + static_cast<int>(threadIdx.x); i < count; i += threads) items[i] = 0;
  __syncthreads();
  bitonic_sort(items, count);

  const int64_t start = lists.start_of(index, leaf);
  for (int i = static_cast<int>(threadIdx.x); i < lists.length_of(problem, leaf); i += threads) {
    reinterpret_cast<Key*>(lists.keys)[start + i] = static_cast<Key>(items[i] >> kPlaceBits);
    lists.indices[start + i] = span.first + ~static_cast<std::uint32_t>(items[i]);
  }
}

// A thread for each entry of the lists that merge into one. Its place there is the number of
// entries that beat it: those above it, and those of earlier lists that tie with it.
template <class Key>
__global__ __launch_bounds__(kMergeThreads) void merge_lists_kernel(
    int64_t first_block, const __grid_constant__ TopKProblem problem, Lists from, Lists to,
    int64_t blocks_per_list) {
  const int64_t block = first_block + blockIdx.x;
  const int64_t row = block / blocks_per_list / to.per_row;
  const int64_t merged = block / blocks_per_list - row * to.per_row;
  const int64_t first_list = merged * kListFanIn;
  const int lists = static_cast<int>(min(from.per_row - first_list, int64_t{kListFanIn}));
  // Neighbouring threads have the same place in different lists, and so give up at the same time.
  const int64_t item = block % blocks_per_list * kMergeThreads + threadIdx.x;
  const int64_t own_place = item / lists;
  const int own_list = static_cast<int>(item - own_place * lists);
  const int64_t start = from.start_of(row, first_list);
  const Key* keys = reinterpret_cast<const Key*>(from.keys) + start;
  await_previous_kernel();
  let_next_kernel_start();

  // The searches are chains of loads, which shared memory makes short.
  __shared__ Key staged[32 * kKiB / sizeof(Key)];
  if (lists * from.room <= int64_t{sizeof staged / sizeof(Key)}) {
    for (int i = static_cast<int>(threadIdx.x); i < lists * from.room; i += kMergeThreads)
      staged[i] = keys[i];
    __syncthreads();
    keys = staged;
  }
  if (own_place >= from.length_of(problem, first_list + own_list)) return;

  const int64_t own = own_list * from.room + own_place;
  const Key key = keys[own];
  const int64_t index = from.indices[start + own];
  int64_t place = own_place;
  for (int list = 0; list < lists && place < to.room; ++list) {
    if (list == own_list) continue;
    const Key* others = keys + list * from.room;
    const Key least = list < own_list ? key - 1 : key;
    int64_t low = 0;
    for (int64_t high = from.length_of(problem, first_list + list); low < high;) {
      const int64_t middle = (low + high) / 2;
      if (others[middle] > least) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low;
  }
  if (place >= to.room) return;
  reinterpret_cast<Key*>(to.keys)[to.start_of(row, merged) + place] = key;
  to.indices[to.start_of(row, merged) + place] = index;
}

// A block for each row turns its last list into results.
template <class Real>
__global__ void finish_kernel(int64_t first_block, const __grid_constant__ TopKProblem problem,
                              Lists lists, const State<double>* states, int64_t leaves) {
  const int64_t row = first_block + blockIdx.x;
  const int64_t start = lists.start_of(row, 0);
  const auto score_at = [&](int64_t place) -> double {
    return Rank<Real>::score(
        reinterpret_cast<const typename Rank<Real>::Key*>(lists.keys)[start + place]);
  };
  await_previous_kernel();

  const int64_t parts = problem.renormalize ? problem.k : leaves;
  const auto own = static_cast<int>(ceil_div(parts - threadIdx.x, blockDim.x));
  const State<double> state = merge<double>(ColumnScope<double>(1), own, [&](int i) {
    const int64_t part = int64_t{i} * blockDim.x + threadIdx.x;
    return problem.renormalize ? state_of_score(score_at(part)) : states[row * leaves + part];
  });
  const Normaliser<double> normaliser = problem.normaliser(state);
  for (int64_t place = threadIdx.x; place < problem.k; place += blockDim.x) {
    problem.write(row, place, score_at(place), lists.indices[start + place], normaliser);
  }
}

template <class Real>
void launch_all(const Queue& queue, const TopKProblem& problem, std::byte* workspace) {
  const TopKPlan plan(problem);
  const int64_t rows = problem.rows.count;
  const int64_t leaves = ceil_div(problem.length(), plan.leaf_length);
  auto* states = reinterpret_cast<State<double>*>(workspace);
  Lists last{};
  plan.lay_out(problem, workspace, [&](const Lists& lists) {
    Grid grid{.blocks = rows * lists.per_row, .threads = kMergeThreads, .dependent = true};
    if (last.keys == nullptr) {
      grid.threads = plan.threads;
      grid.shared_bytes = plan.leaf_length * int{sizeof(Entry<Real>)};
      grid.static_shared_bytes = 20 * kKiB;
      launch(choose_kernel<Real>, queue, grid, problem, lists, states);
    } else {
      const int64_t blocks =
          ceil_div(std::min<int64_t>(last.per_row, kListFanIn) * last.room, kMergeThreads);
      grid.blocks *= blocks;
      launch(merge_lists_kernel<typename Rank<Real>::Key>, queue, grid, problem, last, lists,
             blocks);
    }
    last = lists;
  });
  const int threads = round_up(at_most(std::max(problem.k, leaves), kMergeThreads), kWarpSize);
  launch(finish_kernel<Real>, queue, {.blocks = rows, .threads = threads, .dependent = true},
         problem, last, states, leaves);
}

}  // namespace

std::size_t workspace_size(const Queue& /*queue*/, const TopKProblem& problem) {
  return TopKPlan(problem).lay_out(problem, nullptr, [](const Lists& /*lists*/) {});
}

void run(const Queue& queue, const TopKProblem& problem, std::byte* workspace) {
  (problem.wide ? launch_all<double> : launch_all<float>)(queue, problem, workspace);
}

}  // namespace softfuse::cuda
