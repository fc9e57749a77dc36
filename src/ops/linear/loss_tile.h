// One tile of a linear loss's logits: measured into totals, and turned into their gradient.
#pragma once

#include "core/linear/loss.h"
#include "ops/linear/checked_loss.h"
#include "ops/loss/comparison.h"

namespace softfuse {

// Where a tile's gradients go. Each is overwritten.
struct TileGradients {
  View logits;  // In the type of the weight, with padded and aligned rows.
  std::optional<View> mask{};
  std::optional<View> temperature{};
};

// Its steps are for Backend::perform(), and what they take from the arena is its own.
class LossTile {
 public:
  // `x` has the box's rows, unless nothing is left to measure. A gradient is needed only if
  // differentiate() is to be called.
  LossTile(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& box,
           const MatrixView& x, const TileGradients* gradients);

  // `sum` has the terms of all rows, if the loss is reduced. The totals are the box's own.
  void measure(const TokenResults& out, const Progress& progress, const Summation* sum);

  // After measure(), that has left all that is needed. With `shrink`, the gradients are written
  // times its inverse.
  void differentiate(const LossUpstream& upstream, Factor* shrink);

 private:
  friend class DivergenceTile;

  // A model's logits, or what stands for them. It saves the states first, if it has whole rows.
  Comparison::Model as_model(bool measures_states);

  [[nodiscard]] TileOrigin origin() const;
  [[nodiscard]] View as_argument(const View& scratch) const;
  void place(ScoreSource& source, Targets& targets) const;
  [[nodiscard]] bool fuses(const ScoreSource& source, const Targets& targets) const;
  void make_logits(ScoreSource& source);
  void measure_fused(LossProblem& problem);
  template <class Problem>
  void stretch(Problem& problem, Factor* shrink);

  const Backend& backend_;
  Arena& arena_;
  const Arena::Loan loan_;
  const LinearLoss& call_;
  const Box& box_;
  const Box arguments_;
  const TileGradients* gradients_;
  Loss loss_;
  Logits factors_;
  View logits_;
  bool shares_memory_;  // The logits lie where their gradient will.
  bool has_logits_ = false;
  bool keeps_logs_ = false;
  LossChunks left_;
};

// The same for a divergence, as a tile of each model.
class DivergenceTile {
 public:
  DivergenceTile(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& box,
                 const MatrixView& x, const TileGradients* gradients);

  // The models' states have to be saved already, unless it has whole rows.
  void measure(const TokenResults& out, const Progress& progress, const Summation* sum);
  void differentiate(const LossUpstream& upstream, Factor* shrink);

 private:
  LossTile student_;
  LossTile teacher_;
};

}  // namespace softfuse
