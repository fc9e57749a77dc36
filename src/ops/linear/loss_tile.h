// A linear loss, and one tile of its logits: measured into totals, and turned into their gradient.
#pragma once

#include "core/linear/loss.h"
#include "ops/linear/logit_tiles.h"
#include "ops/loss/call.h"
#include "softfuse/linear_losses.h"

namespace softfuse {

// A call whose arguments have been checked.
struct LinearLoss {
  std::string_view name;
  const LinearInputs& inputs;
  const Loss& loss;
  Dims shape;  // Of the logits.
  bool tf32;
  Piece piece;          // As the score options count classes...
  int64_t first_class;  // ...and as the targets do.
  int64_t classes;
  int64_t frozen_features;
  bool is_masked;
  bool is_wide;     // The logits are made in float64.
  bool is_fusable;  // As far as its type and options decide.

  [[nodiscard]] DType dtype() const { return inputs.x.dtype; }
  [[nodiscard]] Device device() const { return inputs.x.device; }

  // Of x or the weight, or a gradient of theirs. Loops get only that part of the weight's.
  template <class AnyView>
  [[nodiscard]] AnyView trained(const AnyView& array) const {
    return columns_of(array, {frozen_features, inputs.weight.shape[1]});
  }
  [[nodiscard]] std::optional<View> trained(const std::optional<View>& array) const {
    return array ? std::optional(trained(*array)) : std::nullopt;
  }
};

// Where a tile's gradients go. Each is overwritten.
struct TileGradients {
  View logits;  // In the type of x, with padded and aligned rows.
  std::optional<View> mask{};
  std::optional<View> temperature{};
};

// Its steps are for Backend::perform(), and what they take from the arena is its own.
class LossTile {
 public:
  // `x` has the box's rows. A gradient is needed only if differentiate() is to be called.
  LossTile(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& box,
           const MatrixView& x, const TileGradients* gradients);

  // `sum` has the terms of all rows, if the loss is reduced. The totals are the box's own.
  void measure(const TokenResults& out, const Progress& progress, const Summation* sum);

  // After measure(), that has left all that is needed. With `shrink`, the gradients are written
  // times its inverse.
  void differentiate(const LossUpstream& upstream, Factor* shrink);

 private:
  [[nodiscard]] std::optional<TileOrigin> origin() const;
  void place_targets(Targets& targets) const;
  [[nodiscard]] bool fuses(const ScoreSource& source, const Targets& targets) const;
  void make_logits(ScoreSource& source);
  void measure_fused(LossProblem& problem);
  void stretch(GradientProblem& problem, Factor* shrink);

  const Backend& backend_;
  Arena& arena_;
  const Arena::Loan loan_;
  const LinearLoss& call_;
  const Box& box_;
  const TileGradients* gradients_;
  Loss loss_;
  Logits factors_;
  View logits_;
  bool shares_memory_;  // The logits lie where their gradient will.
  bool has_logits_ = false;
  LossChunks left_;
};

}  // namespace softfuse
