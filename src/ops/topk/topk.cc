// softmax_topk, forward and backward.
#include "softfuse/topk.h"

#include "core/topk/selection.h"
#include "ops/common/gradient_call.h"
#include "ops/topk/call.h"

namespace softfuse {
namespace {

constexpr ScoreUse kRanked{.shares_max = false, .ranks = true};

Dims chosen_shape(const SourceCall& call, int64_t k) {
  Dims shape = call.x().shape;
  if (shape.empty()) call.checks().fail("x is 0-d; expected an axis to choose from");
  int64_t& length = shape[shape.size() - 1];
  if (k < 0 || k > length)
    call.checks().fail("k is ", k, "; expected 0 to the row length, ", length);
  length = k;
  return shape;
}

// On a GPU, summaries and a second look at k chunks beat ranking within every chunk. The CPU's bar
// rises as it reads, so it has no such cost.
bool prefers_summaries(const TopKProblem& problem, Device device) {
  constexpr int64_t kLargestK = 256;
  constexpr int64_t kFewestChunks = 32;
  const int64_t chunks = ceil_div(problem.length(), kRankedChunk);
  return device.kind == Device::Kind::kCuda && !problem.wide && problem.k <= kLargestK &&
         chunks >= std::max(2 * problem.k, kFewestChunks) && problem.length() <= kLongestFloatRow;
}

}  // namespace

void summarise(const Backend& backend, Arena& arena, RankedProblem& problem) {
  problem.summaries = arena.take<std::byte>(static_cast<int64_t>(problem.summary_bytes()));
  backend.run_on_chunks(SummaryStep{problem});
}

void bind_choice(SourceCall& call, int64_t k, const TopKView& out, TopKProblem& problem) {
  problem.k = k;
  const Dims shape = chosen_shape(call, k);
  call.checks().shape("out.values", out.values, shape);
  call.checks().dtype("out.values", out.values, reduced_dtype(call.x().dtype));
  call.checks().shape("out.indices", out.indices, shape);
  call.checks().dtype("out.indices", out.indices, DType::kInt64);
  call.layout().bind(problem.values, call.output("out.values", out.values));
  call.layout().bind(problem.indices, call.output("out.indices", out.indices, Kind::kInteger));
}

void bind_chosen(SourceCall& call, const ConstView& indices, const ConstView& grad_values,
                 bool renormalize, Chosen& chosen, Matrix& upstream) {
  chosen.active = true;
  chosen.k = indices.shape.empty() ? 0 : indices.shape[indices.shape.size() - 1];
  chosen.renormalize = renormalize && chosen.k > 0;
  const Dims shape = chosen_shape(call, chosen.k);
  call.checks().shape("indices", indices, shape);
  call.checks().shape("grad_values", grad_values, shape);
  call.layout().bind(chosen.indices, call.input("indices", indices, Kind::kInteger));
  call.layout().bind(upstream, call.input("grad_values", grad_values));
}

void softmax_topk(const ConstView& x, int64_t k, const TopKView& out, const TopKOptions& options,
                  const Context& context) {
  TopKProblem problem;
  problem.log = options.log;
  problem.renormalize = options.renormalize;
  SourceCall call("softmax_topk", "x", x, -1, options.score, problem);
  call.set_use(kRanked);
  bind_choice(call, k, out, problem);
  call.finish(Order::kMemory);

  Backend& backend = call.start(context);
  if (problem.rows.count == 0 || k == 0) return;
  backend.perform([&](Arena& arena) {
    call.layout().for_each_batch([&] {
      if (!prefers_summaries(problem, x.device)) {
        backend.run_in(arena, problem);
        return;
      }
      const Arena::Loan loan(arena);
      HeadStep head{{problem}};
      head.stripe = {0, problem.rows.count};
      summarise(backend, arena, head);
      backend.run_on_rows(head);
    });
  });
}

void softmax_topk_backward(const ConstView& x, const ConstView& indices,
                           const ConstView& grad_values, const Gradients& gradients,
                           const TopKOptions& options, const Context& context) {
  GradientCall call("softmax_topk_backward", options.log ? Forward::kLogSoftmax : Forward::kSoftmax,
                    "x", x, -1, options.score);
  call.source().set_use(kRanked);
  bind_chosen(call.source(), indices, grad_values, options.renormalize, call.problem().chosen,
              call.problem().upstream);
  call.bind_gradients(gradients);
  call.run(call.source().start(context));
}

}  // namespace softfuse
