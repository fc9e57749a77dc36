#include "ops/matmul_call.h"

#include <algorithm>
#include <ranges>

namespace softfuse {
namespace {

// `a`, with the leading axes of both operands.
ConstView broadcast_scores(std::string_view operation, const ConstView& given_a,
                           const ConstView& given_v) {
  const Checks checks(operation, given_a.device);
  const ConstView a = checks.input("a", given_a);
  const ConstView v = checks.input("v", given_v);
  checks.dtype("v", v, a.dtype);
  if (a.shape.size() < 2) checks.fail("a has shape ", a.shape, "; expected (..., m, n)");
  const int64_t keys = a.shape[a.shape.size() - 1];
  if (v.shape.size() < 2 || v.shape[v.shape.size() - 2] != keys) {
    checks.fail("v has shape ", v.shape, "; expected (..., ", keys, ", d) for a of shape ",
                a.shape);
  }

  const std::size_t rank = std::max(a.shape.size(), v.shape.size());
  ConstView result{.data = a.data, .dtype = a.dtype, .device = a.device};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const int64_t own = broadcast_size(a, axis, rank);
    const int64_t other = axis + 2 < rank ? broadcast_size(v, axis, rank) : 1;
    if (own != other && own != 1 && other != 1) {
      checks.fail("v has shape ", v.shape, "; expected leading axes that broadcast with a's, ",
                  a.shape);
    }
    result.shape.push_back(own == 1 ? other : own);
    result.strides.push_back(broadcast_stride(a, axis, rank));
  }
  return result;
}

}  // namespace

Stack stack_of(const ConstView& view) {
  const std::size_t rank = view.shape.size();
  const int64_t columns = view.shape[rank - 1];
  return {.first = {.data = operand_of(view).data,
                    .dtype = view.dtype,
                    .rows = view.shape[rank - 2],
                    .columns = columns,
                    .row_step = broadcast_stride(view, rank - 2),
                    .column_step = columns == 1 ? 1 : view.strides[rank - 1]}};
}

MatmulCall::MatmulCall(std::string_view operation, const ConstView& a, const ConstView& v,
                       const MatmulOptions& options, MatmulSource& problem)
    : problem_(problem),
      source_(operation, "a", broadcast_scores(operation, a, v), -1, options.score, problem),
      v_(source_.input("v", v)),
      out_shape_(score_shape()) {
  out_shape_[out_shape_.size() - 1] = v.shape[v.shape.size() - 1];
  problem.tf32 = options.tf32;
  source_.bind_dropout(options.dropout);
}

void MatmulCall::finish(std::initializer_list<Result> results, bool joins) {
  source_.finish(Order::kLogical);
  constexpr std::size_t kV = 1;
  std::array<Result, 5> arrays{{{&problem_.a, &source_.x()}, {&problem_.v, &v_}}};
  std::ranges::copy(results, arrays.begin() + 2);
  const auto used = std::span(arrays).first(2 + results.size());
  for (const Result& array : used) *array.stack = stack_of(*array.view);

  const std::size_t rank = score_shape().size();
  const auto steps_along = [&](std::size_t axis) {
    AxisList::Steps steps{};
    std::ranges::transform(used, steps.begin(), [&](const Result& array) {
      return broadcast_stride(*array.view, axis, rank);
    });
    return steps;
  };
  std::size_t axes = rank - 2;
  for (; joins && axes > 0; --axes) {
    const int64_t size = score_shape()[axes - 1];
    const AxisList::Steps steps = steps_along(axes - 1);
    const int64_t height = problem_.height();
    const auto continues = [&](std::size_t i) {
      return i == kV ? steps[i] == 0
                     : height == 1 || steps[i] == height * used[i].stack->first.row_step;
    };
    if (size == 1) continue;
    if (!std::ranges::all_of(std::views::iota(std::size_t{0}, used.size()), continues)) break;
    for (std::size_t i = 0; i < used.size(); ++i) {
      if (i == kV) continue;
      used[i].stack->first.rows *= size;
      if (height == 1) used[i].stack->first.row_step = steps[i];
    }
  }

  AxisList batch(used.size(), Order::kLogical);
  for (std::size_t axis = 0; axis < axes; ++axis) batch.add(score_shape()[axis], steps_along(axis));
  problem_.batch = checked_extent(checks(), "the batch has", batch);
  for (std::size_t i = 0; i < used.size(); ++i) used[i].stack->strides = batch.strides(i);
}

}  // namespace softfuse
