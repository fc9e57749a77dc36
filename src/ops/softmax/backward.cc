// The backward passes of softmax, log_softmax, logsumexp and softmax_state.
#include "ops/common/gradient_call.h"
#include "softfuse/rows.h"

namespace softfuse {
namespace {

void normalise_backward(std::string_view name, Forward forward, bool from_output,
                        const ConstView& x, const ConstView& grad_out, const Gradients& gradients,
                        const SoftmaxOptions& options, const Context& context) {
  GradientCall call(name, forward, from_output ? "out" : "x", x, options.dim, options.score);
  GradientProblem& problem = call.problem();
  SourceCall& source = call.source();
  problem.from_output = from_output;
  if (problem.logs()) source.checks().no_dropout(options.dropout);
  if (from_output &&
      (options.score.softcap || options.dropout.rate != 0 || gradients.temperature)) {
    source.checks().fail(
        "softcap, dropout or gradients.temperature is set; expected none of them, ",
        "or the backward pass that takes x");
  }
  source.bind_dropout(options.dropout);
  source.set_use({.shares_max = options.state.has_value()});
  if (options.state) source.bind_state(problem.state, *options.state);
  if (options.grad_state_sum) {
    if (!options.state)
      source.checks().fail("grad_state_sum is set; expected it only with a state");
    source.bind_per_row(problem.row_upstream, "grad_state_sum", *options.grad_state_sum);
  }
  source.checks().shape("grad_out", grad_out, x.shape);
  source.layout().bind(problem.upstream, source.input("grad_out", grad_out));
  call.bind_gradients(gradients, options.state ? &options.state->sum : nullptr);
  call.run(source.start(context));
}

void reduce_backward(std::string_view name, Forward forward, const ConstView& x,
                     const ConstStateView& state, const ConstView& upstream,
                     const Gradients& gradients, const ReduceOptions& options,
                     const Context& context) {
  GradientCall call(name, forward, "x", x, options.dim, options.score);
  if (forward == Forward::kLogSumExp) call.source().set_use({.overflow = Overflow::kSaturates});
  call.source().bind_state(call.problem().state, state);
  call.source().bind_per_row(call.problem().row_upstream,
                             forward == Forward::kState ? "grad_sum" : "grad_out", upstream);
  call.bind_gradients(gradients);
  call.run(call.source().start(context));
}

}  // namespace

void softmax_backward(const ConstView& x, const ConstView& grad_out, const Gradients& gradients,
                      const SoftmaxOptions& options, const Context& context) {
  normalise_backward("softmax_backward", Forward::kSoftmax, false, x, grad_out, gradients, options,
                     context);
}

void log_softmax_backward(const ConstView& x, const ConstView& grad_out, const Gradients& gradients,
                          const SoftmaxOptions& options, const Context& context) {
  normalise_backward("log_softmax_backward", Forward::kLogSoftmax, false, x, grad_out, gradients,
                     options, context);
}

void softmax_backward_from_output(const ConstView& out, const ConstView& grad_out,
                                  const Gradients& gradients, const SoftmaxOptions& options,
                                  const Context& context) {
  normalise_backward("softmax_backward_from_output", Forward::kSoftmax, true, out, grad_out,
                     gradients, options, context);
}

void log_softmax_backward_from_output(const ConstView& out, const ConstView& grad_out,
                                      const Gradients& gradients, const SoftmaxOptions& options,
                                      const Context& context) {
  normalise_backward("log_softmax_backward_from_output", Forward::kLogSoftmax, true, out, grad_out,
                     gradients, options, context);
}

void logsumexp_backward(const ConstView& x, const ConstStateView& state, const ConstView& grad_out,
                        const Gradients& gradients, const ReduceOptions& options,
                        const Context& context) {
  reduce_backward("logsumexp_backward", Forward::kLogSumExp, x, state, grad_out, gradients, options,
                  context);
}

void softmax_state_backward(const ConstView& x, const ConstStateView& state,
                            const ConstView& grad_sum, const Gradients& gradients,
                            const ReduceOptions& options, const Context& context) {
  reduce_backward("softmax_state_backward", Forward::kState, x, state, grad_sum, gradients, options,
                  context);
}

}  // namespace softfuse
