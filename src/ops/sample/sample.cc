// sample.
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
  backend.perform([&](Arena& arena) { call.draw(backend, arena, problem); });
}

}  // namespace softfuse
