// A gradient that is a product over tiles of scores, and the sum that follows if several of its
// work tiles share an element.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "core/matmul/gradient.h"
#include "ops/common/sums.h"

namespace softfuse {

// The same elements, with axes of size 1 in front.
ConstView with_rank(const ConstView& view, std::size_t rank);
// A per-row array, with an axis for the keys.
ConstView as_column(const ConstView& per_row);

// Whether the scores' gradients need their rows' residues taken out.
bool needs_residues(const MatmulSource& problem);
ConstView residue_column(const double* residues, const Dims& score_shape);

// Where a product's results go.
class FoldedGradient {
 public:
  // `gradient` has the scores' rank. `height` and `width` are those of the product's result.
  FoldedGradient(const Checks& checks, const Dims& score_shape, const ConstView& gradient,
                 int64_t height, int64_t width, bool is_wanted = true);

  [[nodiscard]] const Fold& fold() const { return fold_; }
  [[nodiscard]] Dims batch_shape() const {
    return {std::span(gradient_.shape.begin(), gradient_.shape.size() - 2)};
  }
  [[nodiscard]] int64_t part_bytes() const;

  void split(int64_t parts);
  void place(Arena& arena);
  void finish(const Backend& backend) const;

 private:
  void lay_out(const ConstView& target);

  const Checks& checks_;
  const Dims& score_shape_;
  ConstView gradient_;
  int64_t height_;
  int64_t width_;
  Fold fold_;
  std::optional<Summation> sum_;
};

template <class Problem>
class FoldedProduct {
 public:
  // The problem has its tiling. `of_values` is for one that makes a second gradient on its way.
  FoldedProduct(const Problem& problem, FoldedGradient gradient,
                std::optional<FoldedGradient> of_values = {})
      : problem_(problem), gradient_(std::move(gradient)), of_values_(std::move(of_values)) {
    follow();
    const int64_t bytes = gradient_.part_bytes() + (of_values_ ? of_values_->part_bytes() : 0);
    const int64_t parts =
        problem_.tiling.parts_for(problem_.work_tiles(), problem_.visits(), bytes);
    for_each_gradient([&](FoldedGradient& each) { each.split(parts); });
    follow();
  }

  [[nodiscard]] const Problem& problem() const { return problem_; }

  [[nodiscard]] std::size_t scratch_bytes(const Backend& backend) const {
    return backend.workspace_size(problem_);
  }

  void place(Arena& arena) {
    for_each_gradient([&](FoldedGradient& each) { each.place(arena); });
    follow();
  }

  void run(const Backend& backend, const MatmulGradientSource& shared, std::byte* scratch) {
    problem_.share_scratch(shared);
    backend.run(problem_, scratch);
    for_each_gradient([&](const FoldedGradient& each) { each.finish(backend); });
  }

 private:
  template <class Visit>
  void for_each_gradient(const Visit& visit) {
    visit(gradient_);
    if (of_values_) visit(*of_values_);
  }

  void follow() {
    problem_.fold = gradient_.fold();
    if constexpr (requires { problem_.value_fold; }) {
      if (of_values_) problem_.value_fold = of_values_->fold();
    }
  }

  Problem problem_;
  FoldedGradient gradient_;
  std::optional<FoldedGradient> of_values_;
};

// For a ScoreGradientProblem, and a gradient that broadcasts to the scores.
template <class Problem>
FoldedProduct<Problem> plan_score_gradient(const Backend& backend, const Dims& score_shape,
                                           Problem problem, GradientOf of, const ConstView& given) {
  const std::size_t rank = score_shape.size();
  const ConstView gradient = with_rank(given, rank);
  problem.of = of;
  problem.sums_matrices =
      !std::equal(gradient.shape.begin(), gradient.shape.end() - 2, score_shape.begin());
  problem.sums_rows = gradient.shape[rank - 2] != problem.height();
  problem.sums_keys = gradient.shape[rank - 1] != problem.length();
  problem.set_tiling(backend.tiling(problem));
  int64_t height = problem.height();
  if (problem.sums_rows) height = std::clamp<int64_t>(height, 1, problem.tiling.rows);
  return {problem, {backend.checks(), score_shape, gradient, height, gradient.shape[rank - 1]}};
}

}  // namespace softfuse
