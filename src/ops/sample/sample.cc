// sample.
#include "ops/common/copies.h"
#include "ops/sample/call.h"

namespace softfuse {

void sample(const ConstView& x, const SampleView& out, const SampleOptions& options,
            const Context& context) {
  SampleProblem problem;
  SamplingCall call("sample", x, options.score, options.filters, problem);
  call.bind_stream(options, x.shape.size() - 1);
  call.bind_results(out);

  Backend& backend = call.start(context);
  if (problem.rows.count == 0) return;
  backend.perform([&](Arena& arena) {
    SampleProblem own = problem;
    // A row of one chunk is bound by its instructions, in any layout.
    const auto dense =
        own.chunks() > 1 ? with_contiguous_rows(backend, arena, call.source().x()) : std::nullopt;
    if (dense) own.x = spaced_rows(operand_of(*dense), own.rows, own.rows.count, own.length());
    call.draw(backend, arena, own);
  });
}

}  // namespace softfuse
