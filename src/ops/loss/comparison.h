// A divergence between two models' logits in memory.
#pragma once

#include "core/loss/divergence.h"
#include "ops/loss/call.h"

namespace softfuse {

// Of a call that has been checked as a whole, or of a tile of one. Its steps are for
// Backend::perform().
class Comparison {
 public:
  struct Model {
    ConstView logits;
    const Loss& loss;
    const LossChunk* maxima = nullptr;  // See Distribution.
  };

  Comparison(std::string_view name, const Model& student, const Model& teacher,
             const TileOrigin& origin);

  // One of these, before problem() is used.
  void bind_out(const View& out);
  void bind_gradient(const std::optional<ConstView>& upstream, const View& gradient);

  [[nodiscard]] DivergenceProblem& problem() { return problem_; }

  // Measures whole rows and saves both models' states, if the backend can do that in one step.
  [[nodiscard]] bool try_with_states(const Backend& backend);
  // These need the saved states. The first goes as far as the problem's progress says.
  void measure(const Backend& backend, Arena& arena);
  void differentiate(const Backend& backend);

 private:
  void finish();

  DivergenceProblem problem_;
  Targets of_teacher_;
  SourceCall student_;
  SourceCall teacher_;
  LossCall student_loss_;
  LossCall teacher_loss_;
};

// Gives a divergence rows to save its states in, if the caller keeps none.
Loss with_saved_rows(Arena& arena, Loss loss, const ConstView& logits);

// For one model's states, from that of the whole call. None if a shard has them already.
std::optional<Progress> progress_of_states(const Loss& loss, Progress whole, int64_t first_total);

}  // namespace softfuse
