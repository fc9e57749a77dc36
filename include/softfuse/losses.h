// Losses and log-probabilities of targets, without an array of probabilities.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "softfuse/export.h"
#include "softfuse/gradients.h"
#include "softfuse/runtime.h"
#include "softfuse/scores.h"
#include "softfuse/view.h"

namespace softfuse {

enum class Reduction : std::uint8_t { kNone, kSum, kMean };

inline constexpr std::int64_t kSavedPerRow = 4;

// What a forward pass keeps for its backward pass, in the type of its result.
struct SavedLoss {
  View rows{};         // The shape of the logits without the classes, and then kSavedPerRow.
  View denominator{};  // 0-d. Only a mean uses it.
};

inline constexpr std::int64_t kTotalsPerRow = 11;

// The call has one shard of the classes, which score.piece places among all. Indices count in the
// whole row, and the other arrays are the shard's own. A forward pass takes two calls: kMeasure
// writes nothing but the totals, and kFinish gives the results from those of all shards, merged.
// A divergence has kCompare between those, which reads the merged totals and overwrites them.
struct Shard {
  enum class Step : std::uint8_t { kMeasure, kFinish, kCompare };

  Step step = Step::kMeasure;
  // Dense float64, of the targets' shape and then kTotalsPerRow. A divergence's has the shape
  // (2, rows..., kTotalsPerRow). Not for backward.
  View totals{};
  // Bytes of a linear loss's max_workspace that the caller's exchange takes.
  std::size_t reserved = 0;
};

// `totals` is (shards, ..., kTotalsPerRow), and `merged` lacks its first axis. Both are dense.
SOFTFUSE_API void merge_loss_totals(const ConstView& totals, const View& merged,
                                    const Context& context = {});

struct CrossEntropyOptions {
  std::optional<std::int64_t> dim{};  // The classes' axis: the last, but required above rank 2.
  ScoreOptions score{};
  std::optional<ConstView> class_weight{};
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  double label_smoothing = 0;  // Spread over the visible classes.
  double z_loss = 0;           // Times logsumexp squared, for each counted row.
  // Written by the forward pass if set; the backward pass needs it.
  std::optional<SavedLoss> saved{};
  std::optional<Shard> shard{};
};

// `target` holds an index for each row, or class probabilities in the shape of `logits`. `out` has
// the type reduced_dtype(logits.dtype); it is 0-d, or has a loss for each row.
SOFTFUSE_API void cross_entropy(const ConstView& logits, const ConstView& target, const View& out,
                                const CrossEntropyOptions& options = {},
                                const Context& context = {});
SOFTFUSE_API void cross_entropy_backward(const ConstView& logits, const ConstView& target,
                                         const ConstView& grad_out, const Gradients& gradients,
                                         const CrossEntropyOptions& options,
                                         const Context& context = {});

struct TokenOptions {
  ScoreOptions score{};
  std::int64_t ignore_index = -100;
  std::optional<SavedLoss> saved{};
  std::optional<Shard> shard{};
};

struct TokenResults {
  View logprobs{};
  std::optional<View> entropy{};  // In nats.
  // Int64: the first largest entry. -1 in a row that is ignored, is empty or has a NaN.
  std::optional<View> predictions{};
};

struct TokenGradients {
  ConstView logprobs{};
  std::optional<ConstView> entropy{};  // Only if the forward pass computed it.
};

// Along the last axis. `target` has an index for each row, or several along one more axis, and
// `out.logprobs` has its shape. An ignored target gives 0, as does the entropy of a row of them.
SOFTFUSE_API void token_logprobs(const ConstView& logits, const ConstView& target,
                                 const TokenResults& out, const TokenOptions& options = {},
                                 const Context& context = {});
SOFTFUSE_API void token_logprobs_backward(const ConstView& logits, const ConstView& target,
                                          const TokenGradients& grad_out,
                                          const Gradients& gradients, const TokenOptions& options,
                                          const Context& context = {});

struct DivergenceOptions {
  ScoreOptions score{};  // Of both models.
  // 0 gives KL(teacher || student), and 1 KL(student || teacher). Between them it is
  // beta KL(teacher || m) + (1 - beta) KL(student || m), for m = beta teacher + (1 - beta) student.
  double beta = 0;
  std::optional<ConstView> counted{};  // Per-row booleans. The other rows are not read, and give 0.
  Reduction reduction = Reduction::kMean;
  std::optional<SavedLoss> saved{};  // With 2 * kSavedPerRow for each row. A shard needs it.
  std::optional<Shard> shard{};
};

// Between the softmaxes of two arrays of logits, along their last axis. `out` is as in
// cross_entropy. Only the student has a gradient, `gradients.x`.
SOFTFUSE_API void divergence(const ConstView& student, const ConstView& teacher, const View& out,
                             const DivergenceOptions& options = {}, const Context& context = {});
SOFTFUSE_API void divergence_backward(const ConstView& student, const ConstView& teacher,
                                      const ConstView& grad_out, const Gradients& gradients,
                                      const DivergenceOptions& options,
                                      const Context& context = {});

}  // namespace softfuse
