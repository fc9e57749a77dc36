#include "ops/sample/call.h"

#include <utility>

#include "core/sample/filtered_draw.h"
#include "core/sample/report.h"
#include "ops/topk/call.h"

namespace softfuse {
namespace {

bool is_share(double value) { return value >= 0 && value <= 1; }

ConstView with_classes(std::string_view operation, const ConstView& x) {
  const Checks checks(operation);
  if (x.shape.empty()) checks.fail("x is 0-d; expected (..., classes)");
  if (const int64_t classes = x.shape[x.shape.size() - 1]; classes > kLongestRankedRow)
    checks.fail("there are ", classes, " classes; expected under 2^31");
  return x;
}

void check_words(const Checks& checks, const ConstView& words) {
  for_each_element(words, [&](const Operand& array, int64_t offset) {
    const int64_t word = array.integer_at(offset);
    if (!std::in_range<std::int32_t>(word) && !std::in_range<std::uint32_t>(word))
      checks.fail("allowed holds ", word, "; expected words of 32 bits");
  });
}

// As x came, but for what is not allowed.
void drop_score_options(SampleProblem& problem) {
  problem.temperature = {};
  problem.narrow_scorer = {};
  problem.wide_scorer = {};
  problem.masking = {.given = problem.allowed.present(), .total = problem.masking.total};
}

void draw_under_filters(const Backend& backend, Arena& arena, const SampleProblem& stripe) {
  const bool all_have_top_k = !stripe.top_k.array.present() && stripe.is_on(stripe.top_k.number);
  TrialProblem problem{stripe};
  const bool may_have_trials = stripe.top_p.may_differ_from(1) && !all_have_top_k;
  if (may_have_trials) problem.trials = arena.take<Trial<double>>(stripe.stripe.size());
  backend.run_on_rows(DrawStep{problem});
  if (!may_have_trials) return;
  backend.run_on_rows(TrialStep{problem});
  backend.run_on_rows(DrawStep{problem, true});
}

}  // namespace

SamplingCall::SamplingCall(std::string_view operation, const ConstView& x,
                           const ScoreOptions& score, const Filters& filters,
                           SampleProblem& problem, bool ranks_exactly)
    : problem_(problem),
      source_(operation, "x", with_classes(operation, x), -1, score, problem),
      top_p_(bind_share(problem.top_p, "top_p", filters.top_p)),
      min_p_(bind_share(problem.min_p, "min_p", filters.min_p)) {
  source_.set_use({.shares_max = false, .ranks = ranks_exactly, .may_be_greedy = true});
  const double* temperature = std::get_if<double>(&score.temperature);
  problem.is_greedy = temperature != nullptr && *temperature == 0;
  problem.may_be_greedy = true;
  problem.joint = filters.joint;
  bind_number(problem.top_k, "top_k", filters.top_k);
  if (filters.allowed) bind_allowed(*filters.allowed);
}

// Returns the array, if it is one.
template <class Number, class Variant>
const ConstView* SamplingCall::bind_number(RowNumber<Number>& operand, std::string_view name,
                                           const Variant& given) {
  constexpr Kind kKind = std::is_integral_v<Number> ? Kind::kInteger : Kind::kFloat;
  const auto* array = std::get_if<ConstView>(&given);
  if (array == nullptr) {
    using Given = std::conditional_t<std::is_same_v<Variant, Seed>, std::uint64_t, Number>;
    if (const auto* number = std::get_if<Given>(&given))
      operand.number = static_cast<Number>(*number);
    return nullptr;
  }
  const ConstView& checked = source_.bind_per_row(operand.array, name, *array, kKind);
  source_.keep_narrow();
  return &checked;
}

const ConstView* SamplingCall::bind_share(RowNumber<double>& operand, std::string_view name,
                                          const PerRow<double>& given) {
  const ConstView* array = bind_number(operand, name, given);
  if (!is_share(operand.number))
    source_.checks().fail(name, " is ", operand.number, "; expected 0 to 1");
  return array;
}

void SamplingCall::bind_allowed(const ConstView& allowed) {
  constexpr int kBits = 32;
  const ConstView& words = source_.input("allowed", allowed, Kind::kInteger);
  Dims shape = source_.x().shape;
  const int64_t classes = shape[shape.size() - 1];
  shape[shape.size() - 1] = ceil_div(classes, kBits);
  if (words.shape.empty() || words.shape[words.shape.size() - 1] != shape[shape.size() - 1]) {
    source_.checks().fail("allowed has shape ", words.shape, "; expected ", shape, ": ", kBits,
                          " bits to a word, for ", classes, " classes");
  }
  source_.checks().broadcasts("allowed", words, shape);
  source_.layout().bind(problem_.allowed, words);
  problem_.masking.given = true;
  if (words.dtype == DType::kInt64) wide_words_ = &words;
}

void SamplingCall::bind_stream(const SampleOptions& options, std::size_t axes) {
  if (std::holds_alternative<std::monostate>(options.seed) && !problem_.is_greedy) {
    source_.checks().fail(
        "there is no seed; expected an integer or an array, or a temperature of 0");
  }
  const ConstView* seeds = bind_number(problem_.seed, "seed", options.seed);
  bind_number(problem_.position, "position", options.position);
  AxisSet shares_seed;
  for (std::size_t axis = 0; axis < axes; ++axis)
    shares_seed[axis] = seeds == nullptr || seeds->shape.empty() || seeds->shape[axis] == 1;
  source_.layout().bind_index_over(problem_.stream, shares_seed);
}

void SamplingCall::bind_integers(Operand& operand, std::string_view name, const View& out) {
  source_.checks().shape(name, out, source_.layout().row_shape());
  source_.checks().dtype(name, out, DType::kInt64);
  source_.layout().bind(operand, source_.output(name, out, Kind::kInteger));
}

void SamplingCall::bind_results(const SampleView& out) {
  bind_integers(problem_.tokens, "out.tokens", out.tokens);
  if (!out.logprobs) return;
  const LogprobsView& report = *out.logprobs;
  if (report.of > Logprobs::kFiltered) {
    source_.checks().fail("logprobs is number ", static_cast<int>(report.of),
                          "; expected one of Logprobs");
  }
  logprobs_of_ = report.of;
  source_.bind_reduction(logprobs_, "out.logprobs", report.values);
  bind_integers(ranks_, "out.ranks", report.ranks);
  if (!report.top) return;
  const Dims& shape = report.top->indices.shape;
  problem_.log = true;
  bind_choice(source_, shape.empty() ? 0 : shape[shape.size() - 1], *report.top, problem_);
}

Backend& SamplingCall::start(const Context& context, bool wide_result) {
  source_.finish(Order::kLogical, wide_result);
  problem_.wide |= problem_.length() > kLongestFloatRow;
  problem_.stripe = {0, problem_.rows.count};
  Backend& backend = source_.start(context);
  const auto check_shares = [&](std::string_view name, const ConstView* shares) {
    if (shares == nullptr || !source_.reads_host_arrays()) return;
    for_each_element(*shares, [&](const Operand& array, int64_t offset) {
      if (const double value = array.number_at(offset); !is_share(value))
        source_.checks().fail(name, " holds ", value, "; expected 0 to 1");
    });
  };
  check_shares("top_p", top_p_);
  check_shares("min_p", min_p_);
  if (wide_words_ != nullptr && source_.reads_host_arrays())
    check_words(source_.checks(), *wide_words_);
  return backend;
}

void SamplingCall::draw(const Backend& backend, Arena& arena, SampleProblem stripe) const {
  if (stripe.chunks() == 1 && !stripe.may_filter() && !reports()) {
    backend.run_on_chunks(ShortDrawStep{stripe});
    return;
  }
  const Arena::Loan loan(arena);
  summarise(backend, arena, stripe);
  if (stripe.may_filter()) {
    draw_under_filters(backend, arena, stripe);
  } else {
    backend.run_on_rows(PlainDrawStep{stripe});
  }
  if (!reports()) return;
  if (logprobs_of_ == Logprobs::kFiltered) find_cuts(backend, arena, stripe);
  if (logprobs_of_ == Logprobs::kRaw && stripe.has_score_options()) {
    drop_score_options(stripe);
    backend.run_on_chunks(SummaryStep{stripe});
  }
  backend.run_on_rows(ReportStep{stripe, logprobs_, ranks_});
  if (stripe.k > 0) backend.run_on_rows(HeadStep{stripe});
}

void find_cuts(const Backend& backend, Arena& arena, SampleProblem& problem) {
  problem.cuts = arena.take<Cut<double>>(problem.stripe.size());
  backend.run_on_rows(CutStep{problem});
}

}  // namespace softfuse
