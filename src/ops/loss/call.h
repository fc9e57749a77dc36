// The part of a call that the losses share, whether their logits are in memory or from a layer.
#pragma once

#include <optional>

#include "core/loss/loss.h"
#include "core/softmax/gradient.h"
#include "ops/common/source_call.h"
#include "ops/common/sums.h"
#include "softfuse/losses.h"

namespace softfuse {

// The arguments of either loss, but its logits. To this, log-probabilities are unreduced losses.
struct Loss {
  ConstView target;
  CrossEntropyOptions options;
  bool tokens = false;

  static Loss of(const ConstView& target, const TokenOptions& options);

  [[nodiscard]] Forward forward() const {
    return tokens ? Forward::kTokenLogProbs : Forward::kCrossEntropy;
  }
  [[nodiscard]] bool is_mean() const { return options.reduction == Reduction::kMean; }
  [[nodiscard]] bool is_reduced() const { return options.reduction != Reduction::kNone; }
};

// Without either, the sum of the losses is differentiated.
struct LossUpstream {
  std::optional<ConstView> out{};
  std::optional<ConstView> entropy{};
};

// The totals of a dense array whose last axis has kTotalsPerRow.
LossTotals* totals_in(const Checks& checks, std::string_view name, const ConstView& checked,
                      Dims shape);

class LossCall {
 public:
  LossCall(SourceCall& call, Targets& targets, const Loss& loss, Kind of_target);

  // One of these, after every other input.
  void bind_results(LossProblem& problem, const TokenResults& out);
  void bind_upstream(GradientProblem& problem, const LossUpstream& upstream);

  // Of the rows' losses; null if this call has none to add up.
  [[nodiscard]] Summation* sum() { return sum_ ? &*sum_ : nullptr; }

  // In place of the source's. On CUDA, an index out of range makes its row NaN instead.
  Backend& start(const Context& context);

 private:
  void bind_target();
  void bind_options();
  Operand bind_saved(const SavedLoss& saved, bool writes, bool with_denominator);
  [[nodiscard]] int64_t own_classes() const { return call_.x().shape[axis_]; }

  SourceCall& call_;
  const Checks& checks_;
  Targets& targets_;
  const Loss& loss_;
  const ConstView& target_;
  std::size_t axis_ = 0;
  std::optional<Summation> sum_;
};

// Has a problem's rows, the first of which is `first_row` of all, leave their terms for a sum.
void direct_terms(LossProblem& problem, const Summation* sum, int64_t first_row = 0);

// Gives a problem its chunks, for a row reduction that measures them.
void place_chunks(const Backend& backend, Arena& arena, LossProblem& problem);

}  // namespace softfuse
