#include "ops/linear/products.h"

#include "ops/common/copies.h"
#include "ops/common/overlap.h"
#include "ops/common/row_layout.h"
#include "ops/common/sums.h"

namespace softfuse {
namespace {

ConstView as_view(const MatrixView& matrix, Device device) {
  return {matrix.data,
          matrix.dtype,
          {matrix.rows, matrix.columns},
          {matrix.row_step, matrix.column_step},
          device};
}

MatrixView copy_of(const Backend& backend, Arena& arena, const ConstView& array, bool only_finite) {
  const View target = take_array(arena, array.shape, array.dtype, array.device);
  copy(backend, arena, array, target, {}, only_finite);
  return as_matrix(target).value_or(MatrixView{});
}

}  // namespace

std::optional<MatrixView> as_matrix(const ConstView& array) {
  const std::size_t last = array.shape.size() - 1;
  AxisList rows(1, Order::kLogical);
  for (std::size_t axis = 0; axis < last; ++axis)
    rows.add(array.shape[axis], {array.strides[axis]});
  rows.simplify();
  if (rows.rank() > 1) return std::nullopt;
  MatrixView matrix{operand_of(array).data,  array.dtype,
                    rows.extent().count,     array.shape[last],
                    rows.strides(0).step[0], array.strides[last]};
  // Steps that are never taken get the values that kernels like best.
  if (matrix.columns <= 1) matrix.column_step = 1;
  if (matrix.rows <= 1) matrix.row_step = round_up(matrix.columns, Arena::kAlignment);
  return matrix;
}

MatrixView as_factor(const Backend& backend, Arena& arena, const ConstView& array, int64_t uses,
                     bool only_finite) {
  const std::optional<MatrixView> matrix = as_matrix(array);
  if (matrix && (is_empty(array) || !(only_finite || backend.prefers_copy(*matrix, uses)))) {
    return *matrix;
  }
  if (!matrix || !matrix->is_transposed()) return copy_of(backend, arena, array, only_finite);
  return copy_of(backend, arena, as_view(matrix->transposed(), array.device), only_finite)
      .transposed();
}

MatrixView as_inputs(const Backend& backend, Arena& arena, const ConstView& x, int64_t uses) {
  const std::optional<MatrixView> matrix = as_matrix(x);
  if (matrix && matrix->is_transposed() && backend.prefers_rows(*matrix, uses)) {
    return copy_of(backend, arena, x, false);
  }
  return as_factor(backend, arena, x, uses);
}

void multiply(const Backend& backend, Arena& arena, ProductProblem& problem) {
  Logits& logits = problem.logits;
  if (logits.height() == 0 || logits.classes() == 0) return;
  problem.entries = {.count = logits.classes(), .size = {logits.classes()}};
  problem.wide |= logits.x.dtype == DType::kFloat64 || problem.out.dtype == DType::kFloat64;
  logits.parts = 1;
  logits.set_tiling(backend.tiling(problem));

  // A small result of a long sum is split along that.
  const Arena::Loan loan(arena);
  const int64_t elements = logits.height() * logits.classes();
  if (problem.may_have_parts()) {
    logits.parts = logits.tiling.parts_for(logits.work_tiles(), logits.steps(),
                                           elements * int64_t{sizeof(double)});
  }
  if (logits.parts == 1) {
    backend.run_in(arena, problem);
    return;
  }
  Operand out = problem.out;
  out.strides = {{problem.out.entries.step[0], problem.out.strides.step[0]}};
  Summation sum({.rank = 2, .count = elements, .size = {logits.classes(), logits.height()}},
                logits.parts, out);
  sum.place(arena);
  problem.terms = sum.terms();
  backend.run_in(arena, problem);
  sum.run(backend);
}

void multiply_into(const Backend& backend, Arena& arena, ProductProblem problem,
                   const ConstView& out) {
  const std::size_t last = out.shape.size() - 1;
  AxisList rows(1, Order::kLogical);
  for (std::size_t axis = 0; axis < last; ++axis) rows.add(out.shape[axis], {out.strides[axis]});
  problem.rows = checked_extent(backend.checks(), "a gradient has", rows);
  problem.out = {{operand_of(out).data, out.dtype, rows.strides(0)}, {{out.strides[last]}}};
  multiply(backend, arena, problem);
}

}  // namespace softfuse
