// The bindings of the row operations and of states.
#pragma once

#include "ops/common/binding.h"

namespace softfuse::bindings {

template <auto kForward, auto kFromInput, auto kFromOutput>
struct Normalise {
  ConstView x;
  SoftmaxOptions options;
  View out;
  ConstView grad_out;
  Gradients gradients;
  bool from_output = false;  // `x` is the forward pass's result.

  void declare(auto& its) {
    its.argument("x", x, gradients.x);
    its.argument("dim", options.dim);
    its.argument("dtype", ForResults{"dtype?"});
    its.argument("state_max", Within{options.state, &ConstStateView::max});
    its.argument("state_sum", Within{options.state, &ConstStateView::sum}, gradients.state_sum);
    declare_dropout(its, options.dropout);
    declare_scores(its, options.score, gradients);
    its.result("out", out, grad_out);
    its.backward_argument("from_output", from_output);
    its.shard_argument("grad_whole_sum", options.grad_state_sum);
  }
  void forward(const Context& context) const { kForward(x, out, options, context); }
  void backward(const Context& context) const {
    (from_output ? kFromOutput : kFromInput)(x, grad_out, gradients, options, context);
  }
};

using Softmax = Normalise<softmax, softmax_backward, softmax_backward_from_output>;
using LogSoftmax = Normalise<log_softmax, log_softmax_backward, log_softmax_backward_from_output>;

struct Reduce {
  ConstView x;
  ReduceOptions options;
  ConstView upstream;
  Gradients gradients;

  void declare_arguments(auto& its) {
    its.argument("x", x, gradients.x);
    its.argument("dim", options.dim);
    declare_scores(its, options.score, gradients);
  }
};

struct LogSumExp : Reduce {
  View out;
  std::optional<StateView> state;

  void declare(auto& its) {
    declare_arguments(its);
    its.result("out", out, upstream);
    its.result("max", Within{state, &StateView::max});
    its.result("sum", Within{state, &StateView::sum});
  }
  void forward(const Context& context) const {
    if (state) {
      logsumexp_and_state(x, out, *state, options, context);
    } else {
      logsumexp(x, out, options, context);
    }
  }
  void backward(const Context& context) const {
    logsumexp_backward(x, state.value_or(StateView{}), upstream, gradients, options, context);
  }
};

struct SoftmaxState : Reduce {
  StateView state;

  void declare(auto& its) {
    declare_arguments(its);
    its.result("max", state.max);
    its.result("sum", state.sum, upstream);
  }
  void forward(const Context& context) const { softmax_state(x, state, options, context); }
  void backward(const Context& context) const {
    softmax_state_backward(x, state, upstream, gradients, options, context);
  }
};

struct StateLogSumExp {
  ConstStateView state;
  View out;
  ConstView grad_out;
  View grad_sum;

  void declare(auto& its) {
    its.argument("state_max", state.max);
    its.argument("state_sum", state.sum, grad_sum);
    its.result("out", out, grad_out);
  }
  void forward(const Context& context) const { state_logsumexp(state, out, context); }
  void backward(const Context& context) const {
    state_logsumexp_backward(state, grad_out, grad_sum, context);
  }
};

struct MergeStates {
  Parts<ConstView> maxima;
  Parts<ConstView> sums;
  StateView merged;
  ConstView grad_merged_sum;
  Parts<View> grad_sums;

  void declare(auto& its) {
    its.argument("state_max", maxima);
    its.argument("state_sum", sums, grad_sums);
    its.result("max", merged.max);
    its.result("sum", merged.sum, grad_merged_sum);
  }
  [[nodiscard]] ConstStateView state(std::size_t i) const { return {maxima.at(i), sums.at(i)}; }
  void forward(const Context& context) const {
    std::vector<ConstStateView> states(maxima.size());
    for (std::size_t i = 0; i < states.size(); ++i) states[i] = state(i);
    merge_states(states, merged, context);
  }
  void backward(const Context& context) const {
    for (std::size_t i = 0; i < grad_sums.size(); ++i) {
      merge_states_backward(state(i), merged, grad_merged_sum, grad_sums[i], context);
    }
  }
};

}  // namespace softfuse::bindings
