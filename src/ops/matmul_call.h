// The part of a call that softmax_matmul and its backward pass share: a, v and their batch.
#pragma once

#include <span>

#include "core/matmul.h"
#include "ops/source_call.h"
#include "softfuse/matmul.h"

namespace softfuse {

// The view as the last two axes of a stack whose strides are yet to be set.
Stack stack_of(const ConstView& view);

class MatmulCall {
 public:
  struct Result {
    Stack* stack;
    const ConstView* view;
  };

  MatmulCall(std::string_view operation, const ConstView& a, const ConstView& v,
             const MatmulOptions& options, MatmulSource& problem);

  [[nodiscard]] SourceCall& source() { return source_; }
  [[nodiscard]] const Checks& checks() const { return source_.checks(); }
  [[nodiscard]] const Dims& score_shape() const { return source_.x().shape; }
  [[nodiscard]] const Dims& out_shape() const { return out_shape_; }

  // Lays the problem out, with its arrays of the result's shape. If `joins`, matrices that share
  // their v may become one, which has fewer tiles of rows to fill.
  void finish(std::initializer_list<Result> results, bool joins);

 private:
  MatmulSource& problem_;
  SourceCall source_;
  const ConstView& v_;
  Dims out_shape_;
};

}  // namespace softfuse
