// The backward pass of softmax_matmul: a map for each row's terms, and a product for each
// gradient.
#include <variant>
#include <vector>

#include "ops/common/gradient_call.h"
#include "ops/common/overlap.h"
#include "ops/matmul/call.h"
#include "ops/matmul/product_sequence.h"

namespace softfuse {
namespace {

class BackwardCall {
 public:
  BackwardCall(const ConstView& a, const ConstView& v, const ConstPartView& result,
               const PartUpstream& upstream, const MatmulOptions& options)
      : call_("softmax_matmul_backward", a, v, options, map_),
        flows_(bind_flows(call_.source(), call_.out_shape(), result, upstream, map_)) {}

  void run(const ConstView& a, const ConstView& v, const Gradients& gradients,
           const Context& context) {
    SourceCall& source = call_.source();
    const ScoreOptions& score = source.score();
    gradient_of(source, "gradients.state_sum", gradients.state_sum, nullptr);
    gradient_of(source, "gradients.target", gradients.target, nullptr);
    refuse_layer_gradients(source, gradients);
    const ConstView* of_a = gradient_of(source, "gradients.x", gradients.x, &a);
    const ConstView* of_v = gradient_of(source, "gradients.v", gradients.v, &v);
    const ConstView* of_mask =
        gradient_of(source, "gradients.mask", gradients.mask, score.mask ? &*score.mask : nullptr);
    const ConstView* of_temperature =
        gradient_of(source, "gradients.temperature", gradients.temperature,
                    std::get_if<ConstView>(&score.temperature));
    BatchedView whole_a;
    if (of_a != nullptr && of_a->shape == call_.score_shape()) {
      call_.finish({{&map_.out, flows_.out}, {&map_.upstream, flows_.upstream}, {&whole_a, of_a}},
                   false);
    } else {
      call_.finish({{&map_.out, flows_.out}, {&map_.upstream, flows_.upstream}}, false);
    }

    Backend& backend = source.start(context);
    const bool has_a = of_v != nullptr && !is_empty(*of_v) && plan_values(backend, *of_v, whole_a);
    const auto want = [&](GradientOf of, const ConstView& gradient) {
      if (!is_empty(gradient)) scores_.push_back(plan_scores(backend, of, gradient));
    };
    if (of_a != nullptr && !has_a) want(GradientOf::kA, *of_a);
    if (of_mask != nullptr) want(GradientOf::kMask, *of_mask);
    if (of_temperature != nullptr) want(GradientOf::kTemperature, as_column(*of_temperature));
    refines_ = (values_need_residues_ || !scores_.empty()) && needs_residues(map_);
    launch(backend);
  }

 private:
  [[nodiscard]] FoldedProduct<ScoreGradientProblem> plan_scores(const Backend& backend,
                                                                GradientOf of,
                                                                const ConstView& given) const {
    return plan_score_gradient(backend, call_.score_shape(), ScoreGradientProblem{map_}, of, given);
  }

  // Returns whether the product also makes the gradient of `a`.
  bool plan_values(const Backend& backend, const ConstView& given, const BatchedView& a_gradient) {
    const Dims& shape = call_.score_shape();
    const FoldedGradient gradient(call_.checks(), shape, with_rank(given, shape.size()),
                                  map_.length(), map_.width());
    ValueGradientProblem problem{map_, gradient.fold(), a_gradient};
    problem.set_tiling(backend.tiling(problem));
    values_.emplace(problem, gradient);
    values_need_terms_ = problem.tiling.needs_terms;
    values_need_residues_ = problem.tiling.takes_both && !problem.tiling.finds_residues;
    return problem.tiling.takes_both;
  }

  template <class Visit>
  void for_each_product(const Visit& visit) {
    for (auto& product : scores_) visit(product);
    if (values_) visit(*values_);
  }

  void launch(Backend& backend) {
    ProductSequence<ScoreGradientProblem> sequence(backend, map_);
    const bool reserved = backend.reserve_for([&](Arena& arena) {
      if (refines_) {
        sequence.place_residues(arena, call_.score_shape(), [&](const ConstView& column) {
          return plan_scores(backend, GradientOf::kResidue, column);
        });
      }
      for_each_product([&](auto& each) { sequence.place(arena, each); });
      sequence.place_shared(arena);
    });
    if (!reserved) return;
    if (values_need_terms_ || !scores_.empty()) sequence.find_terms([](double* /*residues*/) {});
    for_each_product([&](auto& each) { sequence.run(each); });
  }

  RowTermsMap map_;
  MatmulCall call_;
  Flows flows_;
  bool refines_ = false;
  bool values_need_terms_ = false;
  bool values_need_residues_ = false;
  std::vector<FoldedProduct<ScoreGradientProblem>> scores_;
  std::optional<FoldedProduct<ValueGradientProblem>> values_;
};

}  // namespace

void softmax_matmul_backward(const ConstView& a, const ConstView& v, const ConstPartView& result,
                             const PartUpstream& upstream, const Gradients& gradients,
                             const MatmulOptions& options, const Context& context) {
  BackwardCall(a, v, result, upstream, options).run(a, v, gradients, context);
}

}  // namespace softfuse
