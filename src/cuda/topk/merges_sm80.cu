// From the chunks' lists to the results of top-k; see plan.h.
#include <climits>

#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/topk/choices.cuh"
#include "cuda/topk/ranking.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kMergeThreads = 256;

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

// The block turns a row's k chosen entries into results.
template <class Real, bool kPlain, class KeyAt, class IndexAt>
__device__ __forceinline__ void write_results(const TopKProblem& problem, int64_t row,
                                              const State<double>* states, int64_t chunks,
                                              const KeyAt& key_at, const IndexAt& index_at) {
  const auto score_at = [&](int64_t place) {
    return score_of_ranked<kPlain>(problem, row, Rank<Real>::score(key_at(place)));
  };
  int64_t place = threadIdx.x;
  int64_t index = place < problem.k ? index_at(place) : 0;  // It arrives during the merge.
  const int64_t parts = problem.renormalize ? problem.k : chunks;
  const auto own = static_cast<int>(ceil_div(parts - threadIdx.x, blockDim.x));
  const State<double> state = merge<double>(ColumnScope<double>(1), own, [&](int i) {
    const int64_t part = int64_t{i} * blockDim.x + threadIdx.x;
    return problem.renormalize ? state_of_score(score_at(part)) : states[row * chunks + part];
  });
  const Normaliser<double> normaliser = problem.normaliser(state);
  while (place < problem.k) {
    problem.write(row, place, score_at(place), index, normaliser);
    place += blockDim.x;
    if (place < problem.k) index = index_at(place);
  }
}

// A block for each row, from its one list.
template <class Real>
__global__ __launch_bounds__(kMaxTopKThreads) void finish_kernel(
    int64_t first_block, const __grid_constant__ TopKProblem problem, Lists lists,
    const State<double>* states, int64_t chunks) {
  const int64_t row = first_block + blockIdx.x;
  const int64_t start = lists.start_of(row, 0);
  const auto* keys = reinterpret_cast<const typename Rank<Real>::Key*>(lists.keys) + start;
  await_previous_kernel();
  write_results<Real, false>(
      problem, row, states, chunks, [&](int64_t place) { return keys[place]; },
      [&](int64_t place) { return lists.indices[start + place]; });
}

// A thread's keys of a row's lists, which are taken as one. Of equal keys there, the earlier has
// the lower index.
class ListShare {
 public:
  using Item = Entry<float>;

  __device__ __forceinline__ ListShare(const std::uint32_t* keys, int count) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      keys_[slot] = place_of(slot) < count ? keys[place_of(slot)] : Rank<float>::kAbsent;
  }

  [[nodiscard]] __device__ __forceinline__ Item best() const {
    Item best = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) best = max(best, item_of(slot));
    return best;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_from(Item bar, const Visit& visit) const {
    bar = max(bar, entry_of<float>(Rank<float>::kHidden, kMostFinished));
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (item_of(slot) >= bar) visit(item_of(slot));
    }
  }

 private:
  static constexpr int kSlots = kMostFinished / kMaxTopKThreads;

  __device__ static int place_of(int slot) { return slot * blockDim.x + threadIdx.x; }
  [[nodiscard]] __device__ Item item_of(int slot) const {
    return entry_of<float>(keys_[slot], place_of(slot));
  }

  std::uint32_t keys_[kSlots];
};

// The same from several lists. It saves launches, which are most of the time of a few rows.
template <bool kPlain>
__global__ __launch_bounds__(kMaxTopKThreads) void choose_and_finish_kernel(
    int64_t first_block, const __grid_constant__ TopKProblem problem, Lists lists,
    const State<double>* states, int64_t chunks) {
  using Item = ListShare::Item;
  __shared__ Item chosen[kMostFinishedK];
  const int64_t row = first_block + blockIdx.x;
  const int64_t start = lists.start_of(row, 0);
  const int64_t last = lists.per_row - 1;
  const auto count = static_cast<int>(last * lists.room + lists.length_of(problem, last));
  await_previous_kernel();
  let_next_kernel_start();

  const ListShare share(reinterpret_cast<const std::uint32_t*>(lists.keys) + start, count);
  rank_best(share, problem.k, reinterpret_cast<Item*>(dynamic_shared_memory()),
            [&](int rank, Item item) {
              if (rank < problem.k) chosen[rank] = item;
            });
  __syncthreads();
  write_results<float, kPlain>(
      problem, row, states, chunks, [&](int64_t place) { return chosen[place] >> kPlaceBits; },
      [&](int64_t place) {
        return lists.indices[start + ~static_cast<std::uint32_t>(chosen[place])];
      });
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
  const int64_t chunks = lists.levels.front().per_row;
  if (const Lists& last = lists.levels.back(); last.per_row > 1) {
    const int room = power_of_two_above(
        static_cast<int>(std::max<int64_t>(last.per_row * last.room, kMaxTopKThreads)));
    launch(problem.has_score_options() ? choose_and_finish_kernel<false>
                                       : choose_and_finish_kernel<true>,
           queue,
           {.blocks = rows,
            .threads = kMaxTopKThreads,
            .shared_bytes = room * int{sizeof(ListShare::Item)},
            .static_shared_bytes = 20 * kKiB,
            .dependent = true},
           problem, last, lists.states, chunks);
    return;
  }
  // As many states to a thread as above, so that a row's bits do not depend on the other rows.
  const int threads = round_up(at_most(std::max(problem.k, chunks), kMaxTopKThreads), kWarpSize);
  launch(finish_kernel<Real>, queue, {.blocks = rows, .threads = threads, .dependent = true},
         problem, lists.levels.back(), lists.states, chunks);
}

}  // namespace

void launch_list_merges(const Queue& queue, const TopKProblem& problem, const ListLevels& lists) {
  (problem.wide ? launch_merges<double> : launch_merges<float>)(queue, problem, lists);
}

}  // namespace softfuse::cuda
