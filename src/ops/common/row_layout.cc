#include "ops/common/row_layout.h"

#include <algorithm>

#include "ops/common/overlap.h"

namespace softfuse {

AxisSet resolve(const Checks& checks, const Axes& dim, const Dims& shape) {
  AxisSet reduced;
  const std::optional<Dims>& listed = dim.listed();
  if (!listed) return reduced.set();
  // As in PyTorch, a 0-d array is one row of one entry.
  const auto rank = std::max<int64_t>(static_cast<int64_t>(shape.size()), 1);
  for (const int64_t axis : *listed) {
    if (axis < -rank || axis >= rank) {
      checks.fail<std::out_of_range>("dim is ", axis, "; expected ", -rank, " to ", rank - 1,
                                     " for shape ", shape);
    }
    const auto index = static_cast<std::size_t>(axis < 0 ? axis + rank : axis);
    if (reduced[index]) checks.fail("dim is ", *listed, "; expected each axis at most once");
    reduced[index] = true;
  }
  return reduced;
}

Dims shape_without(const Dims& shape, const AxisSet& reduced, bool keepdim) {
  Dims result;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (!reduced[axis] || keepdim) result.push_back(reduced[axis] ? 1 : shape[axis]);
  }
  return result;
}

Extent checked_extent(const Checks& checks, std::string_view what, AxisList& axes) {
  axes.simplify();
  if (axes.rank() > kMaxAxes) {
    checks.fail(what, " ", axes.rank(), " axes that are not evenly spaced in memory; ",
                "expected at most ", kMaxAxes, " (a contiguous copy has one)");
  }
  return axes.extent();
}

RowLayout::RowLayout(const Checks& checks, const Dims& shape, const Axes& dim)
    : checks_(checks),
      shape_(shape),
      reduced_(resolve(checks, dim, shape)),
      row_shape_(shape_without(shape, reduced_, false)) {}

// `step(axis, row_axis)` is the array's stride along an axis of the whole shape.
template <class Step>
void RowLayout::add(Operand* operand, Strides* rows, Strides* entries, const Step& step) {
  operands_.at(count_) = operand;
  row_strides_[count_] = rows;
  entry_strides_[count_] = entries;
  for (std::size_t axis = 0, row_axis = 0; axis < shape_.size(); ++axis) {
    steps_[axis][count_] = reduced_[axis] && entries == nullptr ? 0 : step(axis, row_axis);
    row_axis += reduced_[axis] ? 0 : 1;
  }
  ++count_;
}

void RowLayout::bind(Matrix& matrix, const ConstView& view) {
  matrix = {operand_of(view)};
  if (!is_empty(view)) matrix.end = end_of(view);
  add(&matrix, &matrix.strides, &matrix.entries, [&](std::size_t axis, std::size_t /*row_axis*/) {
    return broadcast_stride(view, axis, shape_.size());
  });
}

void RowLayout::bind(Operand& operand, const ConstView& view) {
  operand = operand_of(view);
  add(&operand, &operand.strides, nullptr, [&](std::size_t axis, std::size_t row_axis) {
    return broadcast_stride(view, view.shape.size() == shape_.size() ? axis : row_axis);
  });
}

void RowLayout::bind_index(Strides& strides, std::optional<std::size_t> axis) {
  if (!axis) {
    bind_index_over(strides, AxisSet().set());
    return;
  }
  add(nullptr, &strides, nullptr,
      [&](std::size_t each, std::size_t /*row_axis*/) -> int64_t { return each == *axis ? 1 : 0; });
}

void RowLayout::bind_index_over(Strides& strides, const AxisSet& counted) {
  const Dims dense = dense_strides(shape_without(row_shape_, ~counted, true));
  add(nullptr, &strides, nullptr, [&](std::size_t /*axis*/, std::size_t row_axis) {
    return counted[row_axis] ? dense[row_axis] : 0;
  });
}

void RowLayout::finish(ScoreSource& problem, Order rows, Order entries) {
  rows_.configure(count_, rows);
  AxisList entry_axes(count_, entries);
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    (reduced_[axis] ? entry_axes : rows_).add(shape_[axis], steps_[axis]);
  }
  problem.entries = checked_extent(checks_, "dim covers", entry_axes);
  // Batches move addresses, not indices.
  const bool has_index = std::count(operands_.begin(), operands_.begin() + count_, nullptr) > 0;
  if (rows == Order::kLogical || has_index) {
    problem.rows = checked_extent(checks_, "the rows lie along", rows_);
  } else {
    rows_.simplify();
    problem.rows = rows_.extent();
  }
  for (std::size_t i = 0; i < count_; ++i) {
    *row_strides_[i] = rows_.strides(i);
    if (entry_strides_[i] != nullptr) *entry_strides_[i] = entry_axes.strides(i);
  }
}

}  // namespace softfuse
