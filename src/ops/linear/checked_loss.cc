#include "ops/linear/checked_loss.h"

#include "core/linear/row_maps.h"
#include "ops/common/copies.h"
#include "ops/linear/products.h"
#include "ops/loss/comparison.h"

namespace softfuse {
namespace {

RowOrder order_rows(const Backend& backend, Arena& arena, const LinearLoss& call) {
  const OrderMap map{call.source.rows, call.targets, arena.take<int>(call.source.rows.count),
                     arena.take<int>(1)};
  backend.run_map(map);
  return {map.order, {map.counted}};
}

MoveRowsMap rows_between(const Backend& backend, const LinearLoss& call, const Box& tile,
                         const ConstView& whole, const View& rows, bool has_factors) {
  const ConstView factors = has_factors ? columns_of(call.loss.options.saved.value().rows,
                                                     {kSavedPerRow - 1, kSavedPerRow})
                                        : whole;
  const std::size_t last = whole.shape.size() - 1;
  AxisList axes(2, Order::kLogical);
  for (std::size_t axis = 0; axis < last; ++axis) {
    axes.add(whole.shape[axis], {whole.strides[axis], factors.strides[axis]});
  }
  MoveRowsMap map{
      .rows = checked_extent(backend.checks(), "x has", axes),
      .whole = {{operand_of(whole).data, whole.dtype, axes.strides(0)}, {{whole.strides[last]}}},
      .tile = {operand_of(rows).data, rows.dtype, rows.shape[0], rows.shape[1], rows.strides[0]},
      .order = call.order.from(tile.first_row),
      .width = backend.map_shape().fragment_size};
  if (has_factors) map.row_factors = {operand_of(factors).data, factors.dtype, axes.strides(1)};
  return map;
}

}  // namespace

Dims LinearLoss::tiled_shape() const {
  return order.present() ? Dims{source.rows.count, source.length()} : shape;
}

Box LinearLoss::arguments_of(const Box& tile) const {
  return order.present() ? Box::whole(shape).with_classes(tile.classes()) : tile;
}

ReadyLoss::ReadyLoss(const Backend& backend, Arena& arena, const LinearLoss& call,
                     bool may_skip_rows)
    : call_(call) {
  if (call.skips_rows && may_skip_rows) call_.order = order_rows(backend, arena, call);
  if (call.teacher == nullptr) return;
  const Loss both =
      with_saved_rows(arena, call.loss, {nullptr, call.dtype(), call.shape, {}, call.device()});
  call_.loss = both.of_student();
  LinearLoss& teacher = teacher_.emplace(*call.teacher);
  teacher.loss = both.of_teacher();
  teacher.loss.options.score = call.teacher->loss.options.score;
  teacher.order = call_.order;
  call_.teacher = &teacher;
}

MatrixView rows_of_x(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& tile,
                     const RowsWanted& wanted) {
  ConstView x = call.arguments_of(tile).cut(call.inputs.x, Along::kRows);
  if (wanted.for_weight) x = call.trained(x);
  if (!call.order.present() && x.dtype == call.dtype()) {
    return wanted.for_weight
               ? as_factor(backend, arena, x, wanted.uses, true)
               : as_inputs(backend, arena, x, uses_for(wanted.uses, call.is_invariant));
  }
  Dims shape = tile.shape;
  shape[shape.size() - 1] = x.shape[x.shape.size() - 1];
  const View rows = take_array(arena, shape, call.dtype(), call.device());
  if (call.order.present()) {
    MoveRowsMap gather = rows_between(backend, call, tile, x, rows, wanted.has_factors);
    gather.only_finite = wanted.for_weight;
    backend.run_map(gather);
  } else {
    copy(backend, arena, x, rows, {}, wanted.for_weight);
  }
  return as_factor(backend, arena, rows, 0);
}

MatrixView classes_of_weight(const Backend& backend, Arena& arena, const LinearLoss& call,
                             const Box& tile, bool only_finite) {
  // The kernels that skip rows need it aligned, however few a tile has.
  const int64_t uses = call.order.present() ? call.source.rows.count : tile.rows();
  return as_factor(backend, arena, tile.cut(call.inputs.weight, Along::kClasses),
                   uses_for(uses, call.is_invariant), only_finite);
}

void scatter_rows(const Backend& backend, const LinearLoss& call, const Box& tile, const View& rows,
                  const View& gradient, bool has_factors) {
  MoveRowsMap scatter = rows_between(backend, call, tile, gradient, rows, has_factors);
  scatter.gathers = false;
  backend.run_map(scatter);
}

}  // namespace softfuse
