// A matrix whose rows lie anywhere.
#pragma once

#include <cstddef>

#include "core/layout.h"

namespace softfuse::cpu {

// Of a weight that is read where it lies, side by side.
inline constexpr int kLinesAtOnce = 8;

// Of a list. The hardware foresees none of its rows, so they are fetched from further off.
inline constexpr int kListedAhead = 16;

struct RowList {
  const std::byte* const* starts;  // Followed by kListedAhead more, which are only prefetched.
  DType dtype;
  int64_t rows;
  int64_t columns;
};

}  // namespace softfuse::cpu
