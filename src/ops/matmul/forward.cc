// softmax_matmul.
#include "softfuse/matmul.h"

#include "ops/matmul/call.h"

namespace softfuse {
namespace {

void multiply(const ConstView& a, const ConstView& v, const View& out, const StateView* state,
              const MatmulOptions& options, const Context& context) {
  MatmulProblem problem;
  MatmulCall call("softmax_matmul", a, v, options, problem);
  const ConstView& result = bind_result(call.source(), call.out_shape(), out, state, problem);
  call.finish({{&problem.out, &result}}, has_few_rows(a));
  Backend& backend = call.source().start(context);
  if (problem.rows.count == 0) return;
  plan_product(backend, problem);
  std::byte* scratch = nullptr;
  const auto place = [&](Arena& arena) { scratch = place_product(backend, arena, problem); };
  if (backend.reserve_for(place)) backend.run(problem, scratch);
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
