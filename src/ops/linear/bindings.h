// The bindings of the operations that begin with a linear layer.
#pragma once

#include "ops/loss/bindings.h"

namespace softfuse::bindings {

void declare_layer(auto& its, LinearInputs& inputs, bool& tf32, Gradients& gradients) {
  its.argument("x", inputs.x, gradients.x);
  its.argument("weight", inputs.weight, gradients.weight);
  its.argument("bias", inputs.bias, gradients.bias);
  its.argument("tf32", tf32);
}

template <auto kForward, auto kBackward>
struct LinearNormalise {
  LinearInputs inputs;
  LinearOptions options;
  View out;
  ConstView grad_out;
  Gradients gradients;

  void declare(auto& its) {
    declare_layer(its, inputs, options.tf32, gradients);
    its.argument("residual", inputs.residual, gradients.residual);
    its.argument("dtype", ForResults{"dtype?"});
    declare_dropout(its, options.dropout);
    declare_scores(its, options.score, gradients);
    its.result("out", out, grad_out);
  }
  void forward(const Context& context) const { kForward(inputs, out, options, context); }
  void backward(const Context& context) const {
    kBackward(inputs, out, grad_out, gradients, options, context);
  }
};

using LinearSoftmax = LinearNormalise<linear_softmax, linear_softmax_backward>;
using LinearLogSoftmax = LinearNormalise<linear_log_softmax, linear_log_softmax_backward>;

struct LinearSoftmaxTopK {
  LinearInputs inputs;
  std::int64_t k = 0;
  LinearTopKOptions options;
  TopKView out;
  ConstView grad_values;
  Gradients gradients;

  void declare(auto& its) {
    declare_layer(its, inputs, options.tf32, gradients);
    its.argument("residual", inputs.residual, gradients.residual);
    its.argument("k", k);
    its.argument("log", options.log);
    its.argument("renormalize", options.renormalize);
    declare_scores(its, options.score, gradients);
    its.result("values", out.values, grad_values);
    its.result("indices", out.indices);
  }
  void forward(const Context& context) const {
    linear_softmax_topk(inputs, k, out, options, context);
  }
  void backward(const Context& context) const {
    linear_softmax_topk_backward(inputs, out.indices, grad_values, gradients, options, context);
  }
};

void declare_kept(auto& its, KeptGradients& kept) {
  its.result("kept_logits", kept.logits);
  its.result("kept_x", kept.x);
  its.result("kept_weight", kept.weight);
  its.result("kept_bias", kept.bias);
}

struct LinearCrossEntropy : Loss {
  LinearInputs inputs;
  LinearCrossEntropyOptions options;

  void declare(auto& its) {
    declare_layer(its, inputs, options.tf32, gradients);
    its.argument("target", As{"integers", target});
    its.argument("max_workspace", options.max_workspace);
    its.argument("frozen_features", As{"int?", options.frozen_features});
    its.argument("keeps", ForResults{"int"});
    declare_loss(its, options.loss);
    declare_kept(its, options.kept);
  }
  void forward(const Context& context) const {
    linear_cross_entropy(inputs, target, out, options, context);
  }
  void backward(const Context& context) const {
    linear_cross_entropy_backward(inputs, target, grad_out, gradients, options, context);
  }
};

struct LinearTokenLogprobs : Tokens {
  LinearInputs inputs;
  LinearTokenOptions options;

  void declare(auto& its) {
    declare_layer(its, inputs, options.tf32, gradients);
    its.argument("max_workspace", options.max_workspace);
    its.argument("batch_invariant", options.batch_invariant);
    declare_tokens(its, options.tokens);
  }
  void forward(const Context& context) const {
    linear_token_logprobs(inputs, target, out, options, context);
  }
  void backward(const Context& context) const {
    linear_token_logprobs_backward(inputs, target, grad_out, gradients, options, context);
  }
};

struct LinearDivergence : Distillation {
  LinearInputs student;
  LinearInputs teacher;
  LinearDivergenceOptions options;

  void declare(auto& its) {
    declare_layer(its, student, options.tf32, gradients);
    its.argument("teacher_x", teacher.x);
    its.argument("teacher_weight", teacher.weight);
    its.argument("teacher_bias", teacher.bias);
    its.argument("teacher_scale", options.teacher_scale);
    its.argument("teacher_softcap", options.teacher_softcap);
    its.argument("max_workspace", options.max_workspace);
    its.argument("keeps", ForResults{"int"});
    declare_divergence(its, options.loss);
    declare_kept(its, options.kept);
  }
  void forward(const Context& context) const {
    linear_divergence(student, teacher, out, options, context);
  }
  void backward(const Context& context) const {
    linear_divergence_backward(student, teacher, grad_out, gradients, options, context);
  }
};

}  // namespace softfuse::bindings
