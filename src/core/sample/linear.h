// A draw without filters from logits that are never in memory.
#pragma once

#include "core/linear/linear.h"
#include "core/sample/sample.h"

namespace softfuse {

// The product leaves each chunk's summary, and the place of the entry that a draw would take if it
// chose that chunk. The source's own x is absent.
struct LinearSampleProblem : SampleProblem {
  Logits logits{};
  std::uint8_t* picks = nullptr;
};

}  // namespace softfuse
