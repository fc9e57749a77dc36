#include "ops/matmul/call.h"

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
  ConstView result{.data = given_a.data, .dtype = a.dtype, .device = a.device};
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

BatchedView batched_view_of(const ConstView& view) {
  const std::size_t rank = view.shape.size();
  const int64_t columns = view.shape[rank - 1];
  return {.first = {.data = operand_of(view).data,
                    .dtype = view.dtype,
                    .rows = view.shape[rank - 2],
                    .columns = columns,
                    .row_step = broadcast_stride(view, rank - 2),
                    .column_step = columns == 1 ? 1 : view.strides[rank - 1]}};
}

bool has_few_rows(const ConstView& matrices) {
  constexpr int64_t kManyRows = 128;
  return matrices.shape[matrices.shape.size() - 2] < kManyRows;
}

Extent lay_out_batch(const Checks& checks, const Dims& score_shape,
                     std::span<const BatchedArray> arrays, bool joins) {
  for (const BatchedArray& array : arrays) *array.batched = batched_view_of(*array.view);
  const std::size_t rank = score_shape.size();
  const auto steps_along = [&](std::size_t axis) {
    AxisList::Steps steps{};
    std::ranges::transform(arrays, steps.begin(), [&](const BatchedArray& array) {
      return broadcast_stride(*array.view, axis, rank);
    });
    return steps;
  };
  std::size_t axes = rank - 2;
  for (; joins && axes > 0; --axes) {
    const int64_t size = score_shape[axes - 1];
    const AxisList::Steps steps = steps_along(axes - 1);
    const int64_t height = arrays[0].batched->first.rows;
    const auto continues = [&](std::size_t i) {
      return arrays[i].along == Along::kKeys
                 ? steps[i] == 0
                 : height == 1 || steps[i] == height * arrays[i].batched->first.row_step;
    };
    if (size == 1) continue;
    if (!std::ranges::all_of(std::views::iota(std::size_t{0}, arrays.size()), continues)) break;
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      if (arrays[i].along == Along::kKeys) continue;
      arrays[i].batched->first.rows *= size;
      if (height == 1) arrays[i].batched->first.row_step = steps[i];
    }
  }

  AxisList batch(arrays.size(), Order::kLogical);
  for (std::size_t axis = 0; axis < axes; ++axis) batch.add(score_shape[axis], steps_along(axis));
  const Extent extent = checked_extent(checks, "the batch has", batch);
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].batched->strides = batch.strides(i);
  return extent;
}

const ConstView& bind_result(SourceCall& source, const Dims& out_shape, const View& out,
                             const StateView* state, MatmulProblem& problem) {
  source.checks().shape("out", out, out_shape);
  const ConstView& result = source.output("out", out);
  if (state != nullptr) {
    source.bind_reduction(problem.state.max, "out.max", state->max);
    source.bind_reduction(problem.state.sum, "out.sum", state->sum);
  }
  return result;
}

Flows bind_flows(SourceCall& source, const Dims& out_shape, const ConstPartView& result,
                 const PartUpstream& upstream, RowTermsMap& map) {
  const Checks& checks = source.checks();
  checks.shape("result.out", result.out, out_shape);
  checks.shape("upstream.out", upstream.out, out_shape);
  checks.dtype("upstream.out", upstream.out, source.x().dtype);
  const Flows flows{.out = &source.input("result.out", result.out),
                    .upstream = &source.input("upstream.out", upstream.out)};
  source.bind_state(map.state, result.state);
  if (upstream.state_sum) {
    source.bind_per_row(map.sum_upstream, "upstream.state_sum", *upstream.state_sum);
  }
  return flows;
}

void place_partials(Arena& arena, MatmulProblem& problem) {
  const int64_t rows = problem.parts * problem.rows.count;
  const auto place = [&]<class Real>(Real /*arithmetic*/) {
    problem.partial_outs = arena.take<Real>(rows * problem.partial_pitch());
    problem.partial_states = arena.take<State<Real>>(rows);
  };
  problem.wide ? place(double{}) : place(float{});
}

void place_terms(Arena& arena, RowTermsMap& map) {
  const int64_t rows = map.rows.count;
  map.row_terms = map.wide ? static_cast<void*>(arena.take<RowTerms<double>>(rows))
                           : arena.take<RowTerms<float>>(rows);
  map.out_rows = map.out.first.as_matrix();
  map.upstream_rows = map.upstream.first.as_matrix();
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

void MatmulCall::finish(std::initializer_list<BatchedArray> results, bool joins) {
  source_.finish(Order::kLogical);
  std::array<BatchedArray, 5> arrays{
      {{&problem_.a, &source_.x()}, {&problem_.v, &v_, Along::kKeys}}};
  std::ranges::copy(results, arrays.begin() + 2);
  problem_.batch =
      lay_out_batch(checks(), score_shape(), std::span(arrays).first(2 + results.size()), joins);
}

}  // namespace softfuse
