// Checks the score options and turns them into scorers.
#pragma once

#include "core/scores.h"
#include "ops/common/checks.h"
#include "softfuse/scores.h"

namespace softfuse {

struct Scorers {
  Scorer<float> narrow;
  Scorer<double> wide;
  bool needs_wide;  // Float arithmetic would not do for these options.
};

// What an operation does with its scores.
struct ScoreUse {
  // A row's max goes into or comes from a state or a saved array, which may be float32.
  bool shares_max = true;
  bool ranks = false;          // Top-k of exact inputs.
  bool may_be_greedy = false;  // A temperature may be 0, and the scorers then have 1.
  // Only logsumexp needs the size of an enormous score, and not its order.
  Overflow overflow = Overflow::kKeepsOrder;
};

// From the options that are numbers. `float64` says whether the call's scores are.
Scorers make_scorers(const Checks& checks, const ScoreOptions& options, ScoreUse use, bool float64);

// Reads a temperature array in host memory. On CUDA a bad value makes its row NaN instead.
void check_temperatures(const Checks& checks, const ConstView& temperature, ScoreUse use);

}  // namespace softfuse
