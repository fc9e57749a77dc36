// softmax_topk of rows that some lanes of a warp can hold, as in a router of experts.
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/online_softmax.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/topk/choices.cuh"
#include "cuda/topk/ranking.cuh"

namespace softfuse::cuda {
namespace {

// A warp raises a bar, bit by bit, until no more keys pass it than there is `room` for, and ranks
// those. Returns false if too many tie.
template <int kSlots, class EntryOf>
__device__ __forceinline__ bool try_to_rank(const Rank<float>::Key (&keys)[kSlots], int k, int room,
                                            const EntryOf& entry_at, Entry<float>* candidates,
                                            Choice* choices) {
  using Key = Rank<float>::Key;
  Key bar = Rank<float>::kAbsent;
  int count = room + 1;
#pragma unroll 1
  for (Key bit = Rank<float>::kSign; bit != 0 && count > room; bit /= 2) {
    int passing = 0;
#pragma unroll
    for (const Key key : keys) passing += key >= (bar | bit) ? 1 : 0;
    passing = __reduce_add_sync(~0U, passing);
    if (passing < k) continue;
    bar |= bit;
    count = passing;
  }
  if (count > room) return false;

  int placed = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const unsigned passing = __ballot_sync(~0U, keys[slot] >= bar);
    const int before = __popc(passing & ((1U << lane_index()) - 1));
    if (keys[slot] >= bar)
      candidates[placed + before] = entry_of<float>(keys[slot], entry_at(slot));
    placed += __popc(passing);
  }
  const int padded = round_up(count, kCounted);
  if (count + lane_index() < padded) candidates[count + lane_index()] = 0;
  __syncwarp();
#pragma unroll 1
  for (int i = lane_index(); i < count; i += kWarpSize) {
    const Entry<float> own = candidates[i];
    const int rank = count_above(candidates, padded, own);
    if (rank < k) choices[rank] = {key_of(own), static_cast<int>(place_of(own))};
  }
  return true;
}

// The lanes leave the row's k choices, and all get what turns those into results.
template <int kSlots, bool kPlain>
__device__ __forceinline__ Normaliser<float> choose(const TopKProblem& problem, int64_t index,
                                                    const ShortTopKPlan& plan,
                                                    Entry<float>* candidates, Choice* choices) {
  const int lanes = plan.lanes;
  const int lane = lane_index() & (lanes - 1);
  const int first = lane * kFragmentSize;
  const int pitch = lanes * kFragmentSize;
  const GlobalFragment<kSlots, kFragmentSize, RowKind::kOneAxis> fragment(
      problem.entries, first, 0, static_cast<int>(problem.length()) - first, pitch);
  ThreadScores<float, kSlots, kFragmentSize> scores;
  float slopes[kSlots] = {};
  const SourceRow<float> row = problem.row<float>(index);
  if constexpr (kPlain) {
    fragment.load(problem.x, row.x_offset, scores.values);
    fragment.hide(scores.values);
  } else {
    problem.read<Until::kRanking>(row, fragment, scores.values, slopes);
  }
  Rank<float>::Key keys[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    keys[i] =
        fragment.holds(i) ? Rank<float>::of(scores.values[i], slopes[i]) : Rank<float>::kAbsent;
  }
  if (!kPlain) problem.after_ranking(row.scorer).apply(fragment, scores.values);
  const LaneScope scope(lanes);
  State<float> state = scores.reduce(scope);

  const auto k = static_cast<int>(problem.k);
  const auto entry_at = [&](unsigned slot) {
    return first + static_cast<int>(slot / kFragmentSize * pitch + slot % kFragmentSize);
  };
  if (plan.candidates == 0 ||
      !try_to_rank(keys, k, plan.candidates, entry_at, candidates, choices)) {
#pragma unroll 1
    for (int place = 0; place < k; ++place) {
      const Choice best = take_best(keys, lanes, entry_at);
      if (lane == 0) choices[place] = best;
    }
  }
  __syncwarp();
  if (problem.renormalize) {
    state = merge<float>(scope, ceil_div(k - lane, lanes), [&](int i) {
      const float ranked = choices[lane + i * lanes].score();
      return state_of_score<float>(score_of_ranked<kPlain>(problem, index, ranked));
    });
  }
  return problem.normaliser(state);
}

template <int kSlots, bool kPlain>
__global__ __launch_bounds__(kShortTopKThreads) void short_topk_kernel(
    int64_t first_block, const __grid_constant__ TopKProblem problem, ShortTopKPlan plan) {
  const int lane_bits = __ffs(plan.lanes) - 1;
  const int most_rows = kWarpSize >> lane_bits;
  const int warp = warp_index();
  const int64_t first_row = ((first_block + blockIdx.x) * warp_count() + warp) * most_rows;
  const auto rows = static_cast<int>(clamped(problem.rows.count - first_row, 0, most_rows));
  const auto k = static_cast<int>(problem.k);
  auto* candidates = reinterpret_cast<Entry<float>*>(dynamic_shared_memory());
  Choice* choices =
      reinterpret_cast<Choice*>(candidates + warp_count() * plan.candidates) + warp * most_rows * k;
  let_next_kernel_start();
  if (rows == 0) return;

  const int own = lane_index() >> lane_bits;
  const Normaliser<float> normaliser =
      choose<kSlots, kPlain>(problem, first_row + min(own, rows - 1), plan,
                             candidates + warp * plan.candidates, choices + own * k);

  // The warp's results are neighbours in memory, whichever rows they belong to.
  const float inverse_k = 1.0F / static_cast<float>(k);
#pragma unroll 1
  for (int done = 0; done < rows * k; done += kWarpSize) {
    const int item = done + lane_index();
    const auto row = static_cast<int>((static_cast<float>(item) + 0.5F) * inverse_k);
    const Normaliser<float> of_row{__shfl_sync(~0U, normaliser.max, row << lane_bits),
                                   __shfl_sync(~0U, normaliser.factor, row << lane_bits)};
    if (row >= rows) continue;
    const Choice choice = choices[item];
    const float score = score_of_ranked<kPlain>(problem, first_row + row, choice.score());
    problem.write(first_row + row, item - row * k, score, choice.entry, of_row);
  }
}

template <bool kPlain>
auto kernel_for(int slots) {
  if (slots == kManyTopKSlots) return short_topk_kernel<kManyTopKSlots, kPlain>;
  return slots == kFragmentSize ? short_topk_kernel<kFragmentSize, kPlain>
                                : short_topk_kernel<2 * kFragmentSize, kPlain>;
}

}  // namespace

void launch_short_topk(const Queue& queue, const TopKProblem& problem, const ShortTopKPlan& plan) {
  const int rows = kShortTopKThreads / plan.lanes;
  // Not dependent: started early, its blocks would crowd onto the few multiprocessors that a
  // product leaves free.
  const Grid grid{
      .blocks = ceil_div(problem.rows.count, rows),
      .threads = kShortTopKThreads,
      .shared_bytes = static_cast<int>(
          rows * (problem.k * sizeof(Choice) + plan.candidates * sizeof(Entry<float>)))};
  launch((problem.has_score_options() ? kernel_for<false> : kernel_for<true>)(plan.slots), queue,
         grid, problem, plan);
}

}  // namespace softfuse::cuda
