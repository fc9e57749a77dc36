#include "ops/common/source_call.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <variant>

namespace softfuse {

SourceCall::SourceCall(std::string_view operation, std::string_view x_name, const ConstView& x,
                       const Axes& dim, const ScoreOptions& score, ScoreSource& problem,
                       const std::optional<TileOrigin>& tile)
    : checks_(operation, x.device),
      score_(score),
      problem_(problem),
      tile_(tile),
      layout_(checks_, x.shape, dim) {
  layout_.bind(problem.x, input(x_name, x));
  if (const auto* array = std::get_if<ConstView>(&score.temperature)) {
    temperature_ = &bind_per_row(problem.temperature, "temperature", *array);
    keep_narrow();
  }
  bind_masking();
}

const ConstView& SourceCall::keep(std::string_view name, const ConstView& view) {
  Array& array = arrays_.at(count_++);
  array.name = name;
  return *std::construct_at(&array.view, view);
}

const ConstView& SourceCall::input(std::string_view name, const ConstView& view, Kind kind) {
  return keep(name, checks_.input(name, view, kind));
}

const ConstView& SourceCall::output(std::string_view name, const View& view, Kind kind) {
  if (tile_) return input(name, view, kind);
  const ConstView result = checks_.output(name, view, kind);
  for (const Array& other : std::span(arrays_).first(count_)) {
    checks_.disjoint(name, result, other.name, other.view);
  }
  return keep(name, result);
}

const ConstView& SourceCall::output_or_x(std::string_view name, const View& view) {
  const ConstView result = checks_.output(name, view);
  checks_.shape(name, result, x().shape);
  checks_.same_or_disjoint(name, result, arrays_[0].name, x());
  for (const Array& other : std::span(arrays_).subspan(1, count_ - 1)) {
    checks_.disjoint(name, result, other.name, other.view);
  }
  return keep(name, result);
}

const ConstView& SourceCall::bind_per_row(Operand& operand, std::string_view name,
                                          const ConstView& view, Kind kind) {
  const ConstView& checked = input(name, view, kind);
  checks_.per_row(name, checked, layout_.row_shape());
  layout_.bind(operand, checked);
  return checked;
}

void SourceCall::bind_state(StateOperand& operand, const ConstStateView& state) {
  const ConstStateView checked = checks_.input(state);
  checks_.per_row("state", checked.max, layout_.row_shape());
  layout_.bind(operand.max, keep("state.max", checked.max));
  layout_.bind(operand.sum, keep("state.sum", checked.sum));
}

void SourceCall::bind_reduction(Operand& operand, std::string_view name, const View& view) {
  const bool keepdim = view.shape.size() == x().shape.size();
  checks_.shape(name, view, shape_without(x().shape, layout_.reduced(), keepdim));
  checks_.dtype(name, view, reduced_dtype(x().dtype));
  layout_.bind(operand, output(name, view));
}

void SourceCall::bind_masking() {
  Masking& masking = problem_.masking;
  const Dims& shape = x().shape;
  masking.banded = score_.causal != Causal::kNone || score_.window.is_set();
  masking.given = score_.mask || score_.lengths || masking.banded;
  if (score_.mask) {
    const ConstView& mask = input("mask", *score_.mask, Kind::kMask);
    checks_.broadcasts("mask", mask, shape);
    layout_.bind(masking.mask, mask);
  }
  if (score_.lengths) bind_per_row(masking.lengths, "lengths", *score_.lengths, Kind::kInteger);

  int64_t length = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (layout_.reduced()[axis]) length *= shape[axis];
  }
  const int64_t start = score_.piece.start;
  const int64_t total = score_.piece.total.value_or(length);
  if (start < 0 || (score_.piece.total && total >= Masking::kOpen) || total < length ||
      start > total - length) {
    checks_.fail("piece is ", Dims{start, total},
                 "; expected (start, total) with start from 0, and ", "start + ", length,
                 " entries at most total, which is under 2^61");
  }
  masking.start = start;
  masking.total = total;
  if (masking.banded) set_band();
}

void SourceCall::set_band() {
  Masking& masking = problem_.masking;
  const Dims& shape = x().shape;
  const std::size_t rank = shape.size();
  const char* name = score_.causal == Causal::kNone ? "window" : "causal";
  if (score_.causal > Causal::kLowerRight) {
    checks_.fail("causal is number ", static_cast<int>(score_.causal), "; expected one of Causal");
  }
  if (rank < 2)
    checks_.fail(name, " is given for shape ", shape, "; expected (..., queries, keys)");
  if (!layout_.reduced()[rank - 1] || layout_.row_shape().size() != rank - 1) {
    checks_.fail(name, " is given, but dim is not the last axis; expected rows of keys");
  }
  const TileOrigin origin = tile_.value_or(TileOrigin::of_whole(shape));
  masking.queries = origin.queries;
  if (score_.causal <= Causal::kSquare && masking.queries != masking.total) {
    checks_.fail(
        name, " is given for ", masking.queries, " queries and ", masking.total,
        R"( keys; expected causal="upper_left" or causal="lower_right" where they differ)");
  }
  const auto side = [&](const char* which, std::optional<int64_t> reach) {
    if (reach && *reach < 0) {
      checks_.fail("window has ", *reach, " on the ", which, "; expected 0 or more");
    }
    return std::min(reach.value_or(Masking::kOpen), Masking::kOpen);
  };
  masking.left = side("left", score_.window.left);
  masking.right = side("right", score_.window.right);
  if (score_.causal != Causal::kNone) masking.right = 0;
  masking.left -= origin.first_query;
  masking.right += origin.first_query;
  masking.lower_right = score_.causal == Causal::kLowerRight;
  layout_.bind_index(masking.query, rank - 2);
}

void SourceCall::bind_dropout(const Dropout& dropout) {
  constexpr double kDraws = 65536;
  constexpr double kHighRate = 0.9;
  const double rate = dropout.rate;
  if (!(rate >= 0 && rate <= 1)) checks_.fail("dropout is ", rate, "; expected 0 to 1");
  if (rate == 0) return;

  Dropper& dropper = problem_.dropout;
  dropper.active = true;
  const double dropped = std::min(std::round(rate * kDraws), kDraws - 1);
  dropper.threshold = static_cast<std::uint32_t>(dropped) << 16U;
  // Where few draws are kept, their rounding would move the mean by more than 1e-4.
  const double kept = rate <= kHighRate ? 1 - rate : 1 - dropped / kDraws;
  // At a rate of 1, the scale zeroes the one draw that is kept.
  dropper.scale = rate < 1 ? 1 / kept : 0;
  if (const auto* number = std::get_if<std::uint64_t>(&dropout.seed)) {
    dropper.seed = *number;
  } else if (const auto* array = std::get_if<ConstView>(&dropout.seed)) {
    const ConstView& seed = input("seed", *array, Kind::kInteger);
    if (element_count(seed.shape) != 1) {
      checks_.fail("seed has shape ", seed.shape, "; expected one element");
    }
    dropper.seed_array = operand_of(seed);
  } else {
    checks_.fail("dropout is ", rate,
                 " and there is no seed; expected an integer or a scalar array");
  }
  layout_.bind_index(dropper.logical_row);
}

void SourceCall::finish(Order rows, bool wide_result) {
  const bool counts_entries = score_.lengths || problem_.dropout.active;
  layout_.finish(problem_, rows, counts_entries ? Order::kLogical : rows);

  const bool float64 = x().dtype == DType::kFloat64 || wide_result;
  const Scorers scorers = make_scorers(checks_, score_, use_, float64);
  problem_.narrow_scorer = scorers.narrow;
  problem_.wide_scorer = scorers.wide;
  problem_.wide_scores =
      float64 || scorers.needs_wide || problem_.masking.mask.dtype == DType::kFloat64;
  problem_.wide = problem_.wide_scores ||
                  std::ranges::any_of(std::span(arrays_).first(count_), [](const Array& array) {
                    return array.view.dtype == DType::kFloat64 && array.may_widen;
                  });
}

Backend& SourceCall::start(const Context& context) {
  Backend& backend = backend_.emplace(checks_, context);
  if (temperature_ != nullptr && reads_host_arrays())
    check_temperatures(checks_, *temperature_, use_);
  return backend;
}

bool SourceCall::reads_host_arrays() const {
  return checks_.device().kind == Device::Kind::kCpu && backend_ && !backend_->only_asks();
}

}  // namespace softfuse
