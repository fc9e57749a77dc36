// The operations but the losses, each reading its arguments in the order of
// python/softfuse/_kernels.py.
#pragma once

#include <vector>

#include "bindings/arguments.h"

namespace softfuse::bindings {

inline void read(Call& call, SoftmaxOptions& options) {
  options.dim = call.axes();
  if (!call.has_more()) return;
  call.any();  // The result's type, which the result shows.
  const auto max = call.optional<ConstView>();
  const auto sum = call.optional<ConstView>();
  if (max && sum) options.state = {.max = *max, .sum = *sum};
  call.read(options.dropout);
  call.read(options.score);
  options.grad_state_sum = call.optional<ConstView>();
}

inline void read(Call& call, ReduceOptions& options) {
  options.dim = call.axes();
  call.read(options.score);
}

inline void read(Call& call, TopKOptions& options) {
  call.read(options.log);
  call.read(options.renormalize);
  call.read(options.score);
}

inline void read(Call& call, MatmulOptions& options) {
  call.any();  // Whether there is a state, which the results show.
  call.read(options.tf32);
  call.read(options.dropout);
  call.read(options.score);
}

inline void read(Call& call, LinearOptions& options) {
  call.any();  // The result's type, which the result shows.
  call.read(options.tf32);
  call.read(options.dropout);
  call.read(options.score);
}

inline void read(Call& call, LinearTopKOptions& options) {
  call.read(options.log);
  call.read(options.renormalize);
  call.read(options.tf32);
  call.read(options.score);
}

// The fourth is that of a state's sum, of a target, or of v.
inline Gradients read_gradients(Call& call, std::optional<View> Gradients::* fourth = nullptr) {
  Gradients gradients{
      .x = call.optional(), .mask = call.optional(), .temperature = call.optional()};
  const auto last = call.optional();
  if (fourth != nullptr) gradients.*fourth = last;
  call.any();  // Which of them are wanted, which they show.
  return gradients;
}

template <auto kOperation>
void normalise(Call& call) {
  const View out = call.output();
  const ConstView x = call.input();
  SoftmaxOptions options;
  read(call, options);
  kOperation(x, out, options, call.context(x.device));
}

template <auto kFromInput, auto kFromOutput>
void normalise_backward(Call& call) {
  const Gradients gradients = read_gradients(call, &Gradients::state_sum);
  const ConstView grad_out = call.input();
  const auto from_output = call.value<bool>();
  const ConstView saved = call.input();
  SoftmaxOptions options;
  read(call, options);
  (from_output ? kFromOutput : kFromInput)(saved, grad_out, gradients, options,
                                           call.context(saved.device));
}

inline void reduce(Call& call, const std::optional<View>& out) {
  const auto max = call.optional();
  const auto sum = call.optional();
  const ConstView x = call.input();
  ReduceOptions options;
  read(call, options);
  const Context& context = call.context(x.device);
  if (max && sum && out) {
    logsumexp_and_state(x, *out, {*max, *sum}, options, context);
  } else if (max && sum) {
    softmax_state(x, {*max, *sum}, options, context);
  } else if (out) {
    logsumexp(x, *out, options, context);
  }
}

template <auto kOperation>
void reduce_backward(Call& call) {
  const Gradients gradients = read_gradients(call);
  const ConstView upstream = call.input();
  const ConstStateView state = call.state();
  const ConstView x = call.input();
  ReduceOptions options;
  read(call, options);
  kOperation(x, state, upstream, gradients, options, call.context(x.device));
}

inline void merge(Call& call) {
  const StateView out{.max = call.output(), .sum = call.output()};
  std::vector<ConstStateView> states;
  while (call.has_more()) states.push_back(call.state());
  merge_states(states, out, call.context(out.max.device));
}

inline void merge_backward(Call& call) {
  const View gradient = call.output();
  const ConstView upstream = call.input();
  const ConstStateView merged = call.state();
  merge_states_backward(call.state(), merged, upstream, gradient, call.context(gradient.device));
}

inline void logsumexp_of_state(Call& call) {
  const View out = call.output();
  state_logsumexp(call.state(), out, call.context(out.device));
}

inline void logsumexp_of_state_backward(Call& call) {
  const View gradient = call.output();
  const ConstView upstream = call.input();
  state_logsumexp_backward(call.state(), upstream, gradient, call.context(gradient.device));
}

inline void topk(Call& call) {
  const TopKView out{.values = call.output(), .indices = call.output()};
  const ConstView x = call.input();
  const auto k = call.value<std::int64_t>();
  TopKOptions options;
  read(call, options);
  softmax_topk(x, k, out, options, call.context(x.device));
}

inline void topk_backward(Call& call) {
  const Gradients gradients = read_gradients(call);
  const ConstView grad_values = call.input();
  const ConstView indices = call.input();
  const ConstView x = call.input();
  call.any();  // k, which the indices show.
  TopKOptions options;
  read(call, options);
  softmax_topk_backward(x, indices, grad_values, gradients, options, call.context(x.device));
}

inline void matmul(Call& call) {
  const View out = call.output();
  const auto max = call.optional();
  const auto sum = call.optional();
  const ConstView a = call.input();
  const ConstView v = call.input();
  MatmulOptions options;
  read(call, options);
  if (max && sum) {
    softmax_matmul_and_state(a, v, {out, {*max, *sum}}, options, call.context(a.device));
  } else {
    softmax_matmul(a, v, out, options, call.context(a.device));
  }
}

inline PartUpstream read_upstream(Call& call) {
  return {.out = call.input(), .state_sum = call.optional<ConstView>()};
}

inline void matmul_backward(Call& call) {
  const Gradients gradients = read_gradients(call, &Gradients::v);
  const PartUpstream upstream = read_upstream(call);
  const ConstPartView result = call.part();
  const ConstView a = call.input();
  const ConstView v = call.input();
  MatmulOptions options;
  read(call, options);
  softmax_matmul_backward(a, v, result, upstream, gradients, options, call.context(a.device));
}

inline void merge_parts(Call& call) {
  const PartView merged{call.output(), {call.output(), call.output()}};
  std::vector<ConstPartView> parts;
  while (call.has_more()) parts.push_back(call.part());
  merge_outputs(parts, merged, call.context(merged.out.device));
}

inline void merge_parts_backward(Call& call) {
  const Gradients gradients{.x = call.optional(), .state_sum = call.optional()};
  const PartUpstream upstream = read_upstream(call);
  const ConstPartView merged = call.part();
  merge_outputs_backward(call.part(), merged, upstream, gradients, call.context(merged.out.device));
}

inline LinearInputs read_layer(Call& call) {
  return {call.input(), call.input(), call.optional<ConstView>(), call.optional<ConstView>()};
}

inline Gradients read_layer_gradients(Call& call) {
  Gradients gradients{.x = call.optional(),
                      .mask = call.optional(),
                      .temperature = call.optional(),
                      .weight = call.optional(),
                      .bias = call.optional(),
                      .residual = call.optional()};
  call.any();  // Which of them are wanted, which they show.
  return gradients;
}

template <auto kOperation>
void linear(Call& call) {
  const View out = call.output();
  const LinearInputs inputs = read_layer(call);
  LinearOptions options;
  read(call, options);
  kOperation(inputs, out, options, call.context(inputs.x.device));
}

template <auto kOperation>
void linear_backward(Call& call) {
  const Gradients gradients = read_layer_gradients(call);
  const ConstView grad_out = call.input();
  const ConstView out = call.input();
  const LinearInputs inputs = read_layer(call);
  LinearOptions options;
  read(call, options);
  kOperation(inputs, out, grad_out, gradients, options, call.context(inputs.x.device));
}

inline void linear_topk(Call& call) {
  const TopKView out{.values = call.output(), .indices = call.output()};
  const LinearInputs inputs = read_layer(call);
  const auto k = call.value<std::int64_t>();
  LinearTopKOptions options;
  read(call, options);
  linear_softmax_topk(inputs, k, out, options, call.context(inputs.x.device));
}

inline void linear_topk_backward(Call& call) {
  const Gradients gradients = read_layer_gradients(call);
  const ConstView grad_values = call.input();
  const ConstView indices = call.input();
  const LinearInputs inputs = read_layer(call);
  call.any();  // k, which the indices show.
  LinearTopKOptions options;
  read(call, options);
  linear_softmax_topk_backward(inputs, indices, grad_values, gradients, options,
                               call.context(inputs.x.device));
}

}  // namespace softfuse::bindings
