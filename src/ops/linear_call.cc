#include "ops/linear_call.h"

#include "ops/copies.h"
#include "ops/overlap.h"

namespace softfuse {
namespace {

std::optional<Patch> as_matrix(const ConstView& array) {
  const std::size_t last = array.shape.size() - 1;
  AxisList rows(1, Order::kLogical);
  for (std::size_t axis = 0; axis < last; ++axis)
    rows.add(array.shape[axis], {array.strides[axis]});
  rows.simplify();
  if (rows.rank() > 1) return std::nullopt;
  Patch matrix{operand_of(array).data,  array.dtype,        rows.extent().count, array.shape[last],
               rows.strides(0).step[0], array.strides[last]};
  // Steps that are never taken get the values that kernels like best.
  if (matrix.columns <= 1) matrix.column_step = 1;
  if (matrix.rows <= 1) matrix.row_step = round_up(matrix.columns, Arena::kAlignment);
  return matrix;
}

ConstView as_view(const Patch& matrix, Device device) {
  return {matrix.data,
          matrix.dtype,
          {matrix.rows, matrix.columns},
          {matrix.row_step, matrix.column_step},
          device};
}

}  // namespace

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

Patch as_factor(const Backend& backend, Arena& arena, const ConstView& array, int64_t uses,
                bool only_finite) {
  const std::optional<Patch> matrix = as_matrix(array);
  if (matrix && (is_empty(array) || !(only_finite || backend.prefers_copy(*matrix, uses)))) {
    return *matrix;
  }
  const bool transposes = matrix && matrix->is_transposed();
  const ConstView source = transposes ? as_view(matrix->transposed(), array.device) : array;
  View target = scratch_view(source.shape, source.dtype, source.device);
  give_memory(arena, target);
  copy(backend, arena, source, target, only_finite);
  const Patch result = as_matrix(target).value_or(Patch{});
  return transposes ? result.transposed() : result;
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

void LinearCall::take_factors(const Backend& backend, Arena& arena) const {
  logits_.x = as_factor(backend, arena, x_, weight_.shape[0]);
  logits_.weight = as_factor(backend, arena, weight_, logits_.height());
}

}  // namespace softfuse
