// Checks the score options and turns them into scorers.
#pragma once

#include "core/scores.h"
#include "ops/checks.h"
#include "softfuse/scores.h"

namespace softfuse {

struct Scorers {
  Scorer<float> narrow;
  Scorer<double> wide;
  bool needs_wide;  // An option is too large or too small for float arithmetic.
};

// From the options that are numbers. `float64` says whether scores may exceed float32's range.
Scorers make_scorers(const Checks& checks, const ScoreOptions& options, bool float64);

// Reads a temperature array in host memory. On CUDA a bad value makes its row NaN instead.
void check_temperatures(const Checks& checks, const ConstView& temperature);

}  // namespace softfuse
