// The bindings of the sampling operations.
#pragma once

#include "ops/common/binding.h"

namespace softfuse::bindings {

// As for the temperature, a per-row array has a name of its own.
void declare_filters(auto& its, Filters& filters) {
  its.argument("top_k", As{"int?", filters.top_k});
  its.argument("top_ks", As{"integers?", filters.top_k});
  its.argument("top_p", As{"float?", filters.top_p});
  its.argument("top_ps", As{"floats?", filters.top_p});
  its.argument("min_p", As{"float?", filters.min_p});
  its.argument("min_ps", As{"floats?", filters.min_p});
  its.argument("joint", filters.joint);
  its.argument("allowed", As{"bits?", filters.allowed});
}

void declare_draw(auto& its, SampleOptions& options) {
  its.argument("seed", As{"word?", options.seed});
  its.argument("seeds", As{"seed?", options.seed});
  its.argument("position", As{"int?", options.position});
  its.argument("positions", As{"integers?", options.position});
  declare_filters(its, options.filters);
  declare_scores(its, options.score, kNoGradients);
}

// The results of sample, and the arguments that decide them.
struct SampleResults {
  View tokens;
  std::optional<Logprobs> of;
  LogprobsView logprobs;
  std::optional<TopKView> top;

  void declare(auto& its) {
    its.argument("logprobs_of", As{"logprobs?", of});
    its.argument("top", ForResults{"int"});
    its.result("tokens", tokens);
    its.result("logprobs", logprobs.values);
    its.result("ranks", logprobs.ranks);
    its.result("values", Within{top, &TopKView::values});
    its.result("indices", Within{top, &TopKView::indices});
  }
  [[nodiscard]] SampleView view() const {
    if (!of) return {tokens};
    return {tokens, LogprobsView{*of, logprobs.values, logprobs.ranks, top}};
  }
};

struct Sample {
  ConstView x;
  SampleOptions options;
  SampleResults out;

  void declare(auto& its) {
    its.argument("x", x);
    declare_draw(its, options);
    out.declare(its);
  }
  void forward(const Context& context) const { sample(x, out.view(), options, context); }
};

struct LinearSample {
  LinearInputs inputs;
  SampleOptions options;
  SampleResults out;

  void declare(auto& its) {
    its.argument("x", inputs.x);
    its.argument("weight", inputs.weight);
    its.argument("bias", inputs.bias);
    its.argument("tf32", options.tf32);
    its.argument("batch_invariant", options.batch_invariant);
    declare_draw(its, options);
    out.declare(its);
  }
  void forward(const Context& context) const {
    linear_sample(inputs, out.view(), options, context);
  }
};

struct FilteredSoftmax {
  ConstView x;
  FilteredSoftmaxOptions options;
  View out;
  ConstView grad_out;
  Gradients gradients;

  void declare(auto& its) {
    its.argument("x", x, gradients.x);
    its.argument("log", options.log);
    its.argument("dtype", ForResults{"dtype?"});
    declare_filters(its, options.filters);
    declare_scores(its, options.score, gradients);
    its.result("out", out, grad_out);
  }
  void forward(const Context& context) const { filtered_softmax(x, out, options, context); }
  void backward(const Context& context) const {
    filtered_softmax_backward(x, grad_out, gradients, options, context);
  }
};

struct VerifyDraft {
  DraftInputs inputs;
  SampleOptions options;
  VerifiedView out;

  void declare(auto& its) {
    its.argument("x", inputs.x);
    its.argument("draft", As{"integers", inputs.draft});
    its.argument("draft_probs", inputs.draft_probs);
    declare_draw(its, options);
    its.result("tokens", out.tokens);
    its.result("counts", out.counts);
  }
  void forward(const Context& context) const { verify_draft(inputs, out, options, context); }
};

}  // namespace softfuse::bindings
