// attention.
#include "softfuse/attention.h"

#include "ops/attention/paged_call.h"

namespace softfuse {
namespace {

template <class Call, class Problem>
void attend_as(const AttentionInputs& inputs, const View& out, const StateView* state,
               const AttentionOptions& options, const Context& context) {
  Problem problem;
  Call call("attention", inputs, options, problem);
  const Dims out_shape = call.out_shape();
  const ConstView& result = bind_result(call.source(), out_shape, out, state, problem);
  call.finish({BatchedArray{&problem.out, &result}}, has_few_rows(inputs.q));
  Backend& backend = call.start(context);
  if (problem.rows.count == 0) return;
  plan_product(backend, problem);
  Structure& structure = call.structure();
  std::byte* scratch = nullptr;
  const bool reserved = backend.reserve_for([&](Arena& arena) {
    structure.place(arena);
    scratch = place_product(backend, arena, problem);
  });
  if (!reserved) return;
  structure.show_to(problem);
  structure.find(backend, problem);
  backend.run(problem, scratch);
}

void attend(const AttentionInputs& inputs, const View& out, const StateView* state,
            const AttentionOptions& options, const Context& context) {
  if (is_cache(inputs) || options.batch_invariant) {
    attend_as<PagedCall, PagedProblem>(inputs, out, state, options, context);
  } else {
    attend_as<AttentionCall, AttentionProblem>(inputs, out, state, options, context);
  }
}

}  // namespace

void attention(const AttentionInputs& inputs, const View& out, const AttentionOptions& options,
               const Context& context) {
  attend(inputs, out, nullptr, options, context);
}

void attention_and_state(const AttentionInputs& inputs, const PartView& result,
                         const AttentionOptions& options, const Context& context) {
  attend(inputs, result.out, &result.state, options, context);
}

}  // namespace softfuse
