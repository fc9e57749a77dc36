// softmax_topk. One read of the row gives each chunk's state and its best entries; see plan.h.
#include "cuda/backend.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/online_softmax.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/topk/plan.h"
#include "cuda/topk/ranking.cuh"

namespace softfuse::cuda {
namespace {

// A thread's values to rank, in fragments that lie a block's width apart.
template <class Real, int kSlots, bool kPlain>
class Share {
 public:
  using Item = Entry<Real>;

  __device__ __forceinline__ Share(const TopKProblem& problem, const SourceRow<Real>& row,
                                   Span chunk) {
    const int ahead = static_cast<int>(chunk.last - chunk.first) - place_of(0);
    const GlobalFragment<kSlots, kFragmentSize> all(problem.entries, chunk.first + place_of(0), 0,
                                                    ahead, kFragmentSize * blockDim.x);
    const auto seen = kPlain ? all : problem.visible_part(row, all);
    held_ = all.held();
    visible_ = seen.held();
    seen.load(problem.x, row.x_offset, scores_.values);
    if (kPlain) {
      seen.hide(scores_.values);
      return;
    }
    problem.score<Until::kRanking>(row, seen, scores_.values);
    if (!problem.masking.mask.present()) return;

    // Which -inf came from the mask.
#pragma unroll 1
    for (int slot = 0; slot < kSlots; slot += kFragmentSize) {
      Real mask[kFragmentSize];
      Fragment(problem.entries, all.entry(slot), kFragmentSize)
          .within(overlap(chunk, row.visible))
          .load(problem.masking.mask, row.mask_offset, mask);
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i)
        visible_ &= mask[i] == -kInfinity<Real> ? ~(1U << (slot + i)) : ~0U;
    }
  }

  [[nodiscard]] __device__ __forceinline__ State<Real> state_of_block(const TopKProblem& problem,
                                                                      const SourceRow<Real>& row) {
    const Scorer<Real> rest = problem.after_ranking(row.scorer);
    if (kPlain || !rest.changes()) return scores_.reduce(ColumnScope<Real>(1));
    auto scores = scores_;
    rest.apply(GlobalFragment<kSlots, kFragmentSize>(problem.entries, 0, 0), scores.values);
    return scores.reduce(ColumnScope<Real>(1));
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
    return static_cast<int>(slot / kFragmentSize * blockDim.x + threadIdx.x) * kFragmentSize +
           slot % kFragmentSize;
  }
  [[nodiscard]] __device__ Key key_of(Real score, int slot) const {
    if ((visible_ >> slot & 1U) != 0) return Rank<Real>::of(score, 1);
    return (held_ >> slot & 1U) != 0 ? Rank<Real>::kHidden : Rank<Real>::kAbsent;
  }
  __device__ static Item item_of(Key key, int slot) { return entry_of<Real>(key, place_of(slot)); }

  ThreadScores<Real, kSlots, kFragmentSize> scores_;
  unsigned held_;
  unsigned visible_;
};

constexpr int registers_for(std::size_t real_bytes, int slots) {
  if (real_bytes == sizeof(double)) return 128;
  return slots == kManyTopKSlots ? 80 : 64;
}

template <class Real, int kSlots, bool kPlain>
__global__ __maxnreg__(registers_for(sizeof(Real), kSlots)) void choose_kernel(
    int64_t first_block, const __grid_constant__ TopKProblem problem, Lists lists,
    State<double>* states) {
  using Item = Entry<Real>;
  const int64_t block = first_block + blockIdx.x;
  const int64_t row = lists.per_row == 1 ? block : block / lists.per_row;
  const int64_t chunk = block - row * lists.per_row;
  const Span span = overlap({0, problem.length()}, {chunk * lists.span, (chunk + 1) * lists.span});
  await_previous_kernel();
  let_next_kernel_start();

  const SourceRow<Real> source = problem.row<Real>(row);
  Share<Real, kSlots, kPlain> share(problem, source, span);
  const State<Real> state = share.state_of_block(problem, source);
  if (threadIdx.x == 0) states[block] = in_double(state);
  const auto length = static_cast<int>(lists.length_of(problem, chunk));
  rank_best(share, problem.k, reinterpret_cast<Item*>(dynamic_shared_memory()),
            [&](int rank, Item item) {
              if (rank >= length) return;
              const int64_t at = lists.start_of(row, chunk) + rank;
              reinterpret_cast<typename Rank<Real>::Key*>(lists.keys)[at] = item >> kPlaceBits;
              lists.indices[at] = span.first + ~static_cast<std::uint32_t>(item);
            });
}

template <class Real, bool kPlain>
auto choose_kernel_for(int slots) {
  if constexpr (std::is_same_v<Real, float>) {
    if (slots == kManyTopKSlots) return choose_kernel<float, kManyTopKSlots, kPlain>;
    // For a large k, whose ranking outweighs what a plain form would save.
    if (slots == 2 * kFragmentSize) return choose_kernel<float, 2 * kFragmentSize, false>;
  }
  return choose_kernel<Real, kFragmentSize, kPlain>;
}

template <class Real>
void launch_all(const Queue& queue, const TopKProblem& problem, std::byte* workspace) {
  const TopKPlan plan(problem);
  const ListLevels lists(problem, plan.chunk_length, workspace);
  const Grid grid{.blocks = problem.rows.count * lists.levels.front().per_row,
                  .threads = plan.threads,
                  .shared_bytes = plan.chunk_length * int{sizeof(Entry<Real>)},
                  .static_shared_bytes = 20 * kKiB,
                  .dependent = true};
  constexpr bool kHasPlainForm = std::is_same_v<Real, float>;
  const auto kernel_for = problem.has_score_options() ? choose_kernel_for<Real, false>
                                                      : choose_kernel_for<Real, kHasPlainForm>;
  launch(kernel_for(plan.slots), queue, grid, problem, lists.levels.front(), lists.states);
  launch_list_merges(queue, problem, lists);
}

}  // namespace

std::size_t workspace_size(const Queue& /*queue*/, const TopKProblem& problem) {
  if (ShortTopKPlan::of(problem)) return 0;
  return ListLevels(problem, TopKPlan(problem).chunk_length, nullptr).bytes;
}

void run(const Queue& queue, const TopKProblem& problem, std::byte* workspace) {
  if (const auto plan = ShortTopKPlan::of(problem)) {
    launch_short_topk(queue, problem, *plan);
  } else {
    (problem.wide ? launch_all<double> : launch_all<float>)(queue, problem, workspace);
  }
}

}  // namespace softfuse::cuda
