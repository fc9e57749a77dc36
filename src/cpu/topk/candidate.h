// The entries that top-k sets aside.
#pragma once

#include <cstdint>

#include "cpu/simd/sizes.h"

namespace softfuse::cpu {

// An entry that top-k may choose. The better one sorts first.
struct Candidate {
  std::uint64_t key;
  int64_t index;

  friend bool operator<(const Candidate& a, const Candidate& b) {
    return a.key != b.key ? a.key > b.key : a.index < b.index;
  }
};

// Under 2k candidates wait for the next fragment's.
inline int64_t room_for_choice(int64_t k, int64_t entries) {
  return clamped(2 * k + kFragmentSize, 0, entries);
}

}  // namespace softfuse::cpu
