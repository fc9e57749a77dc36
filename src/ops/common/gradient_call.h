// The part of a backward pass that every operation shares: its gradients, and its steps.
#pragma once

#include <optional>

#include "core/softmax/mask_gradient.h"
#include "ops/common/source_call.h"
#include "ops/common/sums.h"
#include "softfuse/gradients.h"

namespace softfuse {

// The checked view of a gradient, or null if it is not wanted. `argument` is null if there is none.
const ConstView* gradient_of(SourceCall& call, std::string_view name,
                             const std::optional<View>& wanted, const ConstView* argument);

// For an operation that has no linear layer.
void refuse_layer_gradients(SourceCall& call, const Gradients& gradients);

// For a divergence, in which only the student's own arrays have one.
void refuse_score_gradients(SourceCall& call, const Gradients& gradients);

class GradientCall {
 public:
  GradientCall(std::string_view operation, Forward forward, std::string_view x_name,
               const ConstView& x, const Axes& dim, const ScoreOptions& score,
               const std::optional<TileOrigin>& tile = {});

  // For the operation to bind its own inputs to.
  [[nodiscard]] GradientProblem& problem() { return problem_; }
  [[nodiscard]] SourceCall& source() { return source_; }

  // `state_sum` and `target` are the arguments of those names, where they have gradients.
  void bind_gradients(const Gradients& gradients, const ConstView* state_sum = nullptr,
                      const ConstView* target = nullptr);
  // After source().start().
  void run(Backend& backend);
  // The same, as a step for Backend::perform().
  void run_in(Arena& arena, const Backend& backend);

 private:
  void plan(const Backend& backend);
  void place(Arena& arena);
  void launch(const Backend& backend);
  [[nodiscard]] MaskGradientMap plan_mask_gradient(const Backend& backend) const;
  void reduce_rows(const Backend& backend) const;
  void run_passes(const Backend& backend, const GradientProblem& problem) const;

  GradientProblem problem_;
  bool is_one_pass_ = false;
  SourceCall source_;
  const ConstView* mask_gradient_ = nullptr;
  const ConstView* temperature_gradient_ = nullptr;
  const ConstView* state_gradient_ = nullptr;
  std::optional<Summation> temperature_sum_;
  std::optional<Summation> state_sum_;
  std::optional<MaskGradientMap> mask_;
  std::optional<Summation> mask_sum_;
};

}  // namespace softfuse
