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

inline constexpr std::int64_t kTotalsPerRow = 8;

// The call has one shard of the classes, which score.piece places among all. Indices count in the
// whole row, and the other arrays are the shard's own. A forward pass takes two calls: kMeasure
// writes nothing but the totals, and kFinish gives the results from those of all shards, merged.
struct Shard {
  enum class Step : std::uint8_t { kMeasure, kFinish };

  Step step = Step::kMeasure;
  View totals{};  // Dense float64, of the rows' shape and then kTotalsPerRow. Not for backward.
  std::size_t reserved =
      0;  // Bytes of a linear loss's max_workspace that the caller's exchange takes.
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
};

struct TokenGradients {
  ConstView logprobs{};
  std::optional<ConstView> entropy{};  // Only if the forward pass computed it.
};

// Along the last axis. `target` and the results have a value for each row; an ignored row's are 0.
SOFTFUSE_API void token_logprobs(const ConstView& logits, const ConstView& target,
                                 const TokenResults& out, const TokenOptions& options = {},
                                 const Context& context = {});
SOFTFUSE_API void token_logprobs_backward(const ConstView& logits, const ConstView& target,
                                          const TokenGradients& grad_out,
                                          const Gradients& gradients, const TokenOptions& options,
                                          const Context& context = {});

}  // namespace softfuse
