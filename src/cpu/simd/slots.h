// Which entries a fragment has and holds.
#pragma once

#include <cstdint>

#include "core/layout.h"

namespace softfuse::cpu {

// This is compiled for the baseline, like the lambdas of core/. Those could not inline a method of
// another instruction set, and a call in a loop keeps it from being vectorised.
class Slots {
 public:
  SOFTFUSE_INLINE Slots(int64_t first, int count) : first_(first), count_(count), end_(count) {}

  [[nodiscard]] SOFTFUSE_INLINE int count() const { return count_; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t entry(int slot) const { return first_ + slot; }
  [[nodiscard]] SOFTFUSE_INLINE bool holds(int slot) const { return slot >= begin_ && slot < end_; }
  [[nodiscard]] SOFTFUSE_INLINE bool is_empty() const { return begin_ == end_; }

 protected:
  [[nodiscard]] SOFTFUSE_INLINE int first_held() const { return begin_; }
  [[nodiscard]] SOFTFUSE_INLINE int end_of_held() const { return end_; }

  SOFTFUSE_INLINE void hold_only(Span span) {
    begin_ = static_cast<int>(clamped(span.first - first_, begin_, end_));
    end_ = static_cast<int>(clamped(span.last - first_, begin_, end_));
  }

 private:
  int64_t first_;
  int count_;
  int begin_ = 0;
  int end_;
};

}  // namespace softfuse::cpu
