#include "ops/linear/call.h"

#include "ops/linear/products.h"

namespace softfuse {

Dims logit_shape(std::string_view operation, const LinearInputs& inputs) {
  const Checks checks(operation, inputs.x.device);
  Dims shape = checks.input("x", inputs.x).shape;
  const ConstView weight = checks.input("weight", inputs.weight);
  checks.dtype("weight", weight, inputs.x.dtype);
  if (shape.empty()) checks.fail("x is 0-d; expected (..., features)");
  int64_t& last = shape[shape.size() - 1];
  if (weight.shape.size() != 2 || weight.shape[1] != last) {
    const bool is_swapped = weight.shape.size() == 2 && weight.shape[0] == last;
    checks.fail("weight has shape ", weight.shape, "; expected (classes, ", last,
                ") for x of shape ", shape, is_swapped ? ", as its transpose has" : "");
  }
  last = weight.shape[0];
  return shape;
}

ConstView absent_logits(std::string_view operation, const LinearInputs& inputs) {
  return {.data = nowhere(),
          .dtype = inputs.x.dtype,
          .shape = logit_shape(operation, inputs),
          .device = inputs.x.device};
}

LinearInputs widened(LinearInputs inputs) {
  if (size_of(inputs.x.dtype) == 2 && inputs.weight.dtype == DType::kFloat32) {
    inputs.x = {nowhere(), DType::kFloat32, inputs.x.shape, {}, inputs.x.device};
  }
  return inputs;
}

// Beside a heavy entry, the logits' gradient is what is left of terms that cancel. Over many rows
// their rounding evens out.
bool has_few_float_rows(const ConstView& x) {
  constexpr int64_t kManyRows = 32;
  return x.dtype == DType::kFloat32 &&
         element_count(x.shape) / kManyRows < x.shape[x.shape.size() - 1];
}

LinearCall::LinearCall(SourceCall& source, const LinearInputs& inputs, bool tf32, Logits& logits)
    : logits_(logits),
      x_(source.input("x", inputs.x)),
      weight_(source.input("weight", inputs.weight)) {
  logits.tf32 = tf32;
  if (inputs.bias) {
    const ConstView& bias = source.input("bias", *inputs.bias);
    source.checks().shape("bias", bias, {weight_.shape[0]});
    source.layout().bind(logits.bias, bias);
  }
  if (inputs.residual) {
    const ConstView& residual = source.input("residual", *inputs.residual);
    source.checks().broadcasts("residual", residual, source.x().shape);
    source.layout().bind(logits.residual, residual);
  }
}

void LinearCall::take_factors(const Backend& backend, Arena& arena,
                              const LinearProblem* softmax) const {
  const int64_t rows = element_count(Dims(std::span(x_.shape.begin(), x_.shape.size() - 1)));
  logits_.weight = as_factor(backend, arena, weight_, uses_for(rows, logits_.is_invariant));
  if (softmax != nullptr) {
    logits_.x = as_matrix(x_).value_or(MatrixView{});
    if (backend.reads_transposed_x(*softmax)) return;
  }
  logits_.x = as_inputs(backend, arena, x_, uses_for(weight_.shape[0], logits_.is_invariant));
}

}  // namespace softfuse
