// The backward passes of the linear operations. That of softmax leaves the logits' gradient in
// scratch memory, in the operands' type, and the layer's gradients are its products and sums.
#include <variant>

#include "core/array_maps.h"
#include "ops/common/copies.h"
#include "ops/common/gradient_call.h"
#include "ops/common/overlap.h"
#include "ops/linear/call.h"
#include "ops/linear/products.h"
#include "ops/topk/call.h"

namespace softfuse {
namespace {

class BackwardCall {
 public:
  // With `out`, that stands in for the logits.
  BackwardCall(std::string_view name, Forward forward, const LinearInputs& inputs,
               const ConstView* out, const ScoreOptions& score, bool tf32)
      : inputs_(inputs),
        logits_(scratch_view(logit_shape(name, inputs), reduced_dtype(inputs.x.dtype),
                             inputs.x.device)),
        of_logits_(scratch_view(logits_.shape, inputs.x.dtype, logits_.device)),
        upstream_(logits_),
        rows_(name, forward, "out", out != nullptr ? *out : logits_, -1, score),
        layer_(rows_.source(), inputs, tf32, remaking_.logits) {
    rows_.problem().from_output = out != nullptr;
    rows_.source().set_use({.shares_max = false});
  }

  void bind_upstream(const ConstView& grad_out, const Dropout& dropout) {
    SourceCall& source = rows_.source();
    if (rows_.problem().logs()) source.checks().no_dropout(dropout);
    source.bind_dropout(dropout);
    source.checks().shape("grad_out", grad_out, logits_.shape);
    source.layout().bind(rows_.problem().upstream, source.input("grad_out", grad_out));
  }

  void bind_upstream(const ConstView& indices, const ConstView& grad_values, bool renormalize) {
    bind_chosen(rows_.source(), indices, grad_values, renormalize, chosen_, of_chosen_);
    rows_.source().layout().bind(rows_.problem().upstream, upstream_);
  }

  void run(const Gradients& gradients, const Context& context) {
    SourceCall& source = rows_.source();
    const auto of_optional = [&](const char* name, const auto& wanted, const auto& argument) {
      return gradient_of(source, name, wanted, argument ? &*argument : nullptr);
    };
    const ConstView* of_x = gradient_of(source, "gradients.x", gradients.x, &layer_.x());
    const ConstView* of_weight =
        gradient_of(source, "gradients.weight", gradients.weight, &layer_.weight());
    const ConstView* of_bias = of_optional("gradients.bias", gradients.bias, inputs_.bias);
    const ConstView* of_residual =
        of_optional("gradients.residual", gradients.residual, inputs_.residual);
    // A wider residual's gradient keeps its range and precision.
    const bool is_wider =
        of_residual != nullptr && size_of(of_residual->dtype) > size_of(of_logits_.dtype);
    if (is_wider) of_logits_ = logits_;
    Gradients of_scores = gradients;
    of_scores.x = of_scores.weight = of_scores.bias = of_scores.residual = std::nullopt;
    if (gradients.x || gradients.weight || gradients.bias || gradients.residual) {
      of_scores.x = of_logits_;
    }
    rows_.bind_gradients(of_scores);
    rows_.problem().wide |= has_few_float_rows(inputs_.x);
    remaking_.wide = rows_.problem().wide;

    Backend& backend = source.start(context);
    backend.perform([&](Arena& arena) {
      if (of_scores.x) {
        give_memory(arena, of_logits_);
        follow(rows_.problem().x_gradient, of_logits_);
      }
      differentiate_scores(backend, arena);
      if (of_bias != nullptr) copy(backend, arena, of_logits_, *of_bias);
      if (of_residual != nullptr) copy(backend, arena, of_logits_, *of_residual);
      if (of_x == nullptr && of_weight == nullptr) return;
      const View factor = in_operand_type(backend, arena);
      if (of_x != nullptr) pass_back(backend, arena, *of_x, factor, layer_.weight(), false);
      if (of_weight != nullptr) pass_back(backend, arena, *of_weight, factor, layer_.x(), true);
    });
  }

 private:
  void differentiate_scores(const Backend& backend, Arena& arena) {
    const Arena::Loan loan(arena);
    GradientProblem& problem = rows_.problem();
    if (!problem.from_output) {
      give_memory(arena, logits_);
      follow(problem.x, logits_);
      const Arena::Loan for_factors(arena);
      layer_.take_factors(backend, arena);
      remaking_.rows = problem.rows;
      remaking_.out = problem.x;
      multiply(backend, arena, remaking_);
    }
    if (chosen_.active) spread_chosen(backend, arena);
    rows_.run_in(arena, backend);
  }

  // Makes top-k a whole softmax, whose upstream is 0 but at the chosen entries. Unlike a search
  // among their scores, this holds when the logits round otherwise than in the forward pass.
  void spread_chosen(const Backend& backend, Arena& arena) {
    GradientProblem& problem = rows_.problem();
    give_memory(arena, upstream_);
    follow(problem.upstream, upstream_);
    if (is_empty(upstream_)) return;
    const auto spread = [&](const Matrix& source, bool by_index, double others) {
      const Matrix& target = problem.upstream;
      backend.run_map(FillMap{.target = {target, {{1}}},
                              .elements = (target.end - target.data) / size_of(target.dtype),
                              .value = others,
                              .width = backend.map_shape().fragment_size});
      backend.run_map(ScatterMap{problem.rows, problem.length(), chosen_.k, chosen_.indices, source,
                                 by_index, target});
    };
    if (chosen_.renormalize) {
      spread(problem.x, true, -kInfinity<double>);
      std::swap(problem.x, problem.upstream);
    }
    spread(of_chosen_, false, 0);
  }

  View in_operand_type(const Backend& backend, Arena& arena) const {
    if (of_logits_.dtype == inputs_.x.dtype) return of_logits_;
    View narrow = take_array(arena, of_logits_.shape, inputs_.x.dtype, of_logits_.device);
    copy(backend, arena, of_logits_, narrow);
    return narrow;
  }

  // out = the logits' gradient, or its transpose, times `array`.
  void pass_back(const Backend& backend, Arena& arena, const ConstView& out,
                 const ConstView& of_logits, const ConstView& array, bool transposes) {
    const Arena::Loan loan(arena);
    const MatrixView whole = as_factor(backend, arena, of_logits, 0);
    const MatrixView left = transposes ? whole.transposed() : whole;
    // A hidden score's gradient is 0, which would not silence a NaN in the row or class that made
    // it. Where such a score is visible, its gradient has the NaN already.
    const MatrixView right =
        as_factor(backend, arena, array, left.rows, rows_.problem().masking.given);
    multiply_into(backend, arena, product_of(left, right, remaking_.logits.tf32), out);
  }

  const LinearInputs& inputs_;
  View logits_;
  View of_logits_;
  View upstream_;
  ProductProblem remaking_;
  Chosen chosen_;
  Matrix of_chosen_;
  GradientCall rows_;
  LinearCall layer_;
};

// Whether a result has all that the gradient needs, in enough bits.
bool determines_gradient(const ConstView& out, Forward forward, const ConstView& x,
                         const Gradients& gradients, const LinearOptions& options) {
  const ScoreOptions& score = options.score;
  const bool is_masked =
      score.mask || score.lengths || score.causal != Causal::kNone || score.window.is_set();
  // In float16, a visible entry's logarithm may overflow to the -inf of a hidden one.
  const bool may_look_hidden =
      forward == Forward::kLogSoftmax && out.dtype == DType::kFloat16 && is_masked;
  return !score.softcap && options.dropout.rate == 0 && !gradients.temperature &&
         !may_look_hidden && !has_few_float_rows(x) &&
         (out.dtype == x.dtype || size_of(out.dtype) > size_of(x.dtype));
}

void normalise_backward(std::string_view name, Forward forward, const LinearInputs& inputs,
                        const std::optional<ConstView>& out, const ConstView& grad_out,
                        const Gradients& gradients, const LinearOptions& options,
                        const Context& context) {
  const ConstView* result = nullptr;
  if (out) {
    const Checks checks(name, inputs.x.device);
    checks.shape("out", checks.input("out", *out), logit_shape(name, inputs));
    if (determines_gradient(*out, forward, inputs.x, gradients, options)) result = &*out;
  }
  BackwardCall call(name, forward, inputs, result, options.score, options.tf32);
  call.bind_upstream(grad_out, options.dropout);
  call.run(gradients, context);
}

}  // namespace

void linear_softmax_backward(const LinearInputs& inputs, const std::optional<ConstView>& out,
                             const ConstView& grad_out, const Gradients& gradients,
                             const LinearOptions& options, const Context& context) {
  normalise_backward("linear_softmax_backward", Forward::kSoftmax, inputs, out, grad_out, gradients,
                     options, context);
}

void linear_log_softmax_backward(const LinearInputs& inputs, const std::optional<ConstView>& out,
                                 const ConstView& grad_out, const Gradients& gradients,
                                 const LinearOptions& options, const Context& context) {
  normalise_backward("linear_log_softmax_backward", Forward::kLogSoftmax, inputs, out, grad_out,
                     gradients, options, context);
}

void linear_softmax_topk_backward(const LinearInputs& inputs, const ConstView& indices,
                                  const ConstView& grad_values, const Gradients& gradients,
                                  const LinearTopKOptions& options, const Context& context) {
  BackwardCall call("linear_softmax_topk_backward",
                    options.log ? Forward::kLogSoftmax : Forward::kSoftmax, inputs, nullptr,
                    options.score, options.tf32);
  call.bind_upstream(indices, grad_values, options.renormalize);
  call.run(gradients, context);
}

}  // namespace softfuse
