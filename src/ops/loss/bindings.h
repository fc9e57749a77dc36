// The bindings of the losses.
#pragma once

#include "ops/common/binding.h"

namespace softfuse::bindings {

void declare_shard(auto& its, std::optional<Shard>& shard) {
  its.shard_argument("step", Within{shard, &Shard::step});
  its.shard_argument("totals", Within{shard, &Shard::totals});
  its.shard_argument("reserved", Within{shard, &Shard::reserved});
}

// What cross-entropy has, whether its logits are stored or come from a layer.
struct Loss {
  ConstView target;
  View out;
  ConstView grad_out;
  Gradients gradients;

  void declare_loss(auto& its, CrossEntropyOptions& options) {
    its.argument("class_weight", options.class_weight);
    its.argument("ignore_index", options.ignore_index);
    its.argument("reduction", options.reduction);
    its.argument("label_smoothing", options.label_smoothing);
    its.argument("z_loss", options.z_loss);
    declare_scores(its, options.score, gradients);
    declare_shard(its, options.shard);
    its.result("out", out, grad_out);
    its.result("saved", Within{options.saved, &SavedLoss::rows});
    its.result("denominator", Within{options.saved, &SavedLoss::denominator});
  }
};

struct CrossEntropy : Loss {
  ConstView logits;
  CrossEntropyOptions options;

  void declare(auto& its) {
    its.argument("x", logits, gradients.x);
    its.argument("target", As{"numbers", target}, gradients.target);
    its.argument("dim", options.dim);
    declare_loss(its, options);
  }
  void forward(const Context& context) const {
    cross_entropy(logits, target, out, options, context);
  }
  void backward(const Context& context) const {
    cross_entropy_backward(logits, target, grad_out, gradients, options, context);
  }
};

// The same for the targets' log-probabilities.
struct Tokens {
  ConstView target;
  TokenResults out;
  TokenGradients grad_out;
  Gradients gradients;

  void declare_tokens(auto& its, TokenOptions& options) {
    its.argument("target", As{"integers", target});
    its.argument("ignore_index", options.ignore_index);
    its.argument("entropy", ForResults{"bool"});
    its.argument("predictions", ForResults{"bool?"});
    declare_scores(its, options.score, gradients);
    declare_shard(its, options.shard);
    its.result("logprobs", out.logprobs, grad_out.logprobs);
    its.result("entropies", out.entropy, grad_out.entropy);
    its.result("predicted", out.predictions);
    its.result("saved", Within{options.saved, &SavedLoss::rows});
  }
};

struct TokenLogprobs : Tokens {
  ConstView logits;
  TokenOptions options;

  void declare(auto& its) {
    its.argument("x", logits, gradients.x);
    declare_tokens(its, options);
  }
  void forward(const Context& context) const {
    token_logprobs(logits, target, out, options, context);
  }
  void backward(const Context& context) const {
    token_logprobs_backward(logits, target, grad_out, gradients, options, context);
  }
};

// The same for a divergence, whose mask and temperature have no gradient.
struct Distillation {
  View out;
  ConstView grad_out;
  Gradients gradients;

  void declare_divergence(auto& its, DivergenceOptions& options) {
    its.argument("beta", options.beta);
    its.argument("counted", As{"booleans?", options.counted});
    its.argument("reduction", options.reduction);
    declare_scores(its, options.score, kNoGradients);
    declare_shard(its, options.shard);
    its.result("out", out, grad_out);
    its.result("saved", Within{options.saved, &SavedLoss::rows});
    its.result("denominator", Within{options.saved, &SavedLoss::denominator});
  }
};

struct Divergence : Distillation {
  ConstView student;
  ConstView teacher;
  DivergenceOptions options;

  void declare(auto& its) {
    its.argument("x", student, gradients.x);
    its.argument("teacher", teacher);
    declare_divergence(its, options);
  }
  void forward(const Context& context) const {
    divergence(student, teacher, out, options, context);
  }
  void backward(const Context& context) const {
    divergence_backward(student, teacher, grad_out, gradients, options, context);
  }
};

// A step between the calls of a shard's forward pass. It has no backward pass.
struct MergeLossTotals {
  ConstView totals;
  View merged;

  void declare(auto& its) {
    its.argument("totals", totals);
    its.result("merged", merged);
  }
  void forward(const Context& context) const { merge_loss_totals(totals, merged, context); }
};

}  // namespace softfuse::bindings
