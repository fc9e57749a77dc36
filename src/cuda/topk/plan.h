// How top-k shares out a row, and its workspace. Plain host code.
//
// A block chooses from a chunk of the row, and leaves a sorted list. Level by level, kListFanIn
// lists merge into one that is cut off at k, until a block can take all that are left.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/problems.h"
#include "core/topk/topk.h"
#include "cuda/common/limits.h"

namespace softfuse::cuda {

inline constexpr int kMaxTopKThreads = 512;
inline constexpr int kManyTopKSlots = 32;
inline constexpr int kListFanIn = 32;

// For few rows, one block finishes a row from lists of this many entries in all.
inline constexpr int kMostFinished = 8192;
inline constexpr int kMostFinishedK = 256;
inline constexpr int kMostFinishedRows = 256;

// The lists of one level. Keys and indices are separate arrays, each list `room` apart in them.
struct Lists {
  int64_t span;  // The entries that a list was chosen from; the last may have fewer.
  int64_t per_row;
  int64_t room;
  std::byte* keys;
  int64_t* indices;

  static Lists over(const TopKProblem& problem, int64_t span) {
    return {.span = span,
            .per_row = ceil_div(problem.length(), span),
            .room = std::min(problem.k, span),
            .keys = nullptr,
            .indices = nullptr};
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t length_of(const TopKProblem& problem, int64_t list) const {
    return clamped(problem.length() - list * span, 0, room);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t start_of(int64_t row, int64_t list) const {
    return (row * per_row + list) * room;
  }
};

// Short rows need no lists: some lanes of a warp hold one, and take its best entry k times over.
// For a larger k, a whole warp ranks the few entries that pass a bar.
inline constexpr int kShortTopKThreads = 128;

struct ShortTopKPlan {
  int slots;  // Entries per lane.
  int lanes;
  int candidates;  // That a warp has room to rank, if any.

  static std::optional<ShortTopKPlan> of(const TopKProblem& problem) {
    constexpr int kFewTurns = 16;
    constexpr int kMostTurns = 64;
    constexpr int kMostRanked = 128;
    if (problem.wide || problem.length() > int64_t{kWarpSize} * kManyTopKSlots) return std::nullopt;
    const int slots =
        std::max(power_of_two_above(ceil_div(problem.length(), kWarpSize)), kFragmentSize);
    const int lanes = power_of_two_above(ceil_div(problem.length(), slots));
    const auto k = static_cast<int>(problem.k);
    if (lanes == kWarpSize && k > kFewTurns && k <= kMostRanked)
      return ShortTopKPlan{slots, lanes, round_up(k + k / 4, kWarpSize)};
    if (slots == kManyTopKSlots || k > kMostTurns) return std::nullopt;
    return ShortTopKPlan{slots, lanes, 0};
  }
};

struct TopKPlan {
  int slots;  // Entries per thread.
  int threads;
  int chunk_length;

  // A block wants a few times as many threads as k, or its bar lets too many entries through.
  explicit TopKPlan(const TopKProblem& problem) {
    const bool many_slots = 2 * problem.k * kManyTopKSlots <=
                                at_most(problem.length(), kMaxTopKThreads / 2 * kManyTopKSlots) &&
                            problem.length() >= kWarpSize * kManyTopKSlots;
    slots = many_slots && !problem.wide ? kManyTopKSlots : kFragmentSize;
    if (!problem.wide && !many_slots && problem.length() > kFragmentSize * kMaxTopKThreads)
      slots = 2 * kFragmentSize;
    const int most = slots == kManyTopKSlots ? kMaxTopKThreads / 2 : kMaxTopKThreads;
    threads =
        std::max(kWarpSize, power_of_two_above(at_most(ceil_div(problem.length(), slots), most)));
    chunk_length = threads * slots;
  }
};

// The workspace: the chunks' states, and the lists of each level. Without memory, only its size.
struct ListLevels {
  State<double>* states;
  std::vector<Lists> levels;
  std::size_t bytes;

  ListLevels(const TopKProblem& problem, int64_t chunk_length, std::byte* memory)
      : states(reinterpret_cast<State<double>*>(memory)),
        levels{Lists::over(problem, chunk_length)} {
    const bool ends_early =
        !problem.wide && problem.k <= kMostFinishedK && problem.rows.count <= kMostFinishedRows;
    while (levels.back().per_row > (ends_early ? kMostFinished / levels.back().room : 1))
      levels.push_back(Lists::over(problem, levels.back().span * kListFanIn));
    const auto rows = static_cast<std::size_t>(problem.rows.count);
    bytes = rows * levels.front().per_row * sizeof(State<double>);
    for (Lists& lists : levels) {
      const std::size_t count = rows * lists.per_row * lists.room;
      if (memory != nullptr) {
        lists.indices = reinterpret_cast<int64_t*>(memory + bytes);
        lists.keys = memory + bytes + count * sizeof(int64_t);
      }
      bytes += count * sizeof(int64_t) + round_up(count * (problem.wide ? 8 : 4), sizeof(int64_t));
    }
  }
};

class Queue;

void launch_short_topk(const Queue& queue, const TopKProblem& problem, const ShortTopKPlan& plan);

// From the chunks' lists and states to the results.
void launch_list_merges(const Queue& queue, const TopKProblem& problem, const ListLevels& lists);

}  // namespace softfuse::cuda
