// softmax, log_softmax, logsumexp and softmax_state: one source of scores, four sinks.
#include "softfuse/rows.h"

#include <algorithm>
#include <bitset>
#include <optional>
#include <variant>

#include "core/problems.h"
#include "ops/axis_list.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/overlap.h"
#include "ops/scores.h"

namespace softfuse {
namespace {

using AxisSet = std::bitset<kMaxRank>;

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

// A checked call, ready to run.
class RowCall {
 public:
  RowCall(std::string_view name, Sink sink, const ConstView& x, const View& out,
          const SoftmaxOptions& options)
      : RowCall(name, sink, x, options.dim, options.score) {
    out_ = checks_.output("out", out);
    checks_.shape("out", out_, x_.shape);
    checks_.same_or_disjoint("out", out_, "x", x_);
    checks_.disjoint("out", out_, "temperature", temperature_);
    if (options.state) {
      state_ = checks_.input(*options.state);
      checks_.per_row("state", state_.max, row_shape_);
      checks_.disjoint("out", out_, "state.max", state_.max);
      checks_.disjoint("out", out_, "state.sum", state_.sum);
    }
    lay_out(options.score);
  }

  RowCall(const ConstView& x, const View& out, const ReduceOptions& options)
      : RowCall("logsumexp", Sink::kLogSumExp, x, options.dim, options.score) {
    out_ = checks_.output("out", out);
    check_reduction("out", out_);
    lay_out(options.score);
  }

  RowCall(const ConstView& x, const StateView& out, const ReduceOptions& options)
      : RowCall("softmax_state", Sink::kState, x, options.dim, options.score) {
    state_ = checks_.output(out);
    check_reduction("out.max", state_.max);
    check_reduction("out.sum", state_.sum);
    lay_out(options.score);
  }

  [[nodiscard]] std::size_t workspace_size(const Context& context) const {
    return has_work() ? Backend(checks_, context).workspace_size(problem_) : 0;
  }

  void run(const Context& context) {
    Backend backend(checks_, context);
    if (checks_.device().kind == Device::Kind::kCpu && problem_.temperature.present()) {
      check_temperatures(checks_, temperature_);
    }
    if (!has_work()) return;
    backend.reserve(backend.workspace_size(problem_));
    rows_.for_each_batch(row_operands(), [&] { backend.run(problem_); });
  }

 private:
  static constexpr std::size_t kRowOperands = 5;

  RowCall(std::string_view name, Sink sink, const ConstView& x, const Axes& dim,
          const ScoreOptions& score)
      : checks_(name, x.device),
        x_(checks_.input("x", x)),
        reduced_(resolve(checks_, dim, x.shape)),
        row_shape_(shape_without(x.shape, reduced_, false)),
        problem_{.sink = sink} {
    if (const auto* array = std::get_if<ConstView>(&score.temperature)) {
      temperature_ = checks_.input("temperature", *array);
      checks_.per_row("temperature", temperature_, row_shape_);
    }
  }

  void check_reduction(std::string_view name, const ConstView& out) const {
    const bool keepdim = out.shape.size() == x_.shape.size();
    checks_.shape(name, out, keepdim ? shape_without(x_.shape, reduced_, true) : row_shape_);
    checks_.dtype(name, out, reduced_dtype(x_.dtype));
    checks_.disjoint(name, out, "x", x_);
    checks_.disjoint(name, out, "temperature", temperature_);
  }

  std::array<Operand*, kRowOperands> row_operands() {
    return {&problem_.x, &problem_.out, &problem_.temperature, &problem_.state.max,
            &problem_.state.sum};
  }

  void lay_out(const ScoreOptions& score) {
    const std::array<const ConstView*, kRowOperands> views{&x_, &out_, &temperature_, &state_.max,
                                                           &state_.sum};
    AxisList<2> entries;
    for (std::size_t axis = 0, row_axis = 0; axis < x_.shape.size(); ++axis) {
      if (reduced_[axis]) {
        entries.add(x_.shape[axis],
                    {x_.strides[axis], problem_.reduces() ? 0 : out_.strides[axis]});
        continue;
      }
      AxisList<kRowOperands>::Steps steps{};
      std::ranges::transform(views, steps.begin(), [&](const ConstView* view) {
        return broadcast_stride(*view, view->shape.size() == x_.shape.size() ? axis : row_axis);
      });
      rows_.add(x_.shape[axis], steps);
      ++row_axis;
    }
    entries.simplify();
    rows_.simplify();
    if (entries.rank() > kMaxAxes) {
      checks_.fail("dim covers ", entries.rank(), " axes that are not evenly spaced in memory; ",
                   "expected at most ", kMaxAxes, " (a contiguous copy has one)");
    }

    problem_.rows = rows_.extent();
    problem_.entries = entries.extent();
    if (!is_empty(x_)) problem_.x_end = end_of(x_);
    problem_.x_entries = entries.strides(0);
    problem_.out_entries = entries.strides(1);
    const auto operands = row_operands();
    for (std::size_t i = 0; i < kRowOperands; ++i) {
      *operands[i] = operand_of(*views[i]);
      operands[i]->strides = rows_.strides(i);
    }

    // A given state's max was measured on the scores that softmax_state makes. Any other rounding
    // of them would be magnified by exp, so then the result's type has no say in their precision.
    const bool wide_out = out_.dtype == DType::kFloat64;
    const bool float64 = x_.dtype == DType::kFloat64 || (wide_out && !problem_.state_given());
    const Scorers scorers = make_scorers(checks_, score, float64);
    problem_.narrow_scorer = scorers.narrow;
    problem_.wide_scorer = scorers.wide;
    problem_.wide_scores = float64 || scorers.needs_wide;
    problem_.wide = problem_.wide_scores || wide_out || state_.max.dtype == DType::kFloat64;
  }

  [[nodiscard]] bool has_work() const {
    return problem_.rows.count > 0 && (problem_.length() > 0 || problem_.reduces());
  }

  // Arrays that the call lacks stay 0-d with null data.
  Checks checks_;
  ConstView x_;
  ConstView out_;
  ConstView temperature_;
  ConstStateView state_;
  AxisSet reduced_;
  Dims row_shape_;
  AxisList<kRowOperands> rows_;
  RowProblem problem_;
};

}  // namespace

void softmax(const ConstView& x, const View& out, const SoftmaxOptions& options,
             const Context& context) {
  RowCall("softmax", Sink::kSoftmax, x, out, options).run(context);
}

void log_softmax(const ConstView& x, const View& out, const SoftmaxOptions& options,
                 const Context& context) {
  RowCall("log_softmax", Sink::kLogSoftmax, x, out, options).run(context);
}

void logsumexp(const ConstView& x, const View& out, const ReduceOptions& options,
               const Context& context) {
  RowCall(x, out, options).run(context);
}

void softmax_state(const ConstView& x, const StateView& out, const ReduceOptions& options,
                   const Context& context) {
  RowCall(x, out, options).run(context);
}

std::size_t softmax_workspace_size(const ConstView& x, const View& out,
                                   const SoftmaxOptions& options, const Context& context) {
  return RowCall("softmax", Sink::kSoftmax, x, out, options).workspace_size(context);
}

std::size_t log_softmax_workspace_size(const ConstView& x, const View& out,
                                       const SoftmaxOptions& options, const Context& context) {
  return RowCall("log_softmax", Sink::kLogSoftmax, x, out, options).workspace_size(context);
}

std::size_t logsumexp_workspace_size(const ConstView& x, const View& out,
                                     const ReduceOptions& options, const Context& context) {
  return RowCall(x, out, options).workspace_size(context);
}

std::size_t softmax_state_workspace_size(const ConstView& x, const StateView& out,
                                         const ReduceOptions& options, const Context& context) {
  return RowCall(x, out, options).workspace_size(context);
}

Dims reduced_shape(const Dims& shape, const Axes& dim, bool keepdim, std::string_view operation) {
  return shape_without(shape, resolve(Checks(operation), dim, shape), keepdim);
}

}  // namespace softfuse
