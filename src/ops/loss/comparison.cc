#include "ops/loss/comparison.h"

#include "ops/common/copies.h"
#include "ops/loss/steps.h"

namespace softfuse {

Comparison::Comparison(std::string_view name, const Model& student, const Model& teacher,
                       const TileOrigin& origin)
    : student_(name, "student", student.logits, -1, student.loss.options.score, problem_, origin),
      teacher_(name, "teacher", teacher.logits, -1, teacher.loss.options.score, problem_.teacher,
               origin),
      student_loss_(student_, problem_.targets, student.loss, Kind::kInteger),
      teacher_loss_(teacher_, of_teacher_, teacher.loss, Kind::kInteger) {
  problem_.beta = student.loss.beta;
  problem_.mixes = problem_.beta > 0 && problem_.beta < 1;
  problem_.maxima = student.maxima;
  problem_.teacher.maxima = teacher.maxima;
}

void Comparison::bind_out(const View& out) {
  student_loss_.bind_out(problem_, out);
  finish();
}

void Comparison::bind_gradient(const std::optional<ConstView>& upstream, const View& gradient) {
  problem_.denominator = student_loss_.bind_upstream(problem_.row_upstream, upstream);
  student_.layout().bind(problem_.x_gradient, student_.output("gradients.x", gradient));
  finish();
}

void Comparison::finish() {
  teacher_loss_.bind_saved();
  student_.finish(Order::kLogical);
  teacher_.finish(Order::kLogical);
  problem_.teacher_saved = of_teacher_.saved;
  problem_.wide |= problem_.teacher.wide;
}

bool Comparison::try_with_states(const Backend& backend) {
  if (problem_.rows.count == 0 || !backend.absorbs_map(problem_)) return false;
  backend.reduce_rows(problem_, Pass::kWhole);
  return true;
}

void Comparison::measure(const Backend& backend, Arena& arena) {
  const Arena::Loan loan(arena);
  if (problem_.progress.measures) measure_chunks(backend, arena, problem_);
  backend.run_map(problem_);
}

void Comparison::differentiate(const Backend& backend) {
  cut_into_chunks(backend, problem_);
  if (problem_.rows.count > 0) backend.reduce_rows(problem_, Pass::kApply);
}

Loss with_saved_rows(Arena& arena, Loss loss, const ConstView& logits) {
  if (loss.options.saved) return loss;
  Dims shape = logits.shape;
  shape[shape.size() - 1] = loss.models * kSavedPerRow;
  const DType dtype = reduced_dtype(logits.dtype);
  loss.options.saved = {take_array(arena, shape, dtype, logits.device),
                        take_array(arena, {}, dtype, logits.device)};
  return loss;
}

std::optional<Progress> progress_of_states(const Loss& loss, Progress whole, int64_t first_total) {
  if (loss.is_at(Shard::Step::kFinish)) return std::nullopt;
  if (!loss.options.shard) return whole;
  const bool measures = loss.is_at(Shard::Step::kMeasure);
  return Progress{whole.totals + first_total, !measures, measures, !measures, true};
}

}  // namespace softfuse
