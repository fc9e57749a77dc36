// linear_softmax, linear_log_softmax and linear_softmax_topk.
#include "softfuse/linear.h"

#include "ops/common/copies.h"
#include "ops/linear/call.h"
#include "ops/linear/products.h"
#include "ops/topk/call.h"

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

// The same problem as a row operation, whose x is the logits in scratch memory.
template <class OverRows, class Problem>
void run_on_logits(const Backend& backend, Arena& arena, const Problem& problem) {
  const int64_t count = problem.rows.count * problem.length();
  auto* logits = arena.take<float>(count);
  OverRows rows = static_cast<const OverRows&>(problem);
  rows.x.dtype = DType::kFloat32;
  rows.x.data = reinterpret_cast<std::byte*>(logits);
  rows.x.end = reinterpret_cast<std::byte*>(logits + count);
  ProductProblem product{.logits = problem.logits, .rows = problem.rows, .out = rows.x};
  move_bias_to_result(backend, arena, product);
  multiply(backend, arena, product);
  backend.run_in(arena, rows);
}

void normalise(std::string_view name, RowEpilogue epilogue, const LinearInputs& inputs,
               const View& out, const LinearOptions& options, const Context& context) {
  LinearProblem problem;
  problem.epilogue = epilogue;
  SourceCall source(name, "x", absent_logits(name, inputs), -1, options.score, problem);
  const LinearCall call(source, inputs, options.tf32, problem.logits);
  if (problem.logs()) source.checks().no_dropout(options.dropout);
  source.bind_dropout(options.dropout);
  source.checks().shape("out", out, source.x().shape);
  source.layout().bind(problem.out, source.output("out", out));
  source.set_use({.shares_max = false});
  source.finish(Order::kLogical, out.dtype == DType::kFloat64);

  Backend& backend = source.start(context);
  if (problem.rows.count == 0 || problem.length() == 0) return;
  backend.perform([&](Arena& arena) {
    call.take_factors(backend, arena);
    if (backend.prefers_logits(problem)) {
      run_on_logits<RowProblem>(backend, arena, problem);
      return;
    }
    problem.logits.set_tiling(backend.tiling(problem));
    if (problem.logits.chunks > 1) {
      const int64_t states = problem.rows.count * problem.logits.chunks;
      problem.chunk_states = problem.wide ? static_cast<void*>(arena.take<State<double>>(states))
                                          : arena.take<State<float>>(states);
    }
    backend.run_in(arena, problem);
  });
}

}  // namespace

void linear_softmax(const LinearInputs& inputs, const View& out, const LinearOptions& options,
                    const Context& context) {
  normalise("linear_softmax", RowEpilogue::kSoftmax, inputs, out, options, context);
}

void linear_log_softmax(const LinearInputs& inputs, const View& out, const LinearOptions& options,
                        const Context& context) {
  normalise("linear_log_softmax", RowEpilogue::kLogSoftmax, inputs, out, options, context);
}

void linear_softmax_topk(const LinearInputs& inputs, int64_t k, const TopKView& out,
                         const LinearTopKOptions& options, const Context& context) {
  constexpr std::string_view kName = "linear_softmax_topk";
  LinearTopKProblem problem;
  problem.log = options.log;
  problem.renormalize = options.renormalize;
  SourceCall source(kName, "x", absent_logits(kName, inputs), -1, options.score, problem);
  const LinearCall call(source, inputs, options.tf32, problem.logits);
  bind_choice(source, k, out, problem);
  source.set_use({.shares_max = false});
  source.finish(Order::kLogical);

  Backend& backend = source.start(context);
  if (problem.rows.count == 0 || k == 0) return;
  backend.perform([&](Arena& arena) {
    call.take_factors(backend, arena);
    if (backend.prefers_logits(problem)) {
      run_on_logits<TopKProblem>(backend, arena, problem);
      return;
    }
    problem.logits.set_tiling(backend.tiling(problem));
    backend.run_in(arena, problem);
  });
}

}  // namespace softfuse
