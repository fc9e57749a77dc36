// The losses, each reading its arguments in the order of python/softfuse/_kernels.py. A shard's
// call ends with the fields of its Shard.
#pragma once

#include "bindings/operations.h"

namespace softfuse::bindings {

inline void read(Call& call, std::optional<Shard>& shard) {
  if (!call.has_more()) return;
  shard = {.step = static_cast<Shard::Step>(call.value<int>()),
           .totals = call.optional().value_or(View{}),
           .reserved = call.value<std::size_t>()};
}

inline void read(Call& call, CrossEntropyOptions& options) {
  options.class_weight = call.optional<ConstView>();
  call.read(options.ignore_index);
  options.reduction = static_cast<Reduction>(call.value<int>());
  call.read(options.label_smoothing);
  call.read(options.z_loss);
  call.read(options.score);
  read(call, options.shard);
}

inline void read(Call& call, TokenOptions& options) {
  call.read(options.ignore_index);
  call.any();  // Whether there is an entropy, which the results show.
  call.read(options.score);
  read(call, options.shard);
}

inline std::optional<SavedLoss> read_saved(Call& call) {
  const auto rows = call.optional();
  const auto denominator = call.optional();
  if (!rows) return std::nullopt;
  return SavedLoss{.rows = *rows, .denominator = denominator.value_or(View{})};
}

inline std::optional<SavedLoss> read_saved_rows(Call& call) {
  const auto rows = call.optional();
  return rows ? std::optional(SavedLoss{.rows = *rows}) : std::nullopt;
}

inline void loss(Call& call) {
  const View out = call.output();
  CrossEntropyOptions options{.saved = read_saved(call)};
  const ConstView logits = call.input();
  const ConstView target = call.input();
  options.dim = call.value_or_none<std::int64_t>();
  read(call, options);
  cross_entropy(logits, target, out, options, call.context(logits.device));
}

inline void loss_backward(Call& call) {
  const Gradients gradients = read_gradients(call, &Gradients::target);
  const ConstView grad_out = call.input();
  CrossEntropyOptions options{.saved = read_saved(call)};
  const ConstView logits = call.input();
  const ConstView target = call.input();
  options.dim = call.value_or_none<std::int64_t>();
  read(call, options);
  cross_entropy_backward(logits, target, grad_out, gradients, options, call.context(logits.device));
}

inline void tokens(Call& call) {
  const TokenResults out{.logprobs = call.output(), .entropy = call.optional()};
  TokenOptions options{.saved = read_saved_rows(call)};
  const ConstView logits = call.input();
  const ConstView target = call.input();
  read(call, options);
  token_logprobs(logits, target, out, options, call.context(logits.device));
}

inline void tokens_backward(Call& call) {
  const Gradients gradients = read_gradients(call);
  const TokenGradients grad_out{.logprobs = call.input(), .entropy = call.optional<ConstView>()};
  TokenOptions options{.saved = read_saved_rows(call)};
  const ConstView logits = call.input();
  const ConstView target = call.input();
  read(call, options);
  token_logprobs_backward(logits, target, grad_out, gradients, options,
                          call.context(logits.device));
}

inline void merge_totals(Call& call) {
  const View merged = call.output();
  merge_loss_totals(call.input(), merged, call.context(merged.device));
}

// What the linear losses' arguments begin with.
struct Head {
  LinearInputs inputs;
  ConstView target;
  std::optional<std::size_t> max_workspace;
  bool tf32;

  explicit Head(Call& call)
      : inputs{call.input(), call.input(), call.optional<ConstView>()},
        target(call.input()),
        max_workspace(call.value_or_none<std::int64_t>()),
        tf32(call.value<bool>()) {}
};

inline Gradients read_head_gradients(Call& call) {
  Gradients gradients{.x = call.optional(),
                      .mask = call.optional(),
                      .temperature = call.optional(),
                      .weight = call.optional(),
                      .bias = call.optional()};
  call.any();  // Which of them are wanted, which they show.
  return gradients;
}

// From what the forward pass keeps to the last argument. An operator gives empty arrays for the
// gradients that it does not keep, so a bit for each tells which count.
inline std::pair<Head, LinearCrossEntropyOptions> read_linear_loss(Call& call) {
  LinearCrossEntropyOptions options{.loss = {.saved = read_saved(call)}};
  KeptGradients& kept = options.kept;
  kept = {call.optional(), call.optional(), call.optional(), call.optional()};
  const Head head(call);
  auto keeps = call.value<unsigned>();
  for (std::optional<View>* view : {&kept.logits, &kept.x, &kept.weight, &kept.bias}) {
    if (keeps % 2 == 0) view->reset();
    keeps /= 2;
  }
  options.max_workspace = head.max_workspace;
  options.tf32 = head.tf32;
  read(call, options.loss);
  return {head, options};
}

inline std::pair<Head, LinearTokenOptions> read_linear_tokens(Call& call) {
  TokenOptions tokens{.saved = read_saved_rows(call)};
  const Head head(call);
  read(call, tokens);
  return {head, {tokens, head.max_workspace, head.tf32}};
}

inline void linear_loss(Call& call) {
  const View out = call.output();
  const auto [head, options] = read_linear_loss(call);
  linear_cross_entropy(head.inputs, head.target, out, options, call.context(head.inputs.x.device));
}

inline void linear_loss_backward(Call& call) {
  const Gradients gradients = read_head_gradients(call);
  const ConstView grad_out = call.input();
  const auto [head, options] = read_linear_loss(call);
  linear_cross_entropy_backward(head.inputs, head.target, grad_out, gradients, options,
                                call.context(head.inputs.x.device));
}

inline void linear_tokens(Call& call) {
  const TokenResults out{.logprobs = call.output(), .entropy = call.optional()};
  const auto [head, options] = read_linear_tokens(call);
  linear_token_logprobs(head.inputs, head.target, out, options, call.context(head.inputs.x.device));
}

inline void linear_tokens_backward(Call& call) {
  const Gradients gradients = read_head_gradients(call);
  const TokenGradients grad_out{.logprobs = call.input(), .entropy = call.optional<ConstView>()};
  const auto [head, options] = read_linear_tokens(call);
  linear_token_logprobs_backward(head.inputs, head.target, grad_out, gradients, options,
                                 call.context(head.inputs.x.device));
}

}  // namespace softfuse::bindings
