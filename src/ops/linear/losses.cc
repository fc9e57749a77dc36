// The linear losses, forward and backward.
#include "softfuse/linear_losses.h"

#include <utility>
#include <variant>

#include "ops/common/copies.h"
#include "ops/linear/loss_call.h"

namespace softfuse {
namespace {

// Stand-ins for every gradient that a backward pass could be asked for.
Gradients every_gradient(const LinearLoss& call, bool of_options) {
  const auto like = [&](const ConstView& array, DType dtype) {
    return scratch_view(array.shape, dtype, array.device);
  };
  const LinearInputs& inputs = call.inputs;
  const ScoreOptions& score = call.loss.options.score;
  Gradients all{.x = like(inputs.x, inputs.x.dtype),
                .weight = call.trained(like(inputs.weight, call.dtype()))};
  if (inputs.bias) all.bias = like(*inputs.bias, inputs.bias->dtype);
  if (!of_options) return all;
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

// Ordered copies of x and its gradient would leave a GPU only tiles that are too small for it.
bool is_too_tight_for_order(const LinearLoss& call, const std::optional<std::size_t>& limit) {
  constexpr int64_t kAmple = int64_t{512} << 20;
  const int64_t enough = 16 * call.source.rows.count * call.inputs.weight.shape[1];
  return call.is_on_cuda() && limit && std::cmp_less(*limit, std::min(enough, kAmple));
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
      loop(arena, ReadyLoss(backend, arena, call, results.progress.measures).call(), attempt);
      if (results.sum != nullptr) results.sum->run(backend);
      if (const auto& padded = settings.kept.logits) {
        const int64_t length = Box::whole(padded->shape).classes().last;
        zero_columns(backend, arena, *padded, {inputs.weight.shape[0], length});
      }
      if (kept.weight) zero_columns(backend, arena, *kept.weight, {0, call.frozen_features});
    };
  };
  const Budget::Steps at_once =
      with_sum([&](Arena& arena, const LinearLoss& ready, const Attempt& attempt) {
        differentiate_tiles(backend, arena, ready, {.measures = &results, .kept = kept.logits},
                            to_keep, attempt);
      });
  const Budget::Steps in_turn =
      with_sum([&](Arena& arena, const LinearLoss& ready, const Attempt& attempt) {
        measure_tiles(backend, arena, ready, loss, results, attempt);
        if (keeps)
          differentiate_tiles(backend, arena, ready, {.kept = kept.logits}, to_keep, attempt);
      });

  // What is too little for the backward pass is refused now, before a model has run.
  if (settings.max_workspace) {
    const auto least_for_backward = [&](bool of_options) {
      return budget.least_for([&](Arena& arena, const Attempt& attempt) {
        if (!loss.options.saved || (of_options && call.teacher != nullptr)) return;
        const Gradients all = every_gradient(call, of_options);
        const ReadyLoss ready(backend, arena, call, !all.mask && !all.temperature);
        differentiate_tiles(backend, arena, ready.call(), {}, all, attempt);
      });
    };
    budget.require(
        std::max({budget.least_for(in_turn), least_for_backward(false), least_for_backward(true)}));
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
  bool may_skip_rows = only_of_layer;
  const Budget::Steps steps = [&](Arena& arena, const Attempt& attempt) {
    if (of_weight) zero_columns(backend, arena, *of_weight, {0, call.frozen_features});
    const bool uses_kept = only_of_layer && (has_all || kept.logits);
    Factor* factor = uses_kept ? arena.take<Factor>(1) : nullptr;
    if (uses_kept) backend.run_map(UpstreamMap{problem.row_upstream, problem.denominator, factor});
    if (!uses_kept || !has_all) {
      const GradientSource source = uses_kept
                                        ? GradientSource{.kept = kept.logits, .of_kept = factor}
                                        : GradientSource{.upstream = upstream};
      const ReadyLoss ready(backend, arena, call, may_skip_rows);
      differentiate_tiles(backend, arena, ready.call(), source, out, attempt);
      return;
    }
    for (const auto& [from, to] : {std::pair(&kept.x, &out.x), std::pair(&kept.weight, &out.weight),
                                   std::pair(&kept.bias, &out.bias)}) {
      if (*from && *to) copy(backend, arena, **from, **to, {factor});
    }
  };
  const Budget budget = whole.budget(backend);
  if (!kept.logits && is_too_tight_for_order(call, settings.max_workspace)) {
    may_skip_rows = false;
    if (budget.try_perform(steps)) return;
    may_skip_rows = only_of_layer;
  }
  budget.perform(steps);
}

Teacher teacher_of(const LinearInputs& inputs, const LinearDivergenceOptions& options) {
  Teacher teacher{inputs, options.loss.score};
  teacher.score.scale = options.teacher_scale;
  teacher.score.softcap = options.teacher_softcap;
  return teacher;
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
          {options.max_workspace, options.tf32, {}, 0, nullptr, options.batch_invariant}, context);
}

void linear_token_logprobs_backward(const LinearInputs& inputs, const ConstView& target,
                                    const TokenGradients& grad_out, const Gradients& gradients,
                                    const LinearTokenOptions& options, const Context& context) {
  backward("linear_token_logprobs_backward", inputs, Loss::of(target, options.tokens),
           {grad_out.logprobs, grad_out.entropy}, gradients,
           {options.max_workspace, options.tf32, {}, 0, nullptr, options.batch_invariant}, context);
}

void linear_divergence(const LinearInputs& student, const LinearInputs& teacher, const View& out,
                       const LinearDivergenceOptions& options, const Context& context) {
  const Teacher other = teacher_of(teacher, options);
  forward("linear_divergence", student, Loss::of(options.loss), {out},
          {options.max_workspace, options.tf32, options.kept, 0, &other}, context);
}

void linear_divergence_backward(const LinearInputs& student, const LinearInputs& teacher,
                                const ConstView& grad_out, const Gradients& gradients,
                                const LinearDivergenceOptions& options, const Context& context) {
  const Teacher other = teacher_of(teacher, options);
  backward("linear_divergence_backward", student, Loss::of(options.loss), {grad_out}, gradients,
           {options.max_workspace, options.tf32, options.kept, 0, &other}, context);
}

}  // namespace softfuse
