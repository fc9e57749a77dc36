// cross_entropy and token_logprobs, forward and backward, and the merge of their shards.
#include "softfuse/losses.h"

#include "ops/common/gradient_call.h"
#include "ops/loss/call.h"
#include "ops/loss/steps.h"

namespace softfuse {
namespace {

int64_t class_axis(std::string_view operation, const ConstView& logits,
                   std::optional<int64_t> dim) {
  const Checks checks(operation);
  if (logits.shape.empty()) checks.fail("logits is 0-d; expected an axis of classes");
  if (!dim && logits.shape.size() > 2) {
    checks.fail("logits has shape ", logits.shape, " and there is no dim; expected dim=-1 for ",
                "classes along the last axis, or dim=1 as in PyTorch");
  }
  return dim.value_or(-1);
}

Kind target_kind(const Loss& loss) { return loss.tokens ? Kind::kInteger : Kind::kNumber; }

void forward(std::string_view name, const ConstView& logits, int64_t axis, const Loss& loss,
             const TokenResults& out, const Context& context) {
  LossProblem bound;
  SourceCall source(name, "logits", logits, axis, loss.options.score, bound);
  LossCall call(source, bound.targets, loss, target_kind(loss));
  call.bind_results(bound, out);
  source.finish(Order::kLogical);

  Backend& backend = call.start(context);
  backend.perform([&](Arena& arena) {
    Summation* sum = call.sum();
    if (sum != nullptr) sum->place(arena);
    direct_terms(bound, sum);
    solve_loss(backend, arena, bound);
    if (sum != nullptr) sum->run(backend);
  });
}

void backward(std::string_view name, const ConstView& logits, int64_t axis, const Loss& loss,
              const LossUpstream& upstream, const Gradients& gradients, const Context& context) {
  GradientCall rows(name, loss.forward(), "logits", logits, axis, loss.options.score);
  LossCall call(rows.source(), rows.problem().targets, loss, target_kind(loss));
  call.bind_upstream(rows.problem(), upstream);
  rows.bind_gradients(gradients, nullptr, &loss.target.value());
  rows.run(call.start(context));
}

}  // namespace

void cross_entropy(const ConstView& logits, const ConstView& target, const View& out,
                   const CrossEntropyOptions& options, const Context& context) {
  constexpr std::string_view kName = "cross_entropy";
  forward(kName, logits, class_axis(kName, logits, options.dim), {target, options}, {out}, context);
}

void cross_entropy_backward(const ConstView& logits, const ConstView& target,
                            const ConstView& grad_out, const Gradients& gradients,
                            const CrossEntropyOptions& options, const Context& context) {
  constexpr std::string_view kName = "cross_entropy_backward";
  backward(kName, logits, class_axis(kName, logits, options.dim), {target, options}, {grad_out},
           gradients, context);
}

void token_logprobs(const ConstView& logits, const ConstView& target, const TokenResults& out,
                    const TokenOptions& options, const Context& context) {
  constexpr std::string_view kName = "token_logprobs";
  forward(kName, logits, class_axis(kName, logits, -1), Loss::of(target, options), out, context);
}

void token_logprobs_backward(const ConstView& logits, const ConstView& target,
                             const TokenGradients& grad_out, const Gradients& gradients,
                             const TokenOptions& options, const Context& context) {
  constexpr std::string_view kName = "token_logprobs_backward";
  backward(kName, logits, class_axis(kName, logits, -1), Loss::of(target, options),
           {grad_out.logprobs, grad_out.entropy}, gradients, context);
}

void merge_loss_totals(const ConstView& totals, const View& merged, const Context& context) {
  const Checks checks("merge_loss_totals", totals.device);
  const ConstView all = checks.input("totals", totals);
  const ConstView out = checks.output("merged", merged);
  if (all.shape.size() < 2) {
    checks.fail("totals has shape ", all.shape, "; expected (shards, ..., ", kTotalsPerRow, ")");
  }
  const std::span but_last(all.shape.begin(), all.shape.size() - 1);
  const Dims row_shape(but_last.subspan(1));
  const MergeTotalsMap map{.pieces = all.shape[0],
                           .rows = element_count(row_shape),
                           .totals = totals_in(checks, "totals", all, Dims(but_last)),
                           .merged = totals_in(checks, "merged", out, row_shape)};
  checks.disjoint("merged", out, "totals", all);
  const Backend backend(checks, context);
  if (!backend.only_asks()) backend.run_map(map);
}

}  // namespace softfuse
