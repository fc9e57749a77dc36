// The part of a call that the linear operations share: the arrays that make the logits.
#pragma once

#include "core/linear/linear.h"
#include "ops/common/source_call.h"
#include "softfuse/linear.h"

namespace softfuse {

// Checks the shapes of x and the weight, and gives that of the logits.
Dims logit_shape(std::string_view operation, const LinearInputs& inputs);

// Stands for the logits, which are never in memory.
ConstView absent_logits(std::string_view operation, const LinearInputs& inputs);

// A loss lets a 16-bit x meet a float32 weight. This then has a stand-in for its float32 copy.
LinearInputs widened(LinearInputs inputs);

// Whether x has so few rows that their logits are made in float64 for a backward pass.
bool has_few_float_rows(const ConstView& x);

class LinearCall {
 public:
  // The source's x has the shape of the logits.
  LinearCall(SourceCall& source, const LinearInputs& inputs, bool tf32, Logits& logits);

  [[nodiscard]] const ConstView& x() const { return x_; }
  [[nodiscard]] const ConstView& weight() const { return weight_; }

  // A step for Backend::perform(). If they are those of a `softmax`, its kernel may spare x a copy.
  void take_factors(const Backend& backend, Arena& arena,
                    const LinearProblem* softmax = nullptr) const;

 private:
  Logits& logits_;
  const ConstView& x_;
  const ConstView& weight_;
};

}  // namespace softfuse
