// verify_draft.
#include "core/sample/correction.h"
#include "ops/sample/call.h"
#include "ops/topk/call.h"

namespace softfuse {
namespace {

constexpr std::string_view kName = "verify_draft";

// From an array of the sequences, one of their rows.
template <class AnyView>
void spread_over_steps(AnyView* array, std::size_t batch_rank) {
  if (array == nullptr || array->shape.size() != batch_rank) return;
  array->shape.push_back(1);
  if (!array->strides.empty() || batch_rank == 0) array->strides.push_back(0);
}

SampleOptions for_each_step(SampleOptions options, std::size_t batch_rank) {
  Filters& filters = options.filters;
  std::optional<ConstView>& lengths = options.score.lengths;
  for (ConstView* array :
       {std::get_if<ConstView>(&options.score.temperature), lengths ? &*lengths : nullptr,
        std::get_if<ConstView>(&filters.top_k), std::get_if<ConstView>(&filters.top_p),
        std::get_if<ConstView>(&filters.min_p), std::get_if<ConstView>(&options.seed),
        std::get_if<ConstView>(&options.position)}) {
    spread_over_steps(array, batch_rank);
  }
  return options;
}

void check_drafts(const Checks& checks, const ConstView& draft, int64_t classes) {
  for_each_element(draft, [&](const Operand& array, int64_t offset) {
    if (const int64_t token = array.integer_at(offset); token < -1 || token >= classes)
      checks.fail("draft holds ", token, "; expected 0 to ", classes - 1, ", or -1 for padding");
  });
}

void check_probabilities(const Checks& checks, const VerifyProblem& problem) {
  for (int64_t row = 0; row < problem.rows.count; ++row) {
    const int64_t token = problem.draft_of(row);
    if (token < 0) continue;
    if (const double q = problem.draft_probability(row, token); !VerifyProblem::is_probability(q))
      checks.fail("draft_probs holds ", q, "; expected probabilities, and not logits");
  }
}

}  // namespace

void verify_draft(const DraftInputs& inputs, const VerifiedView& out, const SampleOptions& given,
                  const Context& context) {
  Dims shape = inputs.x.shape;
  if (shape.size() < 2 || shape[shape.size() - 2] == 0)
    Checks(kName).fail("x has shape ", shape, "; expected (batch, drafts + 1, classes)");
  const std::size_t step_axis = shape.size() - 2;
  const SampleOptions options = for_each_step(given, step_axis);
  VerifyProblem problem;
  problem.drafts = --shape[step_axis];
  SamplingCall call(kName, inputs.x, options.score, options.filters, problem);
  SourceCall& source = call.source();
  call.bind_stream(options, step_axis);
  source.layout().bind_index(problem.step, step_axis);

  const ConstView& draft = source.input("draft", inputs.draft, Kind::kInteger);
  source.checks().shape("draft", draft, std::span(shape.begin(), step_axis + 1));
  source.layout().bind(problem.draft, draft);
  if (inputs.draft_probs) {
    const ConstView& probabilities = source.input("draft_probs", *inputs.draft_probs);
    source.checks().shape("draft_probs", probabilities, shape);
    source.layout().bind(problem.draft_probs, probabilities);
  }
  call.bind_integers(problem.tokens, "out.tokens", out.tokens);
  source.checks().shape("out.counts", out.counts, std::span(shape.begin(), step_axis));
  source.checks().dtype("out.counts", out.counts, DType::kInt64);
  ConstView counts = source.output("out.counts", out.counts, Kind::kInteger);
  spread_over_steps(&counts, step_axis);
  source.layout().bind(problem.counts, counts);

  Backend& backend = call.start(context);
  if (source.reads_host_arrays()) check_drafts(source.checks(), draft, problem.length());
  if (source.reads_host_arrays() && inputs.draft_probs)
    check_probabilities(source.checks(), problem);
  if (problem.rows.count == 0) return;
  backend.perform([&](Arena& arena) {
    if (inputs.draft_probs) {
      summarise(backend, arena, problem);
      find_cuts(backend, arena, problem);
      backend.run_on_rows(CorrectionStep{problem});
    } else {
      call.draw(backend, arena, problem);
    }
    backend.run_map(AcceptMap{problem});
  });
}

}  // namespace softfuse
