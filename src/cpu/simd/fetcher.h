// Fetches a product's next operand while it works on the present one.
#pragma once

#include <cstdint>

#include "core/product.h"
#include "cpu/simd/sizes.h"

namespace softfuse::cpu {

class Fetcher {
 public:
  Fetcher() = default;
  explicit Fetcher(const MatrixView& operand) {
    const MatrixView lines = operand.is_transposed() ? operand.transposed() : operand;
    if (lines.column_step != 1 || lines.columns == 0) return;
    start_ = reinterpret_cast<std::uintptr_t>(lines.data);
    step_ = lines.row_step * size_of(lines.dtype);
    const int64_t bytes = lines.columns * size_of(lines.dtype);
    const bool is_aligned = (start_ | step_) % kCacheLine == 0;
    bytes_ = round_up(bytes, kCacheLine) + (is_aligned ? 0 : kCacheLine);
    left_ = lines.rows * bytes_ / kCacheLine;
  }

  void spread_over(int64_t turns) {
    if (left_ > 0) per_turn_ = ceil_div(left_, std::max<int64_t>(turns, 1));
  }

  [[gnu::always_inline]] void take_turn() {
    for (int64_t i = std::min(per_turn_, left_); i > 0; --i, --left_) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(start_ + at_), 0, 2);
      at_ += kCacheLine;
      if (at_ < bytes_) continue;
      at_ = 0;
      start_ += step_;
    }
  }

 private:
  std::uintptr_t start_ = 0;  // Of the present row.
  int64_t at_ = 0;
  int64_t step_ = 0;
  int64_t bytes_ = 0;
  int64_t left_ = 0;  // In cache lines.
  int64_t per_turn_ = 0;
};

}  // namespace softfuse::cpu
