// Splits an array's axes into rows and entries, and lays out every array of a call along them.
#pragma once

#include <array>
#include <bitset>
#include <optional>

#include "core/source.h"
#include "ops/common/axis_list.h"
#include "ops/common/checks.h"
#include "softfuse/rows.h"

namespace softfuse {

using AxisSet = std::bitset<kMaxRank>;

AxisSet resolve(const Checks& checks, const Axes& dim, const Dims& shape);
Dims shape_without(const Dims& shape, const AxisSet& reduced, bool keepdim);

// A problem's operands are bound to checked views one by one, and finish() gives them their
// strides. They must stay where they are until then.
class RowLayout {
 public:
  RowLayout(const Checks& checks, const Dims& shape, const Axes& dim);

  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] const Dims& row_shape() const { return row_shape_; }
  [[nodiscard]] const AxisSet& reduced() const { return reduced_; }

  // Broadcast from the last axis. The first one bound decides the order in memory.
  void bind(Matrix& matrix, const ConstView& view);
  // A per-row array, or one whose reduced axes have size 1.
  void bind(Operand& operand, const ConstView& view);
  // Strides that turn a row into its index along `axis` or, without one, in row-major order.
  void bind_index(Strides& strides, std::optional<std::size_t> axis = {});
  // The same in row-major order over some of the rows' axes, which `counted` numbers among those.
  void bind_index_over(Strides& strides, const AxisSet& counted);

  // In logical order, the rows must fit a kernel's axes.
  void finish(ScoreSource& problem, Order rows, Order entries);

  // See AxisList::for_each_batch.
  template <class Launch>
  void for_each_batch(const Launch& launch) const {
    rows_.for_each_batch(std::span(operands_.data(), count_), launch);
  }

 private:
  template <class Step>
  void add(Operand* operand, Strides* rows, Strides* entries, const Step& step);

  const Checks& checks_;
  Dims shape_;
  AxisSet reduced_;
  Dims row_shape_;
  std::size_t count_ = 0;
  std::array<AxisList::Steps, kMaxRank> steps_;
  std::array<Operand*, AxisList::kMostArrays> operands_;  // Null for an index.
  std::array<Strides*, AxisList::kMostArrays> row_strides_;
  std::array<Strides*, AxisList::kMostArrays> entry_strides_;  // Null for a per-row array.
  AxisList rows_{0, Order::kMemory};
};

// The axes as a kernel steps along them; an error that begins with `what` if they are too many.
Extent checked_extent(const Checks& checks, std::string_view what, AxisList& axes);

}  // namespace softfuse
