// The backward pass of attention: a map for each row's terms, and then mainloops over the scores,
// each for as many gradients as the backend makes at once. The order of every sum is fixed.
#include <variant>
#include <vector>

#include "core/attention/infinite_queries.h"
#include "ops/attention/call.h"
#include "ops/common/gradient_call.h"
#include "ops/common/overlap.h"
#include "ops/matmul/product_sequence.h"

namespace softfuse {
namespace {

using Product = FoldedProduct<AttentionGradientProblem>;

const ConstView* given(const std::optional<ConstView>& view) { return view ? &*view : nullptr; }

// On the CPU, the products for q, for k and v, and for any residues as one. None of them has parts
// to add up afterwards.
struct HeadsProduct {
  AttentionGradientProblem of_queries;
  AttentionGradientProblem of_keys;
  std::optional<AttentionGradientProblem> of_residues;

  [[nodiscard]] cpu::AttentionHeadsProblem all() const {
    return {of_queries, of_keys, of_residues ? &*of_residues : nullptr};
  }
  static void place(Arena& /*arena*/) {}
  [[nodiscard]] std::size_t scratch_bytes(const Backend& backend) const {
    return cpu::workspace_size(backend.threads(), all());
  }
  void run(const Backend& backend, const MatmulGradientSource& shared, std::byte* scratch) {
    of_queries.share_scratch(shared);
    of_keys.share_scratch(shared);
    if (of_residues) of_residues->share_scratch(shared);
    cpu::run(backend.threads(), all(), scratch);
  }
};

class BackwardCall {
 public:
  BackwardCall(const AttentionInputs& inputs, const ConstPartView& result,
               const PartUpstream& upstream, const AttentionOptions& options)
      : call_("attention_backward", inputs, options, map_),
        flows_(bind_flows(call_.source(), call_.out_shape(), result, upstream, map_)) {}

  void run(const AttentionInputs& inputs, const AttentionGradients& gradients,
           const Context& context) {
    SourceCall& source = call_.source();
    const ScoreOptions& score = source.score();
    const auto wanted = [&](std::string_view name, const std::optional<View>& gradient,
                            const ConstView* argument) {
      const ConstView* view = gradient_of(source, name, gradient, argument);
      return view != nullptr && is_empty(*view) ? nullptr : view;
    };
    const ConstView* of_q = wanted("gradients.q", gradients.q, &inputs.q);
    const ConstView* of_k = wanted("gradients.k", gradients.k, &inputs.k);
    const ConstView* of_v = wanted("gradients.v", gradients.v, &inputs.v);
    const ConstView* of_sinks = wanted("gradients.sinks", gradients.sinks, given(inputs.sinks));
    if (of_sinks != nullptr) source.keep_narrow();
    const ConstView* of_mask = wanted("gradients.mask", gradients.mask, given(score.mask));
    const ConstView* of_temperature = wanted("gradients.temperature", gradients.temperature,
                                             std::get_if<ConstView>(&score.temperature));
    call_.finish({{&map_.out, flows_.out}, {&map_.upstream, flows_.upstream}}, false);

    Backend& backend = call_.start(context);
    if (plan_all(backend, inputs, of_q, of_k, of_v)) {
      if (products_[0].problem().wants_queries()) of_q = nullptr;
      of_k = of_v = nullptr;
    }
    if (of_q != nullptr) plan(backend, Side::kQueries, *of_q);
    const bool takes_both = of_k != nullptr && of_v != nullptr &&
                            plan_both(backend, Side::kKeysAndValues, folded(*of_k), folded(*of_v));
    if (!takes_both) {
      if (of_k != nullptr) plan(backend, Side::kKeys, *of_k);
      if (of_v != nullptr) plan(backend, Side::kValues, *of_v);
    }
    if (of_mask != nullptr) {
      products_.push_back(plan_scores(backend, GradientOf::kMask, call_.grouped(*of_mask)));
    }
    if (of_temperature != nullptr) {
      const ConstView column = call_.grouped(as_column(*of_temperature));
      products_.push_back(plan_scores(backend, GradientOf::kTemperature, column));
    }
    if (of_sinks != nullptr) {
      sink_sum_.emplace(call_.checks(), source.layout().row_shape(), call_.along_heads(*of_sinks));
    }
    const bool refines = needs_residues(map_) && products_.size() > (takes_values_alone_ ? 1U : 0U);
    if (of_q != nullptr && takes_both) plan_heads(backend, refines);
    launch(backend, refines && !heads_);
  }

 private:
  template <class Problem>
  [[nodiscard]] Problem with_operands() const {
    Problem problem;
    static_cast<MatmulGradientSource&>(problem) = map_;
    problem.q = map_.q;
    problem.k = map_.k;
    problem.sinks = map_.sinks;
    problem.packing = map_.packing;
    problem.queries = map_.queries;
    problem.is_invariant = map_.is_invariant;
    return problem;
  }

  [[nodiscard]] FoldedGradient folded(const ConstView& gradient, bool is_wanted = true) const {
    const std::size_t rank = gradient.shape.size();
    return {call_.checks(),           call_.grouped_shape(),    call_.grouped(gradient),
            gradient.shape[rank - 2], gradient.shape[rank - 1], is_wanted};
  }

  AttentionGradientProblem mainloop_for(const Backend& backend, Side side, const Fold& fold) {
    auto problem = with_operands<AttentionGradientProblem>();
    const std::optional<ConstView>& lengths = call_.source().score().lengths;
    problem.side = side;
    problem.fold = fold;
    problem.lengths_vary_by_query =
        lengths && !lengths->shape.empty() && lengths->shape[lengths->shape.size() - 1] > 1;
    problem.set_tiling(backend.tiling(problem));
    return problem;
  }

  void plan(const Backend& backend, Side side, const ConstView& view) {
    const FoldedGradient gradient = folded(view);
    products_.emplace_back(mainloop_for(backend, side, gradient.fold()), gradient);
    takes_values_alone_ = side == Side::kValues;
  }

  // False unless one mainloop serves both.
  bool plan_both(const Backend& backend, Side side, const FoldedGradient& of_k,
                 const FoldedGradient& of_v, const Fold& of_queries = {}) {
    if (of_k.batch_shape() != of_v.batch_shape()) return false;
    AttentionGradientProblem problem = mainloop_for(backend, side, of_k.fold());
    problem.query_fold = of_queries;
    if (problem.tiling.takes_both) products_.emplace_back(problem, of_k, of_v);
    return problem.tiling.takes_both;
  }

  // The same for all three, on a GPU. It leaves out the gradient of a q that was broadcast.
  bool plan_all(const Backend& backend, const AttentionInputs& inputs, const ConstView* of_q,
                const ConstView* of_k, const ConstView* of_v) {
    if (call_.checks().device() == Device::cpu()) return false;
    Fold of_queries = of_q != nullptr ? folded(*of_q).fold() : Fold{};
    if (of_queries.summed.count != 1) of_queries = {};
    if (!of_queries.is_wanted && of_k == nullptr && of_v == nullptr) return false;
    const auto or_unwanted = [&](const ConstView* gradient, const ConstView& input) {
      if (gradient != nullptr) return folded(*gradient);
      return folded(
          {.dtype = input.dtype, .shape = input.shape, .strides = dense_strides(input.shape)},
          false);
    };
    return plan_both(backend, Side::kAll, or_unwanted(of_k, inputs.k), or_unwanted(of_v, inputs.v),
                     of_queries);
  }

  [[nodiscard]] Product plan_scores(const Backend& backend, GradientOf of,
                                    const ConstView& gradient) const {
    return plan_score_gradient(backend, call_.grouped_shape(),
                               with_operands<AttentionGradientProblem>(), of, gradient);
  }

  void plan_heads(const Backend& backend, bool refines) {
    // A sink adds to its row's residue after the mainloop.
    if (call_.checks().device() != Device::cpu() || (refines && map_.sinks.present())) return;
    HeadsProduct heads{products_[0].problem(), products_[1].problem(), {}};
    if (refines) {
      const ConstView column = residue_column(nullptr, call_.grouped_shape());
      heads.of_residues = plan_scores(backend, GradientOf::kResidue, column).problem();
    }
    if (cpu::prefers_heads(backend.threads(), heads.all())) heads_ = heads;
  }

  void for_each_product(const auto& visit) {
    if (heads_) visit(*heads_);
    for (Product& product : std::span(products_).subspan(heads_ ? 2 : 0)) visit(product);
  }

  void launch(Backend& backend, bool refines) {
    ProductSequence<AttentionGradientProblem> sequence(backend, map_);
    const bool reserved = backend.reserve_for([&](Arena& arena) {
      call_.structure().place(arena);
      if (refines) {
        sequence.place_residues(arena, call_.grouped_shape(), [&](const ConstView& column) {
          return plan_scores(backend, GradientOf::kResidue, column);
        });
      }
      for_each_product([&](auto& product) { sequence.place(arena, product); });
      if (sink_sum_) sink_sum_->place(arena);
      sequence.place_shared(arena);
    });
    if (!reserved) return;
    call_.structure().show_to(map_);
    call_.structure().find(backend, map_);

    auto sinks = with_operands<SinkMap>();
    sinks.state = map_.state;
    sequence.find_terms([&](double* residues) {
      sinks.residues = residues;
      if (sinks.sinks.present()) backend.run_map(sinks);
    });
    if (const auto check = with_operands<InfiniteQueryMap>(); check.is_needed())
      backend.run_map(check);
    for_each_product([&](auto& product) { sequence.run(product); });
    if (!sink_sum_) return;
    sinks.residues = nullptr;
    sinks.gradient_terms = sink_sum_->terms();
    backend.run_map(sinks);
    sink_sum_->run(backend);
  }

  Attending<RowTermsMap> map_;
  AttentionCall call_;
  Flows flows_;
  std::vector<Product> products_;
  std::optional<HeadsProduct> heads_;  // In place of the first two.
  bool takes_values_alone_ = false;    // In a mainloop of their own, which needs no residues.
  std::optional<Summation> sink_sum_;
};

}  // namespace

void attention_backward(const AttentionInputs& inputs, const ConstPartView& result,
                        const PartUpstream& upstream, const AttentionGradients& gradients,
                        const AttentionOptions& options, const Context& context) {
  if (is_cache(inputs)) {
    Checks("attention")
        .fail("a call with pages, scales or a narrower cache has no backward pass; ",
              "expected dense or packed k and v, in the type of q");
  }
  BackwardCall(inputs, result, upstream, options).run(inputs, gradients, context);
}

}  // namespace softfuse
