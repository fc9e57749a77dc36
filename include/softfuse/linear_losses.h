// A linear layer and then a loss, in bounded memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "softfuse/export.h"
#include "softfuse/linear.h"
#include "softfuse/losses.h"

namespace softfuse {

// A call that cannot run within this, and has no max_workspace, gets it on top of what it needs.
constexpr std::size_t default_max_workspace(Device device) {
  return device.kind == Device::Kind::kCuda ? std::size_t{3} << 30U : std::size_t{128} << 20U;
}

// Gradients of the sum of the losses, for a mean or a sum. The forward pass writes those that are
// set. A backward pass that finds what it needs here only scales or multiplies them, and so spares
// the product that would make the logits again.
struct KeptGradients {
  // Dense, in the type of x but not float16. Its rows are padded to start at multiples of 16 bytes,
  // or best of 128. It serves the gradients of x, the weight and the bias.
  std::optional<View> logits{};
  std::optional<View> x{};  // In float16, these three may underflow.
  std::optional<View> weight{};
  std::optional<View> bias{};
};

struct LinearCrossEntropyOptions {
  CrossEntropyOptions loss{};  // Without a `dim`.
  // In bytes, for the workspace, `loss.saved` and `kept` together. Too few are refused.
  std::optional<std::size_t> max_workspace{};
  bool tf32 = false;
  KeptGradients kept{};  // With `loss.saved`, and not for a shard.
  // So many first columns of the weight get a gradient of 0, which takes no product.
  std::int64_t frozen_features = 0;
};

struct LinearTokenOptions {
  TokenOptions tokens{};
  std::optional<std::size_t> max_workspace{};
  bool tf32 = false;
};

// As cross_entropy and token_logprobs of the logits, with an index for each row and no residual. A
// shard's gradients of x and of the temperature are its terms of their sums over all shards.
SOFTFUSE_API void linear_cross_entropy(const LinearInputs& inputs, const ConstView& target,
                                       const View& out,
                                       const LinearCrossEntropyOptions& options = {},
                                       const Context& context = {});
SOFTFUSE_API void linear_cross_entropy_backward(const LinearInputs& inputs, const ConstView& target,
                                                const ConstView& grad_out,
                                                const Gradients& gradients,
                                                const LinearCrossEntropyOptions& options,
                                                const Context& context = {});

SOFTFUSE_API void linear_token_logprobs(const LinearInputs& inputs, const ConstView& target,
                                        const TokenResults& out,
                                        const LinearTokenOptions& options = {},
                                        const Context& context = {});
SOFTFUSE_API void linear_token_logprobs_backward(
    const LinearInputs& inputs, const ConstView& target, const TokenGradients& grad_out,
    const Gradients& gradients, const LinearTokenOptions& options, const Context& context = {});

}  // namespace softfuse
