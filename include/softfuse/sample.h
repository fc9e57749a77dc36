// Drawing a token from each row, along the last axis, and the filters that come before the draw.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "softfuse/export.h"
#include "softfuse/gradients.h"
#include "softfuse/linear.h"
#include "softfuse/runtime.h"
#include "softfuse/scores.h"
#include "softfuse/topk.h"
#include "softfuse/view.h"

namespace softfuse {

// A number or a per-row array.
template <class Number>
struct PerRow : std::variant<Number, ConstView> {
  using Variant = std::variant<Number, ConstView>;
  PerRow(Number number) : Variant(number) {}
  PerRow(const ConstView& array) : Variant(array) {}
  PerRow(const View& array) : Variant(ConstView(array)) {}
};

// In order: `allowed`, the score options, min-p, top-k, top-p. Entries rank as in softmax_topk.
// In these operations a temperature may be 0, which keeps only the first largest entry.
struct Filters {
  PerRow<std::int64_t> top_k = 0;  // Exactly so many. Off unless it is from 1 to the length less 1.
  PerRow<double> top_p = 1;        // The fewest entries whose mass reaches this, and at least one.
  PerRow<double> min_p = 0;        // Those at least this many times as likely as the likeliest.
  bool joint = false;              // Top-p sees the whole row, and not what the others have left.
  // int32 (..., ceil(classes / 32)), broadcast to the rows. Bit j % 32 of word j / 32 keeps entry
  // j.
  std::optional<ConstView> allowed{};
};

struct SampleOptions {
  ScoreOptions score{};
  Filters filters{};
  // An array is per-row here. Rows that share a seed by broadcasting each get their own stream.
  Seed seed{};
  PerRow<std::int64_t> position = 0;  // In the stream: one draw for each.
  bool tf32 = false;                  // For linear_sample.
  bool batch_invariant = false;       // For it too: a row's logits have the same bits in any batch.
};

// The distribution that a token's log-probability and rank are from.
enum class Logprobs : std::uint8_t {
  kRaw,     // After `allowed`, and before the score options.
  kScores,  // Before the filters. A temperature of 0 counts as 1.
  kFiltered
};

// Both arrays have the shape of the tokens. A token of -1 gets NaN and 0.
struct LogprobsView {
  Logprobs of = Logprobs::kRaw;
  View values{};                  // Of type reduced_dtype(x.dtype).
  View ranks{};                   // int64: how many entries are at least as likely.
  std::optional<TopKView> top{};  // The likeliest entries, as many as its last size.
};

struct SampleView {
  // int64, in the shape of x without its last axis. -1 for a row with a NaN or nothing to draw.
  View tokens{};
  std::optional<LogprobsView> logprobs{};
};

SOFTFUSE_API void sample(const ConstView& x, const SampleView& out,
                         const SampleOptions& options = {}, const Context& context = {});
// From the logits of a layer that has no residual.
SOFTFUSE_API void linear_sample(const LinearInputs& inputs, const SampleView& out,
                                const SampleOptions& options = {}, const Context& context = {});

struct FilteredSoftmaxOptions {
  ScoreOptions score{};
  Filters filters{};
  bool log = false;
};

// The distribution that sample draws from. `out` has the shape of x, and any type.
SOFTFUSE_API void filtered_softmax(const ConstView& x, const View& out,
                                   const FilteredSoftmaxOptions& options = {},
                                   const Context& context = {});
// Which entries the filters keep counts as a constant.
SOFTFUSE_API void filtered_softmax_backward(const ConstView& x, const ConstView& grad_out,
                                            const Gradients& gradients,
                                            const FilteredSoftmaxOptions& options = {},
                                            const Context& context = {});

struct DraftInputs {
  ConstView x{};      // (batch, n + 1, classes).
  ConstView draft{};  // Integers (batch, n), padded with -1.
  // (batch, n, classes): what each draft was drawn from. Without it, drafts count as certain.
  std::optional<ConstView> draft_probs{};
};

// Both are int64.
struct VerifiedView {
  View tokens{};  // (batch, n + 1): the accepted drafts, one more token, and then -1.
  View counts{};  // (batch): how many of those are not -1.
};

// Speculative decoding. The tokens have the distribution of sample. Per-row arrays are (batch), and
// `position` is that of the first draft.
SOFTFUSE_API void verify_draft(const DraftInputs& inputs, const VerifiedView& out,
                               const SampleOptions& options = {}, const Context& context = {});

}  // namespace softfuse
