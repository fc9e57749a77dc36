#include "ops/linear/stored_logits.h"

#include "ops/common/copies.h"
#include "ops/linear/products.h"

namespace softfuse {
namespace {

// cuBLAS takes no bias, but adds to what is there. Beside a deep product, that pass is short.
void move_bias_to_result(const Backend& backend, Arena& arena, ProductProblem& product) {
  constexpr int64_t kManyRows = 64;
  Logits& logits = product.logits;
  if (!logits.bias.present() || logits.residual.present() || product.rows.rank > 1 ||
      logits.height() < kManyRows || logits.features() < 8 * logits.classes()) {
    return;
  }
  const auto view_of = [&](const Matrix& array) {
    return ConstView{array.data,
                     array.dtype,
                     {logits.height(), logits.classes()},
                     {array.strides.step[0], array.entries.step[0]},
                     backend.checks().device()};
  };
  copy(backend, arena, view_of(logits.bias), view_of(product.out));
  logits.bias = {};
  product.blend.adds = true;
}

// The same problem as a row operation, whose x is the logits.
template <class OverRows, class Problem>
void multiply_and_run(const Backend& backend, Arena& arena, const Problem& problem) {
  constexpr int64_t kAlignment = 8;  // So that a GPU's fragments are whole.
  const Arena::Loan loan(arena);
  OverRows rows = static_cast<const OverRows&>(problem);
  rows.x = take_rows(arena, rows.rows, rows.rows.count, round_up(rows.length(), kAlignment),
                     DType::kFloat32);
  ProductProblem product{
      .logits = problem.logits, .rows = problem.rows, .out = rows.x, .keeps_ties = true};
  move_bias_to_result(backend, arena, product);
  multiply(backend, arena, product);
  backend.run_in(arena, rows);
}

LinearTopKProblem stripe_of(LinearTopKProblem problem, Span rows) {
  if (rows.size() == problem.rows.count) return problem;
  problem.rows = {.count = rows.size(), .size = {rows.size()}};
  problem.logits.x = problem.logits.x.rows_from(rows.first, static_cast<int>(rows.size()));
  for (Operand* array : std::initializer_list<Operand*>{
           &problem.logits.residual, &problem.temperature, &problem.masking.mask,
           &problem.masking.lengths, &problem.values, &problem.indices}) {
    if (array->present())
      array->data += rows.first * array->strides.step[0] * size_of(array->dtype);
  }
  return problem;
}

}  // namespace

void run_on_logits(const Backend& backend, Arena& arena, const LinearProblem& problem) {
  multiply_and_run<RowProblem>(backend, arena, problem);
}

void choose_classes(const Backend& backend, Arena& arena, LinearTopKProblem& problem) {
  if (!backend.prefers_logits(problem)) {
    problem.logits.set_tiling(backend.tiling(problem));
    backend.run_in(arena, problem);
    return;
  }
  const Span all{0, problem.rows.count};
  const int64_t height = stripe_height(all.size(), kMostStoredLogits / problem.length());
  for (int64_t first = 0; first < all.last; first += height) {
    multiply_and_run<TopKProblem>(backend, arena,
                                  stripe_of(problem, overlap(all, {first, first + height})));
  }
}

}  // namespace softfuse
