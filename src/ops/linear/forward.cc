// linear_softmax, linear_log_softmax and linear_softmax_topk.
#include "softfuse/linear.h"

#include "ops/linear/call.h"
#include "ops/linear/stored_logits.h"
#include "ops/topk/call.h"

namespace softfuse {
namespace {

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
    call.take_factors(backend, arena, &problem);
    if (backend.prefers_logits(problem)) {
      run_on_logits(backend, arena, problem);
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
    choose_classes(backend, arena, problem);
  });
}

}  // namespace softfuse
