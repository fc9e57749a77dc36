// softmax_topk. One read of the row gives each leaf's state and its best entries; see topk_plan.h.
#include <climits>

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

// Among a multiple of kCounted items.
constexpr int kCounted = 16;
template <class Item>
__device__ __forceinline__ int count_above(const Item* items, int count, Item own) {
  items = static_cast<const Item*>(__builtin_assume_aligned(items, kVectorBytes));
  int above = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += kCounted) {
#pragma unroll
    for (int i = 0; i < kCounted; ++i) above += items[first + i] > own ? 1 : 0;
  }
  return above;
}

// An entry that is no better than the block's kth best, found from the best of each thread. If
// every warp has ceil(k / warps) at or above it, the block has k.
template <class Item>
__device__ Item bar_for(Item best, int64_t k, Item* room) {
  __shared__ Item bars[kMaxTopKThreads / kWarpSize];
  const int warps = warp_count();
  const int warp = warp_index();
  if (k > warps * kWarpSize) return 0;
  const int wanted = (static_cast<int>(k) + warps - 1) >> (__ffs(warps) - 1);
  // Threads are dealt to the warps in turn, which keeps the bar high in sorted or tied rows too.
  room[(threadIdx.x & (warps - 1)) * kWarpSize + (threadIdx.x >> (__ffs(warps) - 1))] = best;
  __syncthreads();
  const Item own = room[threadIdx.x];
  const int better = count_above(room + warp * kWarpSize, kWarpSize, own);
  if (better == wanted - 1) bars[warp] = own;
  __syncthreads();
  Item bar = bars[0];
#pragma unroll 1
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

// values[index], without moving the values from registers to memory.
template <int kCount, class Real>
__device__ __forceinline__ Real pick(const Real* values, int index) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    const Real low = pick<kCount / 2>(values, index);
    const Real high = pick<kCount / 2>(values + kCount / 2, index);
    return (index & kCount / 2) == 0 ? low : high;
  }
}

// A thread's scores, in runs that lie a block's width apart.
template <class Real, int kSlots>
class Share {
 public:
  using Item = Entry<Real>;

  __device__ __forceinline__ Share(const TopKProblem& problem, int64_t index, Span leaf) {
    const SourceRow<Real> row = problem.row<Real>(index);
    const int ahead = static_cast<int>(leaf.last - leaf.first) - place_of(0);
    const GlobalRun<kSlots, kRunSize> all(problem.entries, leaf.first + place_of(0), 0, ahead,
                                          kRunSize * blockDim.x);
    const auto seen = problem.visible_part(row, all);
    held_ = all.held();
    visible_ = seen.held();
    seen.load(problem.x, row.x_offset, scores_.values);
    problem.score(row, seen, scores_.values);
    if (!problem.masking.mask.present()) return;

    // Which -inf came from the mask.
#pragma unroll 1
    for (int slot = 0; slot < kSlots; slot += kRunSize) {
      Real mask[kRunSize];
      Run(problem.entries, all.entry(slot), kRunSize)
          .within(overlap(leaf, row.visible))
          .load(problem.masking.mask, row.mask_offset, mask);
#pragma unroll
      for (int i = 0; i < kRunSize; ++i)
        visible_ &= mask[i] == -kInfinity<Real> ? ~(1U << (slot + i)) : ~0U;
    }
  }

  [[nodiscard]] __device__ __forceinline__ State<Real> state_of_block() {
    const State<Real> state = scores_.reduce(ColumnScope<Real>(1));
    // A bad temperature has made even the masked scores NaN, but they must still rank last.
    if (std::isnan(state.max))
      scores_.hide_unless([&](int slot) { return (visible_ >> slot & 1U) != 0; });
    return state;
  }

  // The best item or, where that is a NaN, one no better.
  [[nodiscard]] __device__ __forceinline__ Item best() const {
    Real max = scores_.values[0];
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) max = max_or_nan(max, scores_.values[slot]);
    int first = kSlots - 1;
#pragma unroll
    for (int slot = kSlots - 2; slot >= 0; --slot)
      first = scores_.values[slot] == max ? slot : first;
    if (max == -kInfinity<Real> && visible_ != 0) first = __ffs(visible_) - 1;
    return item_of(std::isnan(max) ? Rank<Real>::of(max, 1) : key_of(max, first), first);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_from(Item bar, const Visit& visit) const {
    const Real lowest = Rank<Real>::score(static_cast<Key>(bar >> kPlaceBits));
    unsigned slots = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      slots |= scores_.values[slot] < lowest ? 0 : 1U << slot;
    for (slots &= held_; slots != 0; slots &= slots - 1) {
      const int slot = __ffs(slots) - 1;
      const Item item = item_of(key_of(pick<kSlots>(scores_.values, slot), slot), slot);
      if (item >= bar) visit(item);
    }
  }

 private:
  using Key = typename Rank<Real>::Key;

  __device__ static int place_of(int slot) {
    return static_cast<int>(slot / kRunSize * blockDim.x + threadIdx.x) * kRunSize +
           slot % kRunSize;
  }
  [[nodiscard]] __device__ Key key_of(Real score, int slot) const {
    if ((visible_ >> slot & 1U) != 0) return Rank<Real>::of(score, 1);
    return (held_ >> slot & 1U) != 0 ? Rank<Real>::kHidden : Rank<Real>::kAbsent;
  }
  __device__ static Item item_of(Key key, int slot) {
    return Item{key} << kPlaceBits | ~static_cast<std::uint32_t>(place_of(slot));
  }

  Fragment<Real, kSlots, kRunSize> scores_;
  unsigned held_;
  unsigned visible_;
};

constexpr int registers_for(std::size_t real_bytes, int slots) {
  if (real_bytes == sizeof(double)) return 128;
  return slots == kManyTopKSlots ? 80 : 64;
}

template <class Real, int kSlots>
__global__ __maxnreg__(registers_for(sizeof(Real), kSlots)) void choose_kernel(
    int64_t first_block, const __grid_constant__ TopKProblem problem, Lists lists,
    State<double>* states) {
  using Item = Entry<Real>;
  constexpr int kMostCounted = 256;  // More are sorted.
  __shared__ int survivors;
  auto* items = reinterpret_cast<Item*>(dynamic_shared_memory());
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const int64_t block = first_block + blockIdx.x;
  const int64_t row = lists.per_row == 1 ? block : block / lists.per_row;
  const int64_t leaf = block - row * lists.per_row;
  const Span span = overlap({0, problem.length()}, {leaf * lists.span, (leaf + 1) * lists.span});
  if (thread == 0) survivors = 0;
  await_previous_kernel();
  let_next_kernel_start();

  Share<Real, kSlots> share(problem, row, span);
  const State<Real> state = share.state_of_block();
  if (thread == 0) states[block] = in_double(state);
  const Item bar = bar_for(share.best(), problem.k, items);
  __syncthreads();
  // Their order here varies, but no two are equal, so their ranks do not.
  share.for_each_from(bar, [&](Item item) { items[atomicAdd(&survivors, 1)] = item; });
  __syncthreads();

  const int count = survivors;
  const bool are_few = count <= ::min(2 * threads, kMostCounted);
  const int padded = are_few ? round_up(count, kCounted) : 1 << (32 - __clz(count - 1));
  for (int i = count + thread; i < padded; i += threads) items[i] = 0;
  __syncthreads();

  if (!are_few) bitonic_sort(items, padded);
  const auto length = static_cast<int>(lists.length_of(problem, leaf));
  for (int i = thread; i < (are_few ? count : length); i += threads) {
    const int rank = are_few ? count_above(items, padded, items[i]) : i;
    if (rank >= length) continue;
    const int64_t at = lists.start_of(row, leaf) + rank;
    reinterpret_cast<typename Rank<Real>::Key*>(lists.keys)[at] = items[i] >> kPlaceBits;
    lists.indices[at] = span.first + ~static_cast<std::uint32_t>(items[i]);
  }
}

// Sorted lists of keys, `room` apart. All but the last are full.
template <class Key, class Index>
struct Siblings {
  const Key* keys;
  int count;
  Index room;
  Index last_length;

  // An entry's place in their merge is the number of entries that beat it: those above it, and
  // those of earlier lists that tie with it. The search gives up once that is `enough`.
  [[nodiscard]] __device__ __forceinline__ Index place_of(int own_list, Index own_place,
                                                          Index enough) const {
    constexpr int kAtOnce = 8;  // Searches, so that their loads overlap.
    const Key key = keys[own_list * room + own_place];
    Index place = own_place;
    for (int first = 0; first < count && place < enough; first += kAtOnce) {
      Index beaten_by[kAtOnce] = {};
      for (Index step = Index{1} << (63 - __clzll(room)); step > 0; step >>= 1) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int list = first + i;
          const Index length = list == count - 1 ? last_length : room;
          const bool is_there =
              beaten_by[i] + step <= (list < count && list != own_list ? length : 0);
          const Key other = is_there ? keys[list * room + beaten_by[i] + step - 1] : 0;
          if (other > (list < own_list ? key - 1 : key)) beaten_by[i] += step;
        }
      }
      place += pairwise_sum<kAtOnce>(beaten_by);
    }
    return place;
  }
};

// A thread for each entry of the lists that merge into one.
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
  const bool has_entry = own_place < from.length_of(problem, first_list + own_list);
  const int64_t last_length = from.length_of(problem, first_list + lists - 1);
  const int64_t start = from.start_of(row, first_list);
  const int64_t own = has_entry ? own_list * from.room + own_place : 0;
  const Key* keys = reinterpret_cast<const Key*>(from.keys) + start;
  await_previous_kernel();
  let_next_kernel_start();
  const Key key = keys[own];
  const int64_t index = from.indices[start + own];

  // The searches are chains of loads, which shared memory makes short.
  constexpr int kMostStaged = 16 * kKiB / sizeof(Key);
  __shared__ Key staged[kMostStaged];
  int64_t place = to.room;
  if (const int64_t count = (lists - 1) * from.room + last_length;
      count <= kMostStaged && to.room <= INT_MAX) {
#pragma unroll 4
    for (int i = static_cast<int>(threadIdx.x); i < count; i += kMergeThreads) staged[i] = keys[i];
    __syncthreads();
    const Siblings<Key, int> siblings{staged, lists, static_cast<int>(min(from.room, count)),
                                      static_cast<int>(last_length)};
    if (has_entry) place = siblings.place_of(own_list, own_place, to.room);
  } else if (has_entry) {
    place = Siblings<Key, int64_t>{keys, lists, from.room, last_length}.place_of(
        own_list, own_place, to.room);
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
auto choose_kernel_for(int slots) {
  if constexpr (std::is_same_v<Real, float>) {
    if (slots == kManyTopKSlots) return choose_kernel<float, kManyTopKSlots>;
    if (slots == 2 * kRunSize) return choose_kernel<float, 2 * kRunSize>;
  }
  return choose_kernel<Real, kRunSize>;
}

template <class Real>
void launch_merges(const Queue& queue, const TopKProblem& problem, const ListLevels& lists) {
  const int64_t rows = problem.rows.count;
  for (std::size_t level = 1; level < lists.levels.size(); ++level) {
    const Lists& from = lists.levels[level - 1];
    const Lists& to = lists.levels[level];
    const int64_t blocks =
        ceil_div(std::min<int64_t>(from.per_row, kListFanIn) * from.room, kMergeThreads);
    launch(merge_lists_kernel<typename Rank<Real>::Key>, queue,
           {.blocks = rows * to.per_row * blocks, .threads = kMergeThreads, .dependent = true},
           problem, from, to, blocks);
  }
  const int64_t leaves = lists.levels.front().per_row;
  const int threads = round_up(at_most(std::max(problem.k, leaves), kMergeThreads), kWarpSize);
  launch(finish_kernel<Real>, queue, {.blocks = rows, .threads = threads, .dependent = true},
         problem, lists.levels.back(), lists.states, leaves);
}

template <class Real>
void launch_all(const Queue& queue, const TopKProblem& problem, std::byte* workspace) {
  const TopKPlan plan(problem);
  const ListLevels lists(problem, plan.leaf_length, workspace);
  const Grid grid{.blocks = problem.rows.count * lists.levels.front().per_row,
                  .threads = plan.threads,
                  .shared_bytes = plan.leaf_length * int{sizeof(Entry<Real>)},
                  .static_shared_bytes = 20 * kKiB,
                  .dependent = true};
  launch(choose_kernel_for<Real>(plan.slots), queue, grid, problem, lists.levels.front(),
         lists.states);
  launch_merges<Real>(queue, problem, lists);
}

}  // namespace

void launch_list_merges(const Queue& queue, const TopKProblem& problem, const ListLevels& lists) {
  (problem.wide ? launch_merges<double> : launch_merges<float>)(queue, problem, lists);
}

std::size_t workspace_size(const Queue& /*queue*/, const TopKProblem& problem) {
  return ListLevels(problem, TopKPlan(problem).leaf_length, nullptr).bytes;
}

void run(const Queue& queue, const TopKProblem& problem, std::byte* workspace) {
  (problem.wide ? launch_all<double> : launch_all<float>)(queue, problem, workspace);
}

}  // namespace softfuse::cuda
