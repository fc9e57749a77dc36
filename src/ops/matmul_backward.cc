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
    Stack whole_a;
    if (of_a != nullptr && of_a->shape == call_.score_shape()) {
      call_.finish({{&task_.out, out_}, {&task_.upstream, upstream_}, {&whole_a, of_a}}, false);
    } else {
      call_.finish({{&task_.out, out_}, {&task_.upstream, upstream_}}, false);
    }

    Backend& backend = source.start(context);
    // 16-bit steps round as much themselves, which evens out over many rows.
    constexpr int64_t kManyRows = 256;
    refines_ = (of_a != nullptr || of_mask != nullptr || of_temperature != nullptr) &&
               task_.rows.count > 0 && (size_of(a.dtype) > 2 || task_.rows.count < kManyRows);
    const bool has_a = of_v != nullptr && !is_empty(*of_v) && plan_values(backend, *of_v, whole_a);
    const auto want = [&](GradientOf of, const ConstView& gradient) {
      if (!is_empty(gradient)) scores_.push_back(plan_scores(backend, of, gradient));
    };
    if (of_a != nullptr && !has_a) want(GradientOf::kA, *of_a);
    if (of_mask != nullptr) want(GradientOf::kMask, *of_mask);
    if (of_temperature != nullptr) want(GradientOf::kTemperature, as_column(*of_temperature));
    launch(backend);
  }

 private:
  [[nodiscard]] FoldedProduct<ScoreGradientProblem> plan_scores(const Backend& backend,
                                                                GradientOf of,
                                                                const ConstView& given) const {
    const std::size_t rank = call_.score_shape().size();
    const ConstView gradient = with_rank(given, rank);
    ScoreGradientProblem problem{task_};
    problem.of = of;
    problem.sums_matrices =
        !std::equal(gradient.shape.begin(), gradient.shape.end() - 2, call_.score_shape().begin());
    problem.sums_rows = gradient.shape[rank - 2] != problem.height();
    problem.sums_keys = gradient.shape[rank - 1] != problem.length();
    problem.set_tiling(backend.tiling(problem));
    const int64_t height = problem.height();
    return {call_, problem, gradient,
            problem.sums_rows ? std::clamp<int64_t>(height, 1, problem.tiling.rows) : height,
            gradient.shape[rank - 1]};
  }

  // Returns whether the product also makes the gradient of `a`.
  bool plan_values(const Backend& backend, const ConstView& given, const Stack& a_gradient) {
    ValueGradientProblem problem{task_};
    problem.a_gradient = a_gradient;
    problem.set_tiling(backend.tiling(problem));
    values_.emplace(call_, problem, with_rank(given, call_.score_shape().size()), problem.length(),
                    problem.width());
    return problem.tiling.takes_both;
  }

  void plan_residues(const Backend& backend, const double* residues) {
    ConstView column{.data = residues, .dtype = DType::kFloat64, .shape = call_.score_shape()};
    column.shape[column.shape.size() - 1] = 1;
    column.strides = dense_strides(column.shape);
    residues_.emplace(plan_scores(backend, GradientOf::kResidue, column));
  }

  template <class Visit>
  void for_each_product(const Visit& visit) {
    for (auto& product : scores_) visit(product);
    if (values_) visit(*values_);
  }

  void launch(Backend& backend) {
    const int64_t rows = task_.rows.count;
    double* residues = nullptr;
    std::byte* scratch = nullptr;
    const bool reserved = backend.reserve_for([&](Arena& arena) {
      task_.row_terms = task_.wide ? static_cast<void*>(arena.take<RowTerms<double>>(rows))
                                   : arena.take<RowTerms<float>>(rows);
      std::size_t bytes = 0;
      const auto place = [&](auto& product) {
        product.place(arena);
        bytes = std::max(bytes, product.scratch_bytes(backend));
      };
      if (refines_) {
        residues = arena.take<double>(rows);
        plan_residues(backend, residues);
      }
      if (residues_) place(*residues_);
      for_each_product(place);
      scratch = arena.take<std::byte>(static_cast<int64_t>(bytes));
    });
    if (!reserved) return;
    task_.out_rows = task_.out.first.as_matrix();
    task_.upstream_rows = task_.upstream.first.as_matrix();
    backend.run_task(task_);
    if (residues_) {
      residues_->run(backend, task_.row_terms, scratch);
      task_.residues = residues;
      backend.run_task(task_);
    }
    for_each_product([&](auto& each) { each.run(backend, task_.row_terms, scratch); });
  }

  RowTermsTask task_;
  MatmulCall call_;
  const ConstView* out_ = nullptr;
  const ConstView* upstream_ = nullptr;
  bool refines_ = false;
  std::optional<FoldedProduct<ScoreGradientProblem>> residues_;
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
