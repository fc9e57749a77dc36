// divergence, forward and backward.
#include "ops/common/copies.h"
#include "ops/common/gradient_call.h"
#include "ops/loss/comparison.h"
#include "ops/loss/steps.h"

namespace softfuse {
namespace {

// Checks a whole call.
class DivergenceCall {
 public:
  DivergenceCall(std::string_view name, const ConstView& student, const ConstView& teacher,
                 const DivergenceOptions& options)
      : loss(Loss::of(options)),
        source(name, "student", student, class_axis(name, student), loss.options.score, problem),
        call(source, problem.targets, loss, Kind::kInteger),
        teacher(source.input("teacher", teacher)) {
    source.checks().shape("teacher", teacher, student.shape);
    if (reduced_dtype(teacher.dtype) != reduced_dtype(student.dtype)) {
      source.checks().fail<TypeError>("teacher has type ", teacher.dtype, " and student ",
                                      student.dtype, "; expected float64 for both or neither");
    }
  }

  [[nodiscard]] TileOrigin origin() const { return TileOrigin::of_whole(source.x().shape); }

  Loss loss;
  LossProblem problem;
  SourceCall source;
  LossCall call;
  const ConstView& teacher;

 private:
  static int64_t class_axis(std::string_view name, const ConstView& student) {
    if (student.shape.empty()) Checks(name).fail("student is 0-d; expected an axis of classes");
    return -1;
  }
};

}  // namespace

void divergence(const ConstView& student, const ConstView& teacher, const View& out,
                const DivergenceOptions& options, const Context& context) {
  constexpr std::string_view kName = "divergence";
  DivergenceCall whole(kName, student, teacher, options);
  whole.call.bind_out(whole.problem, out);
  whole.source.finish(Order::kLogical);

  Backend& backend = whole.call.start(context);
  backend.perform([&](Arena& arena) {
    const Loss loss = with_saved_rows(arena, whole.loss, student);
    const Loss losses[] = {loss.of_student(), loss.of_teacher()};
    // A copy spares one of two slow readings, unless a mask needs the general kernel in any case.
    const auto readable = [&](const ConstView& logits) {
      if (whole.problem.masking.given || whole.problem.wide) return logits;
      return with_contiguous_rows(backend, arena, logits).value_or(logits);
    };
    const Comparison::Model models[] = {{readable(whole.source.x()), losses[0]},
                                        {readable(whole.teacher), losses[1]}};
    const auto save_states = [&] {
      for (int64_t first_total = 0; const Comparison::Model& model : models) {
        const auto progress = progress_of_states(loss, whole.problem.progress, first_total);
        if (!progress) break;
        LossProblem states;
        SourceCall source(kName, "x", model.logits, -1, options.score, states, whole.origin());
        LossCall(source, states.targets, model.loss, Kind::kInteger).bind_saved();
        source.finish(Order::kLogical);
        states.progress = *progress;
        solve_loss(backend, arena, states);
        first_total += states.rows.count;
      }
    };
    if (loss.is_at(Shard::Step::kMeasure)) {
      save_states();
      return;
    }
    Summation* sum = whole.call.sum();
    if (sum != nullptr) sum->place(arena);
    Comparison comparison(kName, models[0], models[1], whole.origin());
    comparison.bind_out(out);
    comparison.problem().progress = whole.problem.progress;
    direct_terms(comparison.problem(), sum);
    if (options.shard || !comparison.try_with_states(backend)) {
      save_states();
      comparison.measure(backend, arena);
    }
    if (sum != nullptr) sum->run(backend);
  });
}

void divergence_backward(const ConstView& student, const ConstView& teacher,
                         const ConstView& grad_out, const Gradients& gradients,
                         const DivergenceOptions& options, const Context& context) {
  constexpr std::string_view kName = "divergence_backward";
  DivergenceCall whole(kName, student, teacher, options);
  Operand upstream;
  whole.call.bind_upstream(upstream, grad_out);
  gradient_of(whole.source, "gradients.x", gradients.x, &student);
  refuse_score_gradients(whole.source, gradients);
  refuse_layer_gradients(whole.source, gradients);
  whole.source.finish(Order::kLogical);

  Backend& backend = whole.call.start(context);
  backend.perform([&](Arena& /*arena*/) {
    if (!gradients.x) return;
    const Loss losses[] = {whole.loss.of_student(), whole.loss.of_teacher()};
    Comparison comparison(kName, {student, losses[0]}, {teacher, losses[1]}, whole.origin());
    comparison.bind_gradient(grad_out, *gradients.x);
    comparison.differentiate(backend);
  });
}

}  // namespace softfuse
