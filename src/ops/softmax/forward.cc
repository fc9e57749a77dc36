// softmax, log_softmax, logsumexp and softmax_state: one source of scores, four epilogues.
#include "softfuse/rows.h"

#include "core/problems.h"
#include "ops/common/source_call.h"

namespace softfuse {
namespace {

void run(SourceCall& call, const RowProblem& problem, const Context& context) {
  Backend& backend = call.start(context);
  if (problem.rows.count == 0 || (problem.length() == 0 && !problem.reduces())) return;
  const auto workspace = backend.reserve(backend.workspace_size(problem));
  if (workspace) call.layout().for_each_batch([&] { backend.run(problem, *workspace); });
}

void normalise(std::string_view name, RowEpilogue epilogue, const ConstView& x, const View& out,
               const SoftmaxOptions& options, const Context& context) {
  RowProblem problem;
  problem.epilogue = epilogue;
  SourceCall call(name, "x", x, options.dim, options.score, problem);
  if (problem.logs()) call.checks().no_dropout(options.dropout);
  call.bind_dropout(options.dropout);
  if (options.state) call.bind_state(problem.state, *options.state);
  call.layout().bind(problem.out, call.output_or_x("out", out));
  call.set_use({.shares_max = options.state.has_value()});
  // A given state's max was measured on the scores that softmax_state makes. Any other rounding of
  // them would be magnified by exp, so then the result's type has no say in their precision.
  call.finish(Order::kMemory, out.dtype == DType::kFloat64 && !options.state);
  run(call, problem, context);
}

void reduce(std::string_view name, const ConstView& x, const View* out, const StateView* state,
            const ReduceOptions& options, const Context& context) {
  RowProblem problem;
  problem.epilogue = out != nullptr ? RowEpilogue::kLogSumExp : RowEpilogue::kState;
  SourceCall call(name, "x", x, options.dim, options.score, problem);
  if (out != nullptr) {
    call.set_use({.overflow = Overflow::kSaturates});
    call.bind_reduction(problem.out, "out", *out);
  }
  if (state != nullptr) {
    call.bind_reduction(problem.state.max, "out.max", state->max);
    call.bind_reduction(problem.state.sum, "out.sum", state->sum);
  }
  call.finish(Order::kMemory);
  run(call, problem, context);
}

}  // namespace

void softmax(const ConstView& x, const View& out, const SoftmaxOptions& options,
             const Context& context) {
  normalise("softmax", RowEpilogue::kSoftmax, x, out, options, context);
}

void log_softmax(const ConstView& x, const View& out, const SoftmaxOptions& options,
                 const Context& context) {
  normalise("log_softmax", RowEpilogue::kLogSoftmax, x, out, options, context);
}

void logsumexp(const ConstView& x, const View& out, const ReduceOptions& options,
               const Context& context) {
  reduce("logsumexp", x, &out, nullptr, options, context);
}

void softmax_state(const ConstView& x, const StateView& out, const ReduceOptions& options,
                   const Context& context) {
  reduce("softmax_state", x, nullptr, &out, options, context);
}

void logsumexp_and_state(const ConstView& x, const View& out, const StateView& state,
                         const ReduceOptions& options, const Context& context) {
  reduce("logsumexp", x, &out, &state, options, context);
}

Dims reduced_shape(const Dims& shape, const Axes& dim, bool keepdim) {
  return shape_without(shape, resolve(Checks("reduced_shape"), dim, shape), keepdim);
}

}  // namespace softfuse
