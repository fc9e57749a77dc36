// softmax_matmul.
#include "softfuse/matmul.h"

#include "ops/matmul_call.h"

namespace softfuse {
namespace {

constexpr int64_t kFewRows = 128;  // A matrix of fewer leaves much of a kernel's tile idle.

template <class Real>
void place_partials(MatmulProblem& problem, Arena& arena) {
  const int64_t rows = problem.parts * problem.rows.count;
  problem.partial_outs = arena.take<Real>(rows * problem.partial_pitch());
  problem.partial_states = arena.take<State<Real>>(rows);
}

void multiply(const ConstView& a, const ConstView& v, const View& out, const StateView* state,
              const MatmulOptions& options, const Context& context) {
  MatmulProblem problem;
  MatmulCall call("softmax_matmul", a, v, options, problem);
  SourceCall& source = call.source();
  call.checks().shape("out", out, call.out_shape());
  const ConstView& result = source.output("out", out);
  if (state != nullptr) {
    source.bind_reduction(problem.state.max, "out.max", state->max);
    source.bind_reduction(problem.state.sum, "out.sum", state->sum);
  }
  call.finish({{&problem.out, &result}}, a.shape[a.shape.size() - 2] < kFewRows);

  Backend& backend = source.start(context);
  if (problem.rows.count == 0) return;
  problem.set_tiling(backend.tiling(problem));
  const auto place = problem.wide ? place_partials<double> : place_partials<float>;
  Arena one_part;
  place(problem, one_part);
  problem.parts = problem.tiling.parts_for(problem.items(), problem.key_tiles, one_part.used());
  const Scorer<double>& scorer = problem.wide_scorer;
  problem.plain_factor = static_cast<float>(scorer.scale * scorer.cooling.inverse);
  std::byte* scratch = nullptr;
  const bool reserved = backend.reserve_for([&](Arena& arena) {
    scratch = arena.take<std::byte>(backend.workspace_size(problem));
    if (problem.parts > 1) place(problem, arena);
  });
  if (!reserved) return;
  backend.run(problem, scratch);
}

}  // namespace

void softmax_matmul(const ConstView& a, const ConstView& v, const View& out,
                    const MatmulOptions& options, const Context& context) {
  multiply(a, v, out, nullptr, options, context);
}

void softmax_matmul_and_state(const ConstView& a, const ConstView& v, const PartView& result,
                              const MatmulOptions& options, const Context& context) {
  multiply(a, v, result.out, &result.state, options, context);
}

}  // namespace softfuse
