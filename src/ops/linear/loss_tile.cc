#include "ops/linear/loss_tile.h"

#include <variant>

#include "ops/common/copies.h"
#include "ops/common/gradient_call.h"
#include "ops/common/overlap.h"
#include "ops/linear/products.h"

namespace softfuse {
namespace {

// The same loss for a box alone, but that its targets still count among all classes.
Loss cut_loss(const LinearLoss& call, const Box& box) {
  Loss loss = call.loss;
  CrossEntropyOptions& options = loss.options;
  ScoreOptions& score = options.score;
  loss.target = box.cut(loss.target, Along::kRows);
  options.class_weight = box.cut(options.class_weight, Along::kClasses);
  if (options.saved) options.saved->rows = box.cut(options.saved->rows, Along::kRows);
  options.shard.reset();
  score.mask = box.cut(score.mask, Along::kLogits);
  score.lengths = box.cut(score.lengths, Along::kRows);
  if (const auto* array = std::get_if<ConstView>(&score.temperature)) {
    score.temperature = box.cut(*array, Along::kRows);
  }
  score.piece = {.start = call.piece.start + box.classes().first, .total = call.piece.total};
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
      gradients_(gradients),
      loss_(cut_loss(call, box)),
      factors_{
          .x = x,
          .weight = as_factor(backend, arena, box.cut(call.inputs.weight, Along::kClasses), x.rows),
          .tf32 = call.tf32},
      logits_(scratch_view(box.shape, reduced_dtype(call.dtype()), call.device())),
      // The mask's gradient reads the logits after theirs has been written.
      shares_memory_(gradients != nullptr && !gradients->mask &&
                     gradients->logits.dtype == logits_.dtype) {
  if (const auto bias = box.cut(call.inputs.bias, Along::kClasses)) {
    factors_.bias = {operand_of(*bias), {{bias->strides[0]}}};
  }
  if (shares_memory_) logits_ = gradients->logits;
}

std::optional<TileOrigin> LossTile::origin() const {
  const std::size_t rank = call_.shape.size();
  if (rank < 2) return TileOrigin{};
  return TileOrigin{.first_query = box_.first[rank - 2], .queries = call_.shape[rank - 2]};
}

void LossTile::place_targets(Targets& targets) const {
  targets.first_class = call_.first_class + box_.classes().first;
  targets.classes = call_.classes;
}

bool LossTile::fuses(const ScoreSource& source, const Targets& targets) const {
  return !call_.is_wide && !is_empty(logits_) && backend_.fuses_loss(source, targets, factors_);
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
  SourceCall source(call_.name, "x", logits_, -1, loss_.options.score, problem, origin());
  LossCall loss(source, problem.targets, loss_, Kind::kInteger);
  loss.bind_results(problem,
                    {box_.cut(out.logprobs, Along::kRows), box_.cut(out.entropy, Along::kRows)});
  source.finish(Order::kLogical);
  if (problem.rows.count == 0) return;
  place_targets(problem.targets);
  problem.progress = progress;
  direct_terms(problem, sum, box_.first_row);

  if (fuses(problem, problem.targets)) {
    measure_fused(problem);
  } else {
    make_logits(problem);
    place_chunks(backend_, arena_, problem);
    backend_.reduce_rows(problem, Pass::kMeasure);
  }
  backend_.run_map(problem);
}

void LossTile::measure_fused(LossProblem& problem) {
  const int64_t rows = problem.rows.count;
  LinearLossProblem fused{problem, factors_};
  if (gradients_ != nullptr)
    fused.left.weights = as_factor(backend_, arena_, gradients_->logits, 0);
  backend_.tile_fused(fused);
  fused.left.per_row = fused.logits.chunks;
  fused.left.chunks = arena_.take<LossChunk>(rows * fused.left.per_row);
  fused.left.target_columns = arena_.take<int>(rows);
  problem.target_scores = fused.left.target_scores = arena_.take<float>(rows);
  problem.chunks.totals = fused.chunks.totals = arena_.take<LossTotals>(rows);
  backend_.run_fused(fused);
  left_ = fused.left;
}

void LossTile::differentiate(const LossUpstream& upstream, Factor* shrink) {
  GradientCall rows(call_.name, loss_.forward(), "x", logits_, -1, loss_.options.score, origin());
  GradientProblem& problem = rows.problem();
  LossCall loss(rows.source(), problem.targets, loss_, Kind::kInteger);
  loss.bind_upstream(
      problem, {box_.cut(upstream.out, Along::kRows), box_.cut(upstream.entropy, Along::kRows)});
  rows.bind_gradients(
      {.x = gradients_->logits, .mask = gradients_->mask, .temperature = gradients_->temperature});
  place_targets(problem.targets);
  if (shrink != nullptr) stretch(problem, shrink);

  if (has_logits_ || !fuses(problem, problem.targets)) {
    problem.wide |= call_.is_wide;
    make_logits(problem);
    rows.run_in(arena_, backend_);
    return;
  }
  problem.coefficients = arena_.take<Coefficients<float>>(problem.rows.count);
  backend_.run_map(problem);
  LinearGradientProblem fused{problem, factors_, left_};
  backend_.tile_fused(fused);
  backend_.run_fused(fused);
}

void LossTile::stretch(GradientProblem& problem, Factor* shrink) {
  auto* total = arena_.take<double>(1);
  auto* divisor = arena_.take<double>(1);
  const Arena::Loan loan(arena_);
  Summation sum(backend_.checks(), {problem.rows.count}, view(total, {}));
  sum.place(arena_);
  backend_.run_map(BoundMap{problem, sum.terms()});
  sum.run(backend_);
  backend_.run_map(StretchMap{total, problem.denominator, divisor, shrink});
  problem.denominator = operand_of(view(divisor, {}));
}

}  // namespace softfuse
