// linear_cross_entropy and linear_token_logprobs, forward and backward.
#include "softfuse/linear_losses.h"

#include <utility>
#include <variant>

#include "ops/common/copies.h"
#include "ops/linear/loss_call.h"

namespace softfuse {
namespace {

// Stand-ins for every gradient that a backward pass could be asked for.
Gradients every_gradient(const LinearLoss& call) {
  const auto like = [&](const ConstView& array, DType dtype) {
    return scratch_view(array.shape, dtype, array.device);
  };
  const LinearInputs& inputs = call.inputs;
  const ScoreOptions& score = call.loss.options.score;
  Gradients all{.x = like(inputs.x, call.dtype()),
                .weight = call.trained(like(inputs.weight, call.dtype()))};
  if (inputs.bias) all.bias = like(*inputs.bias, inputs.bias->dtype);
  // Not in 16 bits, whose sums would be as large as a mask that may well be a constant.
  if (score.mask && is_float(score.mask->dtype)) all.mask = like(*score.mask, DType::kFloat32);
  if (const auto* array = std::get_if<ConstView>(&score.temperature)) {
    all.temperature = like(*array, array->dtype);
  }
  return all;
}

void zero_columns(const Backend& backend, Arena& arena, const View& array, Span columns) {
  if (columns.size() > 0) set_to_zero(backend, arena, columns_of(array, columns));
}

void forward(std::string_view name, const LinearInputs& inputs, const Loss& loss,
             const TokenResults& out, const LossSettings& settings, const Context& context) {
  LossProblem problem;
  LinearLossCall whole(name, inputs, loss, settings, problem, problem.targets);
  whole.loss().bind_results(problem, out);
  const KeptGradients kept = whole.bind_kept(true);
  Backend& backend = whole.start(context);
  const LinearLoss call = whole.checked(backend);
  const Budget budget = whole.budget(backend);
  const Measurement results{out, problem.progress, whole.loss().sum()};
  const bool keeps = kept.logits || kept.x || kept.weight || kept.bias;
  const Gradients to_keep{.x = kept.x, .weight = call.trained(kept.weight), .bias = kept.bias};

  const auto with_sum = [&](const auto& loop) -> Budget::Steps {
    return [&, loop](Arena& arena, const Attempt& attempt) {
      if (results.sum != nullptr) results.sum->place(arena);
      loop(arena, attempt);
      if (results.sum != nullptr) results.sum->run(backend);
      if (const auto& padded = settings.kept.logits) {
        const int64_t length = Box::whole(padded->shape).classes().last;
        zero_columns(backend, arena, *padded, {inputs.weight.shape[0], length});
      }
      if (kept.weight) zero_columns(backend, arena, *kept.weight, {0, call.frozen_features});
    };
  };
  const Budget::Steps at_once = with_sum([&](Arena& arena, const Attempt& attempt) {
    differentiate_tiles(backend, arena, call, {.measures = &results, .kept = kept.logits}, to_keep,
                        attempt);
  });
  const Budget::Steps in_turn = with_sum([&](Arena& arena, const Attempt& attempt) {
    if (results.progress.measures) {
      measure_tiles(backend, arena, call, results, attempt);
    } else {
      LossProblem finishing = problem;
      direct_terms(finishing, results.sum);
      backend.run_map(finishing);
    }
    if (keeps) differentiate_tiles(backend, arena, call, {.kept = kept.logits}, to_keep, attempt);
  });

  // What is too little for the backward pass is refused now, before a model has run.
  if (settings.max_workspace) {
    const auto backward = [&](Arena& arena, const Attempt& attempt) {
      if (loss.options.saved)
        differentiate_tiles(backend, arena, call, {}, every_gradient(call), attempt);
    };
    budget.require(std::max(budget.least_for(in_turn), budget.least_for(backward)));
  }
  if (!keeps || !budget.try_perform(at_once)) budget.perform(in_turn);
}

void backward(std::string_view name, const LinearInputs& inputs, const Loss& loss,
              const LossUpstream& upstream, const Gradients& gradients,
              const LossSettings& settings, const Context& context) {
  GradientProblem problem;
  LinearLossCall whole(name, inputs, loss, settings, problem, problem.targets);
  whole.loss().bind_upstream(problem, upstream);
  KeptGradients kept = whole.bind_kept(false);
  Gradients out = whole.bind_gradients(gradients);
  Backend& backend = whole.start(context);
  const LinearLoss call = whole.checked(backend);
  const std::optional<View> of_weight = std::exchange(out.weight, call.trained(out.weight));
  kept.weight = call.trained(kept.weight);

  const bool only_of_layer = !out.mask && !out.temperature;
  const bool has_all =
      (!out.x || kept.x) && (!out.weight || kept.weight) && (!out.bias || kept.bias);
  if (only_of_layer && !out.x && !out.weight && !out.bias) return;
  whole.budget(backend).perform([&](Arena& arena, const Attempt& attempt) {
    if (of_weight) zero_columns(backend, arena, *of_weight, {0, call.frozen_features});
    if (!only_of_layer || !(has_all || kept.logits)) {
      differentiate_tiles(backend, arena, call, {.upstream = upstream}, out, attempt);
      return;
    }
    auto* factor = arena.take<Factor>(1);
    backend.run_map(UpstreamMap{problem.row_upstream, problem.denominator, factor});
    if (!has_all) {
      differentiate_tiles(backend, arena, call, {.kept = kept.logits, .of_kept = factor}, out,
                          attempt);
      return;
    }
    for (const auto& [from, to] : {std::pair(&kept.x, &out.x), std::pair(&kept.weight, &out.weight),
                                   std::pair(&kept.bias, &out.bias)}) {
      if (*from && *to) copy(backend, arena, **from, **to, {factor});
    }
  });
}

}  // namespace

void linear_cross_entropy(const LinearInputs& inputs, const ConstView& target, const View& out,
                          const LinearCrossEntropyOptions& options, const Context& context) {
  forward("linear_cross_entropy", inputs, {target, options.loss}, {out},
          {options.max_workspace, options.tf32, options.kept, options.frozen_features}, context);
}

void linear_cross_entropy_backward(const LinearInputs& inputs, const ConstView& target,
                                   const ConstView& grad_out, const Gradients& gradients,
                                   const LinearCrossEntropyOptions& options,
                                   const Context& context) {
  backward("linear_cross_entropy_backward", inputs, {target, options.loss}, {grad_out}, gradients,
           {options.max_workspace, options.tf32, options.kept, options.frozen_features}, context);
}

void linear_token_logprobs(const LinearInputs& inputs, const ConstView& target,
                           const TokenResults& out, const LinearTokenOptions& options,
                           const Context& context) {
  forward("linear_token_logprobs", inputs, Loss::of(target, options.tokens), out,
          {options.max_workspace, options.tf32, {}}, context);
}

void linear_token_logprobs_backward(const LinearInputs& inputs, const ConstView& target,
                                    const TokenGradients& grad_out, const Gradients& gradients,
                                    const LinearTokenOptions& options, const Context& context) {
  backward("linear_token_logprobs_backward", inputs, Loss::of(target, options.tokens),
           {grad_out.logprobs, grad_out.entropy}, gradients,
           {options.max_workspace, options.tf32, {}}, context);
}

}  // namespace softfuse
