// Fetches what a product needs next while it works on its present operands.
#pragma once

#include <cstdint>

#include "core/product.h"
#include "cpu/simd/sizes.h"

namespace softfuse::cpu {

class MatrixFetcher {
 public:
  MatrixFetcher() = default;
  explicit MatrixFetcher(const MatrixView& operand) {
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

struct Fetcher {
  MatrixFetcher operand{};
  MatrixFetcher target{};  // Where the epilogue is going to write.

  void spread_over(int64_t turns) {
    operand.spread_over(turns);
    target.spread_over(turns);
  }

  [[gnu::always_inline]] void take_turn() {
    operand.take_turn();
    target.take_turn();
  }
};

}  // namespace softfuse::cpu
