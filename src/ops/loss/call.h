// The part of a call that the losses share, whether their logits are in memory or from a layer.
#pragma once

#include <optional>

#include "core/loss/loss.h"
#include "core/softmax/gradient.h"
#include "ops/common/source_call.h"
#include "ops/common/sums.h"
#include "softfuse/losses.h"

namespace softfuse {

// The arguments of any loss, but its logits. To this, log-probabilities are unreduced losses.
struct Loss {
  std::optional<ConstView> target;  // A divergence has none.
  CrossEntropyOptions options;
  bool tokens = false;
  std::optional<ConstView> counted{};
  double beta = 0;
  int64_t models = 1;  // Whose rows are saved, and exchanged by shards.

  static Loss of(const ConstView& target, const TokenOptions& options);
  static Loss of(const DivergenceOptions& options);

  // Of a divergence that has been checked: the loss whose rows are one model's.
  [[nodiscard]] Loss of_student() const;
  [[nodiscard]] Loss of_teacher() const;

  [[nodiscard]] Forward forward() const {
    return tokens ? Forward::kTokenLogProbs : Forward::kCrossEntropy;
  }
  [[nodiscard]] bool is_mean() const { return options.reduction == Reduction::kMean; }
  [[nodiscard]] bool is_reduced() const { return options.reduction != Reduction::kNone; }
  [[nodiscard]] bool is_at(Shard::Step step) const {
    return options.shard && options.shard->step == step;
  }
};

// Without either, the sum of the losses is differentiated.
struct LossUpstream {
  std::optional<ConstView> out{};
  std::optional<ConstView> entropy{};
};

// The totals of a dense array whose last axis has kTotalsPerRow.
RowTotals* totals_in(const Checks& checks, std::string_view name, const ConstView& checked,
                     Dims shape);

class LossCall {
 public:
  LossCall(SourceCall& call, Targets& targets, const Loss& loss, Kind of_target);

  // One of these, after every other input.
  void bind_results(LossProblem& problem, const TokenResults& out);
  void bind_out(LossOutput& problem, const View& out);
  void bind_saved();
  void bind_upstream(GradientProblem& problem, const LossUpstream& upstream);
  // Gives the denominator.
  Operand bind_upstream(Operand& operand, const std::optional<ConstView>& upstream);

  // Of the rows' losses; null if this call has none to add up.
  [[nodiscard]] Summation* sum() { return sum_ ? &*sum_ : nullptr; }

  // In place of the source's. On CUDA, an index out of range makes its row NaN instead.
  Backend& start(const Context& context);

 private:
  void bind_target(const ConstView& target);
  void bind_divergence();
  void bind_options();
  Progress bind_shard(const Shard& shard);
  Operand bind_saved(const SavedLoss& saved, bool writes, bool with_denominator);
  int64_t bind_first_column(Operand& operand, ConstView checked);
  [[nodiscard]] bool has_several_targets() const {
    return loss_.tokens && target_ != nullptr && target_->shape.size() == call_.x().shape.size();
  }
  [[nodiscard]] int64_t own_classes() const { return call_.x().shape[axis_]; }

  SourceCall& call_;
  const Checks& checks_;
  Targets& targets_;
  const Loss& loss_;
  const ConstView* target_ = nullptr;
  std::size_t axis_ = 0;
  std::optional<Summation> sum_;
};

}  // namespace softfuse
