// What a team of one thread does for its reductions and barriers: see ranked.h. It is also its
// lanes.
#pragma once

#include "core/topk/ranked_row.h"

namespace softfuse {

struct LoneTeam : ThreadScope {
  static constexpr int kMostThreads = 1;

  // Memory that all of a team's threads see, and that starts as anything.
  template <class T>
  class Shared {
   public:
    SOFTFUSE_INLINE Shared() {}  // NOLINT(modernize-use-equals-default): that may zero the value.
    SOFTFUSE_INLINE T* operator->() { return &value_; }

   private:
    T value_;
  };

  SOFTFUSE_INLINE static int rank() { return 0; }
  SOFTFUSE_INLINE static int size() { return 1; }
  SOFTFUSE_INLINE static int group() { return 0; }  // Of lanes.
  SOFTFUSE_INLINE static int groups() { return 1; }
  SOFTFUSE_INLINE static LoneTeam lanes() { return {}; }
  SOFTFUSE_INLINE static bool leads() { return true; }
  SOFTFUSE_INLINE static void sync() {}
  SOFTFUSE_INLINE static void await_earlier_steps() {}

  // Up to and with its own. `total` gets that of all.
  template <class Amount>
  SOFTFUSE_INLINE static Amount running_sum(Amount own, Amount& total) {
    return total = own;
  }

  // To shared memory. Returns what was there.
  template <class Amount>
  SOFTFUSE_INLINE static Amount add(Amount& sum, Amount term) {
    return (sum += term) - term;
  }
  // To memory that all teams see.
  SOFTFUSE_INLINE static void add_to_row(Mass& sum, Mass term) { sum += term; }
};

}  // namespace softfuse
