// The backward pass of softmax_matmul: a task for each row's terms, and a product for each
// gradient.
#include <variant>
#include <vector>

#include "core/matmul_gradient.h"
#include "ops/gradient_call.h"
#include "ops/matmul_call.h"
#include "ops/overlap.h"
#include "ops/sums.h"

namespace softfuse {
namespace {

// The same elements, with axes of size 1 in front.
ConstView with_rank(const ConstView& view, std::size_t rank) {
  ConstView result{.data = view.data, .dtype = view.dtype, .device = view.device};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    result.shape.push_back(broadcast_size(view, axis, rank));
    result.strides.push_back(broadcast_stride(view, axis, rank));
  }
  return result;
}

// A per-row array, with an axis for the keys.
ConstView as_column(const ConstView& per_row) {
  ConstView result = with_rank(per_row, per_row.shape.size());
  result.shape.push_back(1);
  result.strides.push_back(0);
  return result;
}

// One gradient: its product, and the sum that follows if several items share an element.
template <class Problem>
class FoldedProduct {
 public:
  // `gradient` has the scores' rank. `height` and `width` are those of the product's result.
  FoldedProduct(const MatmulCall& call, const Problem& problem, const ConstView& gradient,
                int64_t height, int64_t width)
      : problem_(problem) {
    Fold& fold = problem_.fold;
    lay_out(call, gradient);
    const int64_t part_bytes = fold.kept.count * height * width * sizeof(double);
    fold.parts = problem_.tiling.parts_for(problem_.items(), problem_.visits(), part_bytes);
    if (fold.parts == 1 && height == fold.out.first.rows && width == fold.out.first.columns) return;

    ConstView terms{.dtype = DType::kFloat64, .shape = gradient.shape};
    const std::size_t rank = terms.shape.size();
    terms.shape[rank - 2] = height;
    terms.shape[rank - 1] = width;
    terms.strides = dense_strides(terms.shape);
    for (std::size_t axis = 0; axis < rank; ++axis) terms.strides[axis] *= fold.parts;
    lay_out(call, terms);
    terms.shape.push_back(fold.parts);
    sum_.emplace(call.checks(), terms.shape, gradient);
  }

  [[nodiscard]] std::size_t scratch_bytes(const Backend& backend) const {
    return backend.workspace_size(problem_);
  }

  void place(Arena& arena) {
    if (!sum_) return;
    sum_->place(arena);
    problem_.fold.out.first.data = reinterpret_cast<std::byte*>(sum_->terms());
  }

  void run(const Backend& backend, void* row_terms, std::byte* scratch) {
    problem_.row_terms = row_terms;
    backend.run(problem_, scratch);
    if (sum_) sum_->run(backend);
  }

 private:
  void lay_out(const MatmulCall& call, const ConstView& target) {
    const Dims batch(std::span(call.score_shape().begin(), call.score_shape().size() - 2));
    const Dims steps = dense_strides(batch);
    AxisList kept(2, Order::kLogical);
    AxisList summed(1, Order::kLogical);
    for (std::size_t axis = 0; axis < batch.size(); ++axis) {
      (target.shape[axis] == 1 ? summed : kept)
          .add(batch[axis], {steps[axis], target.strides[axis]});
    }
    Fold& fold = problem_.fold;
    fold.kept = checked_extent(call.checks(), "a gradient has", kept);
    fold.summed = checked_extent(call.checks(), "a gradient is summed along", summed);
    fold.kept_batch = kept.strides(0);
    fold.summed_batch = summed.strides(0);
    fold.out = stack_of(target);
    fold.out.strides = kept.strides(1);
  }

  Problem problem_;
  std::optional<Summation> sum_;
};

class BackwardCall {
 public:
  BackwardCall(const ConstView& a, const ConstView& v, const MatmulOptions& options)
      : call_("softmax_matmul_backward", a, v, options, task_) {}

  void bind(const ConstPartView& result, const PartUpstream& upstream) {
    SourceCall& source = call_.source();
    const Checks& checks = call_.checks();
    checks.shape("result.out", result.out, call_.out_shape());
    checks.shape("upstream.out", upstream.out, call_.out_shape());
    checks.dtype("upstream.out", upstream.out, source.x().dtype);
    out_ = &source.input("result.out", result.out);
    upstream_ = &source.input("upstream.out", upstream.out);
    source.bind_state(task_.state, result.state);
    if (upstream.state_sum) {
      source.bind_per_row(task_.sum_upstream, "upstream.state_sum", *upstream.state_sum);
    }
  }

  void run(const ConstView& a, const ConstView& v, const Gradients& gradients,
           const Context& context) {
    using Of = ScoreGradientProblem::Of;
    SourceCall& source = call_.source();
    const ScoreOptions& score = source.score();
    gradient_of(source, "gradients.state_sum", gradients.state_sum, nullptr);
    gradient_of(source, "gradients.target", gradients.target, nullptr);
    const ConstView* of_a = gradient_of(source, "gradients.x", gradients.x, &a);
    const ConstView* of_v = gradient_of(source, "gradients.v", gradients.v, &v);
    const ConstView* of_mask =
        gradient_of(source, "gradients.mask", gradients.mask, score.mask ? &*score.mask : nullptr);
    const ConstView* of_temperature =
        gradient_of(source, "gradients.temperature", gradients.temperature,
                    std::get_if<ConstView>(&score.temperature));
    call_.finish({{&task_.out, out_}, {&task_.upstream, upstream_}}, false);

    Backend& backend = source.start(context);
    if (of_a != nullptr) plan_scores(backend, Of::kA, *of_a);
    if (of_mask != nullptr) plan_scores(backend, Of::kMask, *of_mask);
    if (of_temperature != nullptr)
      plan_scores(backend, Of::kTemperature, as_column(*of_temperature));
    if (of_v != nullptr) plan_values(backend, *of_v);
    launch(backend);
  }

 private:
  void plan_scores(const Backend& backend, ScoreGradientProblem::Of of, const ConstView& given) {
    if (is_empty(given)) return;
    const std::size_t rank = call_.score_shape().size();
    const ConstView gradient = with_rank(given, rank);
    ScoreGradientProblem problem{task_};
    problem.of = of;
    problem.sums_matrices =
        !std::equal(gradient.shape.begin(), gradient.shape.end() - 2, call_.score_shape().begin());
    problem.sums_rows = gradient.shape[rank - 2] != problem.height();
    problem.sums_keys = gradient.shape[rank - 1] != problem.length();
    problem.set_tiling(backend.tiling(problem));
    const auto folded = [](bool sums, int64_t size, int tile) {
      return sums ? std::clamp<int64_t>(size, 1, tile) : size;
    };
    scores_.emplace_back(call_, problem, gradient,
                         folded(problem.sums_rows, problem.height(), problem.tiling.rows),
                         folded(problem.sums_keys, problem.length(), problem.tiling.keys));
  }

  void plan_values(const Backend& backend, const ConstView& given) {
    if (is_empty(given)) return;
    ValueGradientProblem problem{task_};
    problem.set_tiling(backend.tiling(problem));
    values_.emplace(call_, problem, with_rank(given, call_.score_shape().size()), problem.length(),
                    problem.width());
  }

  template <class Visit>
  void for_each_product(const Visit& visit) {
    for (auto& product : scores_) visit(product);
    if (values_) visit(*values_);
  }

  void launch(Backend& backend) {
    std::size_t bytes = 0;
    for_each_product([&](auto& each) { bytes = std::max(bytes, each.scratch_bytes(backend)); });
    std::byte* scratch = nullptr;
    const bool reserved = backend.reserve_for([&](Arena& arena) {
      scratch = arena.take<std::byte>(static_cast<int64_t>(bytes));
      task_.row_terms = task_.wide
                            ? static_cast<void*>(arena.take<RowTerms<double>>(task_.rows.count))
                            : arena.take<RowTerms<float>>(task_.rows.count);
      for_each_product([&](auto& each) { each.place(arena); });
    });
    if (!reserved) return;
    backend.run_task(task_);
    for_each_product([&](auto& each) { each.run(backend, task_.row_terms, scratch); });
  }

  RowTermsTask task_;
  MatmulCall call_;
  const ConstView* out_ = nullptr;
  const ConstView* upstream_ = nullptr;
  std::vector<FoldedProduct<ScoreGradientProblem>> scores_;
  std::optional<FoldedProduct<ValueGradientProblem>> values_;
};

}  // namespace

void softmax_matmul_backward(const ConstView& a, const ConstView& v, const ConstPartView& result,
                             const PartUpstream& upstream, const Gradients& gradients,
                             const MatmulOptions& options, const Context& context) {
  BackwardCall call(a, v, options);
  call.bind(result, upstream);
  call.run(a, v, gradients, context);
}

}  // namespace softfuse
