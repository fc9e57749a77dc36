// Attention, reading its arguments in the order of python/softfuse/_kernels.py.
#pragma once

#include "bindings/operations.h"

namespace softfuse::bindings {

inline AttentionInputs read_operands(Call& call) {
  return {call.input(), call.input(), call.input(), call.optional<ConstView>()};
}

inline void read(Call& call, AttentionOptions& options) {
  options.scale = call.value_or_none<double>();
  call.any();  // Whether there is a state, which the results show.
  call.read(options.tf32);
  call.read(options.dropout);
  call.read(options.score);
  options.score.scale = {};
}

inline void attend(Call& call) {
  const View out = call.output();
  const auto max = call.optional();
  const auto sum = call.optional();
  const AttentionInputs inputs = read_operands(call);
  AttentionOptions options;
  read(call, options);
  if (max && sum) {
    attention_and_state(inputs, {out, {*max, *sum}}, options, call.context(inputs.q.device));
  } else {
    attention(inputs, out, options, call.context(inputs.q.device));
  }
}

inline void attend_backward(Call& call) {
  AttentionGradients gradients;
  for (std::optional<View>* each : {&gradients.q, &gradients.mask, &gradients.temperature,
                                    &gradients.k, &gradients.v, &gradients.sinks}) {
    *each = call.optional();
  }
  call.any();  // Which of them are wanted, which they show.
  const PartUpstream upstream = read_upstream(call);
  const ConstPartView result = call.part();
  const AttentionInputs inputs = read_operands(call);
  AttentionOptions options;
  read(call, options);
  attention_backward(inputs, result, upstream, gradients, options, call.context(inputs.q.device));
}

}  // namespace softfuse::bindings
