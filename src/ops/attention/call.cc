#include "ops/attention/call.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace softfuse {
namespace {

// From the last axis; one that the view lacks has size 1.
int64_t size_at(const ConstView& view, std::size_t back) {
  return back <= view.shape.size() ? view.shape[view.shape.size() - back] : 1;
}

constexpr std::size_t kSize = 1;
constexpr std::size_t kLength = 2;
constexpr std::size_t kHeads = 3;

bool broadcast(int64_t a, int64_t b) { return a == b || a == 1 || b == 1; }
int64_t broadcast_of(int64_t a, int64_t b) { return a == 1 ? b : a; }

// Checks the operands' shapes. The view stands for the scores, which are never in memory.
ConstView absent_scores(std::string_view operation, const AttentionInputs& inputs) {
  const Checks checks(operation, inputs.q.device);
  const ConstView q = checks.input("q", inputs.q);
  const ConstView k = checks.input("k", inputs.k, Kind::kCache);
  const ConstView v = checks.input("v", inputs.v, Kind::kCache);
  if (size_of(k.dtype) >= size_of(q.dtype) || q.dtype == DType::kFloat64 ||
      (v.dtype == q.dtype && !is_float8(k.dtype)))
    checks.dtype("k", k, q.dtype);
  checks.dtype("v", v, k.dtype);
  const std::size_t rank = std::max({q.shape.size(), k.shape.size(), v.shape.size()});
  if (q.shape.size() < 2 || rank == kMaxRank) {
    checks.fail("q has shape ", q.shape, "; expected (..., heads, queries, size), of under ",
                kMaxRank, " axes");
  }
  if (k.shape.size() < 2 || size_at(k, kSize) != size_at(q, kSize)) {
    checks.fail("k has shape ", k.shape, "; expected (..., key heads, keys, ", size_at(q, kSize),
                ") for q of shape ", q.shape);
  }
  if (v.shape.size() < 2 || size_at(v, kLength) != size_at(k, kLength)) {
    checks.fail("v has shape ", v.shape, "; expected (..., key heads, ", size_at(k, kLength),
                ", value size) for k of shape ", k.shape);
  }

  ConstView scores{.data = nowhere(), .dtype = q.dtype, .device = q.device};
  for (std::size_t back = rank; back >= kHeads; --back) {
    if (!broadcast(size_at(k, back), size_at(v, back))) {
      checks.fail("v has shape ", v.shape, "; expected leading axes that broadcast with k's, ",
                  k.shape);
    }
    const int64_t own = size_at(q, back);
    const int64_t other = broadcast_of(size_at(k, back), size_at(v, back));
    const bool are_groups = back == kHeads && other > 0 && own % other == 0;
    if (!broadcast(own, other) && !are_groups) {
      checks.fail("k has shape ", k.shape, " and v ", v.shape, "; expected ",
                  back == kHeads ? "a number of heads that divides" : "axes that broadcast with",
                  " q's, ", q.shape);
    }
    scores.shape.push_back(broadcast_of(own, other));
  }
  scores.shape.push_back(size_at(q, kLength));
  scores.shape.push_back(size_at(k, kLength));
  for (std::size_t axis = 0; axis < rank; ++axis) scores.strides.push_back(0);
  return scores;
}

ScoreOptions with_scale(std::string_view operation, const AttentionOptions& options, int64_t size) {
  ScoreOptions score = options.score;
  if (options.scale) {
    if (score.scale != 1) Checks(operation).fail("scale and score.scale are set; expected one");
    score.scale = *options.scale;
  } else if (!score.scale.is_set()) {
    score.scale = 1 / std::sqrt(std::max(static_cast<double>(size), 1.0));
  }
  return score;
}

}  // namespace

bool is_cache(const AttentionInputs& inputs) {
  const auto scales = [](const NumberOrArray& scale) {
    const double* number = std::get_if<double>(&scale);
    return number == nullptr || *number != 1;
  };
  return inputs.page_table || inputs.key_lengths ||
         size_of(inputs.k.dtype) < size_of(inputs.q.dtype) || scales(inputs.k_scale) ||
         scales(inputs.v_scale);
}

AttentionCall::AttentionCall(std::string_view operation, const AttentionInputs& inputs,
                             const AttentionOptions& options, MatmulSource& problem,
                             const Operands& operands)
    : problem_(problem),
      operands_(operands),
      scores_(absent_scores(operation, inputs)),
      score_(with_scale(operation, options, size_at(inputs.q, kSize))),
      source_(operation, "the scores", scores_, -1, score_, problem),
      q_(source_.input("q", inputs.q)),
      k_(source_.input("k", inputs.k, Kind::kCache)),
      v_(source_.input("v", inputs.v, Kind::kCache)),
      key_heads_(broadcast_of(size_at(k_, kHeads), size_at(v_, kHeads))),
      grouped_shape_(grouped(scores_).shape) {
  problem.tf32 = options.tf32;
  source_.bind_dropout(options.dropout);
  if (options.batch_invariant && problem.dropout.active)
    checks().fail(
        "dropout is given with batch_invariant; expected none, since what it drops from a row "
        "depends on the row's place in the batch");
  structure_.bind_packing(source_, inputs, options, problem, operands.packing);
  if (!inputs.sinks) return;
  const ConstView& sinks = source_.input("sinks", *inputs.sinks);
  source_.keep_narrow();
  checks().shape("sinks", sinks, {size_at(scores_, kHeads)});
  source_.layout().bind(operands.sinks, along_heads(sinks));
}

Dims AttentionCall::out_shape() const {
  Dims shape = scores_.shape;
  shape[shape.size() - 1] = size_at(v_, kSize);
  return shape;
}

ConstView AttentionCall::grouped(const ConstView& view) const {
  const std::size_t rank = scores_.shape.size();
  ConstView result{.data = view.data, .dtype = view.dtype, .device = view.device};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    int64_t size = broadcast_size(view, axis, rank);
    const int64_t stride = broadcast_stride(view, axis, rank);
    if (axis + kHeads == rank) {
      const int64_t groups = size == 1 ? 1 : key_heads_;
      size = groups == 0 ? 1 : size / groups;
      result.shape.push_back(groups);
      result.strides.push_back(stride * size);
    }
    result.shape.push_back(size);
    result.strides.push_back(stride);
  }
  return result;
}

ConstView AttentionCall::along_heads(const ConstView& view) const {
  const std::size_t rank = scores_.shape.size();
  ConstView result{.data = view.data, .dtype = view.dtype, .device = view.device};
  for (std::size_t axis = 0; axis + 1 < rank; ++axis) {
    result.shape.push_back(axis + kHeads == rank ? view.shape[0] : 1);
    result.strides.push_back(axis + kHeads == rank ? view.strides[0] : 0);
  }
  return result;
}

void AttentionCall::finish(std::initializer_list<BatchedArray> results, bool joins) {
  source_.finish(Order::kLogical);
  std::array<BatchedArray, 6> arrays{{{&problem_.a, &scores_},
                                      {&operands_.q, &q_},
                                      {&operands_.k, &k_, Along::kKeys},
                                      {&problem_.v, &v_, Along::kKeys}}};
  std::ranges::copy(results, arrays.begin() + 4);
  const auto used = std::span(arrays).first(4 + results.size());
  std::array<ConstView, 6> views;
  for (std::size_t i = 0; i < used.size(); ++i) {
    views[i] = grouped(*used[i].view);
    used[i].view = &views[i];
  }
  problem_.batch = lay_out_batch(checks(), grouped_shape_, used, joins);
  if (score_.mask) {
    const ConstView mask = checks().input("mask", *score_.mask, Kind::kMask);
    structure_.plan_blocks(checks(), grouped_shape_, grouped(mask));
  }
  structure_.show_to(problem_);
}

Backend& AttentionCall::start(const Context& context) {
  Backend& backend = source_.start(context);
  if (source_.reads_host_arrays()) structure_.check_offsets(checks());
  return backend;
}

}  // namespace softfuse
