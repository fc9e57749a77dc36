// linear_sample. Its three ways give the tokens that sample would give for the same logits.
#include "core/sample/linear.h"

#include "core/sample/draw.h"
#include "ops/common/copies.h"
#include "ops/linear/call.h"
#include "ops/linear/products.h"
#include "ops/linear/stored_logits.h"
#include "ops/sample/call.h"

namespace softfuse {
namespace {

constexpr int64_t kLongestList = 256;
constexpr int64_t kStripeBytesOnCpu = 32 << 20;
constexpr int64_t kStripeBytesOnCuda = 128 << 20;

DType type_of_logits(const ScoreSource& problem) {
  return problem.wide ? DType::kFloat64 : DType::kFloat32;
}

void draw_on_chip(const Backend& backend, Arena& arena, LinearSampleProblem& problem) {
  problem.summaries = arena.take<std::byte>(static_cast<int64_t>(problem.summary_bytes()));
  problem.picks = arena.take<std::uint8_t>(problem.rows.count * problem.chunks());
  backend.tile_fused(problem);
  backend.run_fused(problem);
  backend.run_on_rows(PlainDrawStep{problem, problem.picks});
}

bool has_short_list(const SampleProblem& problem) {
  const int64_t k = problem.top_k.number;
  return !problem.top_k.array.present() && problem.is_on(k) &&
         k <= std::min(kLongestList, problem.length()) && !problem.allowed.present() &&
         !(problem.joint && problem.top_p.may_differ_from(1));
}

// Top-k takes every score option but the temperature, which the draw then applies.
void draw_from_list(const Backend& backend, Arena& arena, const SamplingCall& call,
                    const LinearSampleProblem& problem) {
  LinearTopKProblem best{problem, problem.logits};
  best.k = problem.top_k.number;
  best.log = best.renormalize = true;
  best.temperature = {};
  best.narrow_scorer.temperature_scale = {};
  best.wide_scorer.temperature_scale = {};
  best.values = take_rows(arena, best.rows, best.rows.count, best.k, type_of_logits(best));
  best.indices = take_rows(arena, best.rows, best.rows.count, best.k, DType::kInt64);
  choose_classes(backend, arena, best);

  SampleProblem list = problem;  // NOLINT(cppcoreguidelines-slicing): the layer is done.
  list.x = best.values;
  list.names = best.indices;
  list.entries = {.count = best.k, .size = {best.k}};
  list.masking = {.total = problem.masking.total};
  list.narrow_scorer = {.temperature_scale = problem.narrow_scorer.temperature_scale};
  list.wide_scorer = {.temperature_scale = problem.wide_scorer.temperature_scale};
  call.draw(backend, arena, list);
}

void draw_from_stripes(const Backend& backend, Arena& arena, const SamplingCall& call,
                       LinearSampleProblem& problem) {
  const bool on_cpu = backend.checks().device().kind == Device::Kind::kCpu;
  const int64_t rows = problem.rows.count;
  const int64_t pitch = round_up(problem.length() + 1, Arena::kAlignment);
  const DType dtype = type_of_logits(problem);
  const int64_t most = (on_cpu ? kStripeBytesOnCpu : kStripeBytesOnCuda) / (pitch * size_of(dtype));
  const int64_t height = stripe_height(rows, most);
  problem.x = take_rows(arena, problem.rows, height, pitch, dtype);
  for (int64_t first = 0; first < rows; first += height) {
    const int64_t count = std::min(height, rows - first);
    ProductProblem product{
        .logits = problem.logits, .rows = {.count = count, .size = {count}}, .out = problem.x};
    product.logits.x = problem.logits.x.rows_from(first, static_cast<int>(count));
    product.out.strides = {{pitch}};
    multiply(backend, arena, product);
    problem.stripe = {first, first + count};
    problem.x_origin = first * pitch;
    call.draw(backend, arena, problem);
  }
}

}  // namespace

void linear_sample(const LinearInputs& inputs, const SampleView& out, const SampleOptions& options,
                   const Context& context) {
  constexpr std::string_view kName = "linear_sample";
  LinearSampleProblem problem;
  SamplingCall call(kName, absent_logits(kName, inputs), options.score, options.filters, problem,
                    false);
  if (inputs.residual) call.source().checks().fail("residual is set; expected it as a mask");
  const LinearCall layer(call.source(), inputs, options.tf32, problem.logits);
  problem.logits.is_invariant = options.batch_invariant;
  call.bind_stream(options, inputs.x.shape.size() - 1);
  call.bind_results(out);

  Backend& backend = call.start(context);
  if (problem.rows.count == 0) return;
  backend.perform([&](Arena& arena) {
    layer.take_factors(backend, arena);
    LinearSampleProblem own = problem;
    if (!call.reports() && !own.may_filter() && own.length() > 0 && backend.fuses_draw(own)) {
      draw_on_chip(backend, arena, own);
    } else if (!call.reports() && !options.batch_invariant && has_short_list(own)) {
      draw_from_list(backend, arena, call, own);
    } else {
      draw_from_stripes(backend, arena, call, own);
    }
  });
}

}  // namespace softfuse
