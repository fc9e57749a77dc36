// Binds and checks a whole call of a linear loss, before it is cut into tiles.
#pragma once

#include "ops/linear/budget.h"
#include "ops/linear/call.h"

namespace softfuse {

struct Teacher {
  const LinearInputs& inputs;
  ScoreOptions score;
};

// What a loss takes beside its arrays and a plain loss's options.
struct LossSettings {
  std::optional<std::size_t> max_workspace;
  bool tf32;
  const KeptGradients& kept;
  int64_t frozen_features = 0;
  const Teacher* teacher = nullptr;
  bool is_invariant = false;
};

class LinearLossCall {
 public:
  LinearLossCall(std::string_view name, const LinearInputs& inputs, const Loss& loss,
                 const LossSettings& settings, ScoreSource& problem, Targets& targets);

  [[nodiscard]] LossCall& loss() { return loss_call_; }

  // These give the views with their strides, and kept.logits without its padding.
  KeptGradients bind_kept(bool writes);
  Gradients bind_gradients(const Gradients& wanted);

  // After everything is bound, and before the rest.
  Backend& start(const Context& context);
  [[nodiscard]] LinearLoss checked(const Backend& backend);
  [[nodiscard]] Budget budget(Backend& backend) const;

 private:
  void bind_teacher(const Teacher& teacher);
  [[nodiscard]] View unpadded(View kept) const;
  [[nodiscard]] LinearLoss of_model(const Backend& backend, const LinearInputs& inputs,
                                    const ScoreSource& source) const;

  std::string_view name_;
  const LinearInputs& inputs_;
  const Loss& loss_;
  const LossSettings& settings_;
  const ScoreSource& problem_;
  const Targets& targets_;
  Logits logits_;
  SourceCall source_;
  LinearCall layer_;
  LossCall loss_call_;
  std::optional<LinearLoss> teacher_;
};

}  // namespace softfuse
