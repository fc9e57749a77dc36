// The part of a call that the linear operations share: the arrays that make the logits.
#pragma once

#include "core/linear.h"
#include "ops/source_call.h"
#include "softfuse/linear.h"

namespace softfuse {

// Checks the shapes of x and the weight, and gives that of the logits.
Dims logit_shape(std::string_view operation, const LinearInputs& inputs);

// An array as a matrix of its last axis and all the others. It is a copy in `arena` if no such
// matrix exists, if that is faster for so many `uses` of each element, or with `only_finite`.
Patch as_factor(const Backend& backend, Arena& arena, const ConstView& array, int64_t uses,
                bool only_finite = false);

class LinearCall {
 public:
  // The source's x has the shape of the logits.
  LinearCall(SourceCall& source, const LinearInputs& inputs, bool tf32, Logits& logits);

  [[nodiscard]] const ConstView& x() const { return x_; }
  [[nodiscard]] const ConstView& weight() const { return weight_; }

  // A step for Backend::perform().
  void take_factors(const Backend& backend, Arena& arena) const;

 private:
  Logits& logits_;
  const ConstView& x_;
  const ConstView& weight_;
};

}  // namespace softfuse
