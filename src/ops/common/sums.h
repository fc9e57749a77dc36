// Adds up terms that kernels left in the workspace.
#pragma once

#include "core/sums.h"
#include "ops/common/backend.h"

namespace softfuse {

class Summation {
 public:
  // The terms are a dense array of `shape`. `out` is 0-d or lines up with their first axes, and
  // each of its elements sums the terms that it would be broadcast to.
  Summation(const Checks& checks, const Dims& shape, const ConstView& out);
  // The terms are one dense array over `kept` after another.
  Summation(const Extent& kept, int64_t arrays, const Operand& out);

  // Divides by the sum of the terms' weights, which also goes to `total_weight` if present.
  void make_mean(const Operand& total_weight);

  void place(Arena& arena);
  [[nodiscard]] double* terms() const { return terms_; }
  [[nodiscard]] double* weights() const { return weights_; }

  void run(const Backend& backend) const;

 private:
  SumMap first_;
  double* terms_ = nullptr;  // Each followed by the partial sums of every level.
  double* weights_ = nullptr;
};

}  // namespace softfuse
