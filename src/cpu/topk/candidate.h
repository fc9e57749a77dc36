// The entries that top-k sets aside.
#pragma once

#include <algorithm>
#include <cstdint>

namespace softfuse::cpu {

// An entry that top-k may choose. The better one sorts first.
struct Candidate {
  std::uint64_t key;
  int64_t index;

  friend bool operator<(const Candidate& a, const Candidate& b) {
    return a.key != b.key ? a.key > b.key : a.index < b.index;
  }
};

// So many candidates are cut down to the best k.
inline int64_t most_candidates(int64_t k) { return 2 * std::max<int64_t>(k, 16); }

inline int64_t room_for_choice(int64_t k, int64_t entries) {
  return std::min(most_candidates(k), entries);
}

}  // namespace softfuse::cpu
