#include "ops/linear/loss_tile.h"

#include <variant>

#include "ops/common/copies.h"
#include "ops/common/gradient_call.h"
#include "ops/common/overlap.h"
#include "ops/linear/products.h"
#include "ops/loss/steps.h"

namespace softfuse {
namespace {

// The same loss for a box alone, but that its targets still count among all classes.
Loss cut_loss(const LinearLoss& call, const Box& box) {
  Loss loss = call.loss;
  CrossEntropyOptions& options = loss.options;
  ScoreOptions& score = options.score;
  loss.target = box.cut(loss.target, Along::kRows);
  loss.counted = box.cut(loss.counted, Along::kRows);
  options.class_weight = box.cut(options.class_weight, Along::kClasses);
  if (options.saved) options.saved->rows = box.cut(options.saved->rows, Along::kRows);
  options.shard.reset();
  score.mask = box.cut(score.mask, Along::kLogits);
  score.lengths = box.cut(score.lengths, Along::kRows);
  if (const auto* array = std::get_if<ConstView>(&score.temperature)) {
    score.temperature = box.cut(*array, Along::kRows);
  }
  const Masking& whole = call.source.masking;
  score.piece = {.start = whole.start + box.classes().first, .total = whole.total};
  return loss;
}

}  // namespace

LossTile::LossTile(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& box,
                   const MatrixView& x, const TileGradients* gradients)
    : backend_(backend),
      arena_(arena),
      loan_(arena),
      call_(call),
      box_(box),
      arguments_(call.arguments_of(box)),
      gradients_(gradients),
      loss_(cut_loss(call, arguments_)),
      factors_{.x = x,
               .tf32 = call.tf32,
               .is_invariant = call.is_invariant,
               .live = call.live_rows(box)},
      logits_(scratch_view(box.shape, reduced_dtype(call.dtype()), call.device())),
      // The mask's gradient, and that at several targets, read the logits after theirs is written.
      shares_memory_(gradients != nullptr && !gradients->mask && call.targets.per_row == 1 &&
                     gradients->logits.dtype == logits_.dtype) {
  if (x.data != nullptr) factors_.weight = classes_of_weight(backend, arena, call, box, false);
  if (const auto bias = box.cut(call.inputs.bias, Along::kClasses)) {
    factors_.bias = {operand_of(*bias), {{bias->strides[0]}}};
  }
  if (shares_memory_) logits_ = gradients->logits;
}

TileOrigin LossTile::origin() const {
  const std::size_t rank = call_.shape.size();
  TileOrigin origin = TileOrigin::of_whole(call_.shape);
  if (rank >= 2) origin.first_query = arguments_.first[rank - 2];
  return origin;
}

// In an order it has the shape of all rows, though only the first of them have memory.
View LossTile::as_argument(const View& scratch) const {
  if (!call_.order.present()) return scratch;
  Dims padded = arguments_.shape;
  padded[padded.size() - 1] = scratch.strides[0];
  return {scratch.data, scratch.dtype, arguments_.shape, dense_strides(padded), scratch.device};
}

// After the problem has been laid out.
void LossTile::place(ScoreSource& source, Targets& targets) const {
  targets.first_class = call_.targets.first_class + box_.classes().first;
  targets.classes = call_.targets.classes;
  targets.order = call_.order.from(box_.first_row);
  source.rows.count = box_.rows();
}

bool LossTile::fuses(const ScoreSource& source, const Targets& targets) const {
  const bool of_options = gradients_ != nullptr && (gradients_->mask || gradients_->temperature);
  return call_.is_fusable && !of_options && !is_empty(logits_) &&
         backend_.fuses_loss(source, targets, factors_);
}

void LossTile::make_logits(ScoreSource& source) {
  if (!has_logits_) {
    if (!shares_memory_) give_memory(arena_, logits_);
    multiply_into(backend_, arena_, {.logits = factors_, .wide = call_.is_wide, .in_order = true},
                  logits_);
    has_logits_ = true;
  }
  follow(source.x, logits_);
}

void LossTile::measure(const TokenResults& out, const Progress& progress, const Summation* sum) {
  LossProblem problem;
  SourceCall source(call_.name, "x", as_argument(logits_), -1, loss_.options.score, problem,
                    origin());
  LossCall loss(source, problem.targets, loss_, Kind::kInteger);
  if (loss_.target) {
    loss.bind_results(problem, {arguments_.cut(out.logprobs, Along::kRows),
                                arguments_.cut(out.entropy, Along::kRows),
                                arguments_.cut(out.predictions, Along::kRows)});
  } else {
    loss.bind_saved();
  }
  source.finish(Order::kLogical);
  place(problem, problem.targets);
  if (problem.rows.count == 0) return;
  problem.progress = progress;
  direct_terms(problem, sum, box_.first_row);
  if (progress.measures && fuses(problem, problem.targets)) {
    measure_fused(problem);
  } else if (progress.measures) {
    make_logits(problem);
    measure_chunks(backend_, arena_, problem);
    find_bests(backend_, arena_, problem);
  }
  backend_.run_map(problem);
}

void LossTile::measure_fused(LossProblem& problem) {
  const int64_t rows = problem.rows.count;
  const bool smooths = problem.targets.smoothing > 0;
  LossChunks& left = left_;
  left.are_logs = keeps_logs_;
  // With smoothing, a slope would have to be applied apart from its weight.
  if (keeps_logs_ || (gradients_ != nullptr && !(smooths && problem.narrow_scorer.caps()))) {
    logits_ = gradients_ != nullptr ? gradients_->logits
                                    : take_array(arena_, box_.shape, call_.dtype(), call_.device());
    left.weights = as_factor(backend_, arena_, logits_, 0);
  }
  left.shares_offset = call_.order.present() && call_.dtype() == DType::kBFloat16 && !smooths &&
                       !call_.inputs.bias && !keeps_logs_;
  left.per_row = ceil_div(problem.length(), LossChunk::kLength);
  left.chunks = arena_.take<LossChunk>(rows * left.per_row);
  left.target_columns = arena_.take<int>(rows);
  left.target_slopes = arena_.take<float>(rows);
  problem.target_scores = left.target_scores = arena_.take<float>(rows);
  problem.chunks.totals = arena_.take<LossTotals>(rows);
  problem.leaves_out_target = !smooths;
  problem.wide = false;
  if (problem.predictions.present()) {
    problem.best_parts = left.per_row;
    problem.bests = arena_.take<Best>(rows * left.per_row);
  }
  LinearLossProblem fused{problem, factors_, left};
  backend_.run_fused_loss(arena_, fused);
}

void LossTile::differentiate(const LossUpstream& upstream, Factor* shrink) {
  GradientCall rows(call_.name, loss_.forward(), "x", as_argument(logits_), -1, loss_.options.score,
                    origin());
  GradientProblem& problem = rows.problem();
  LossCall loss(rows.source(), problem.targets, loss_, Kind::kInteger);
  loss.bind_upstream(problem, {arguments_.cut(upstream.out, Along::kRows),
                               arguments_.cut(upstream.entropy, Along::kRows)});
  rows.bind_gradients({.x = as_argument(gradients_->logits),
                       .mask = gradients_->mask,
                       .temperature = gradients_->temperature});
  place(problem, problem.targets);
  if (shrink != nullptr) stretch(problem, shrink);

  if (has_logits_ || !fuses(problem, problem.targets)) {
    problem.wide |= call_.is_wide;
    make_logits(problem);
    rows.run_in(arena_, backend_);
    return;
  }
  problem.wide = false;
  problem.coefficients = arena_.take<Coefficients<float>>(problem.rows.count);
  backend_.run_map(problem);
  LinearGradientProblem fused{problem, factors_, left_,
                              as_factor(backend_, arena_, gradients_->logits, 0)};
  backend_.run_fused_loss(arena_, fused);
}

template <class Problem>
void LossTile::stretch(Problem& problem, Factor* shrink) {
  auto* total = arena_.take<double>(1);
  auto* divisor = arena_.take<double>(1);
  const Arena::Loan loan(arena_);
  Summation sum(backend_.checks(), {problem.rows.count}, view(total, {}));
  sum.place(arena_);
  backend_.run_map(BoundMap<Problem>{problem, sum.terms()});
  sum.run(backend_);
  backend_.run_map(StretchMap{total, problem.denominator, divisor, shrink});
  problem.denominator = operand_of(view(divisor, {}));
}

Comparison::Model LossTile::as_model(bool measures_states) {
  keeps_logs_ = true;
  if (measures_states) measure({}, {}, nullptr);
  if (!has_logits_ && left_.chunks == nullptr && factors_.x.data != nullptr) {
    LossProblem problem;
    SourceCall source(call_.name, "x", as_argument(logits_), -1, loss_.options.score, problem,
                      origin());
    source.finish(Order::kLogical);
    place(problem, problem.targets);
    if (fuses(problem, problem.targets)) {
      measure_fused(problem);
    } else {
      make_logits(problem);
    }
  }
  return {as_argument(logits_), loss_, left_.chunks};
}

DivergenceTile::DivergenceTile(const Backend& backend, Arena& arena, const LinearLoss& call,
                               const Box& box, const MatrixView& x, const TileGradients* gradients)
    : student_(backend, arena, call, box, x, gradients),
      teacher_(backend, arena, *call.teacher, box,
               x.data == nullptr
                   ? x
                   : rows_of_x(backend, arena, *call.teacher, box, {box.classes().size()}),
               nullptr) {}

void DivergenceTile::measure(const TokenResults& out, const Progress& progress,
                             const Summation* sum) {
  const bool has_whole_rows = progress.finishes && !progress.continues;
  const Comparison::Model student = student_.as_model(has_whole_rows);
  Comparison comparison(student_.call_.name, student, teacher_.as_model(has_whole_rows),
                        student_.origin());
  comparison.bind_out(student_.arguments_.cut(out.logprobs, Along::kRows));
  DivergenceProblem& problem = comparison.problem();
  student_.place(problem, problem.targets);
  problem.progress = progress;
  direct_terms(problem, sum, student_.box_.first_row);
  comparison.measure(student_.backend_, student_.arena_);
}

void DivergenceTile::differentiate(const LossUpstream& upstream, Factor* shrink) {
  const Comparison::Model student = student_.as_model(false);
  Comparison comparison(student_.call_.name, student, teacher_.as_model(false), student_.origin());
  comparison.bind_gradient(student_.arguments_.cut(upstream.out, Along::kRows),
                           student_.as_argument(student_.gradients_->logits));
  DivergenceProblem& problem = comparison.problem();
  student_.place(problem, problem.targets);
  if (shrink != nullptr) student_.stretch(problem, shrink);
  comparison.differentiate(student_.backend_);
}

}  // namespace softfuse
