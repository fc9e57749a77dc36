// filtered_softmax, forward and backward.
#include "core/sample/filter.h"
#include "ops/common/copies.h"
#include "ops/common/gradient_call.h"
#include "ops/sample/call.h"
#include "ops/topk/call.h"
#include "softfuse/rows.h"

namespace softfuse {
namespace {

void filter(const Backend& backend, Arena& arena, SampleProblem& problem, const Matrix& out,
            double* temperatures = nullptr) {
  if (problem.rows.count == 0 || problem.length() == 0) return;
  const Arena::Loan loan(arena);
  summarise(backend, arena, problem);
  find_cuts(backend, arena, problem);
  backend.run_on_chunks(FilteredStep{problem, out, temperatures});
}

// An array of temperatures may hold a 0.
bool keeps_all(const SampleProblem& problem) {
  return !problem.may_filter() && !problem.is_greedy && !problem.temperature.present() &&
         !problem.allowed.present();
}

}  // namespace

void filtered_softmax(const ConstView& x, const View& out, const FilteredSoftmaxOptions& options,
                      const Context& context) {
  SampleProblem problem;
  problem.log = options.log;
  SamplingCall call("filtered_softmax", x, options.score, options.filters, problem);
  Matrix result;
  call.source().layout().bind(result, call.source().output_or_x("out", out));

  Backend& backend = call.start(context, out.dtype == DType::kFloat64);
  if (keeps_all(problem)) {
    (options.log ? log_softmax : softmax)(x, out, {.score = options.score}, context);
    return;
  }
  backend.perform([&](Arena& arena) { filter(backend, arena, problem, result); });
}

// That of a softmax, on a copy of x which has -inf for the entries that were dropped.
void filtered_softmax_backward(const ConstView& x, const ConstView& grad_out,
                               const Gradients& gradients, const FilteredSoftmaxOptions& options,
                               const Context& context) {
  constexpr std::string_view kName = "filtered_softmax_backward";
  SampleProblem problem;
  SamplingCall call(kName, x, options.score, options.filters, problem);
  View kept = scratch_view(x.shape, x.dtype, x.device);
  Matrix copy;
  call.source().layout().bind(copy, kept);
  if (gradients.x) call.source().output("gradients.x", *gradients.x);

  GradientCall rows(kName, options.log ? Forward::kLogSoftmax : Forward::kSoftmax, "x", kept, -1,
                    options.score);
  GradientProblem& softmax = rows.problem();
  rows.source().set_use({.shares_max = false, .may_be_greedy = true});
  rows.source().checks().shape("grad_out", grad_out, x.shape);
  rows.source().layout().bind(softmax.upstream, rows.source().input("grad_out", grad_out));
  rows.bind_gradients(gradients);
  rows.source().start(context);
  softmax.masking.given = true;

  Backend& backend = call.start(context);
  backend.perform([&](Arena& arena) {
    give_memory(arena, kept);
    follow(copy, kept);
    follow(softmax.x, kept);
    auto* temperatures = arena.take<double>(problem.rows.count);
    if (problem.temperature.present()) {
      softmax.temperature = {reinterpret_cast<std::byte*>(temperatures), DType::kFloat64,
                             dense_strides(softmax.rows)};
    }
    filter(backend, arena, problem, copy, temperatures);
    rows.run_in(arena, backend);
  });
}

}  // namespace softfuse
