// The fixed order in which a row's states merge.
#pragma once

#include <bit>
#include <cstdint>

#include "core/state.h"

namespace softfuse::cpu {

// Chunks merge pairwise, in a tree that splits [first, last) after the largest power of two. Its
// shape depends on the row's length alone, whichever threads compute the subtrees.
inline int64_t tree_middle(int64_t first, int64_t last) {
  return first + static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(last - first - 1)));
}

// The merge of state_at(i) over [first, last) in that tree. It asks for them in order.
template <class StateAt>
State<double> merge_in_order(int64_t first, int64_t last, const StateAt& state_at) {
  if (last - first == 1) return state_at(first);
  const int64_t middle = tree_middle(first, last);
  const State<double> earlier = merge_in_order(first, middle, state_at);
  return merge(earlier, merge_in_order(middle, last, state_at));
}

}  // namespace softfuse::cpu
