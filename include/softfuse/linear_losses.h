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
  // Dense, in the type of the weight but not float16. Its rows are padded to start at multiples of
  // 16 bytes, or best of 128. It serves the gradients of x, the weight and the bias. Only the
  // backward pass can read it, as its rows may be reordered and scaled.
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
  bool batch_invariant = false;  // A row's results have the same bits in any batch.
};

struct LinearDivergenceOptions {
  DivergenceOptions loss{};  // Its scale and softcap are the student's alone.
  Scale teacher_scale{};
  std::optional<double> teacher_softcap{};
  std::optional<std::size_t> max_workspace{};
  bool tf32 = false;
  KeptGradients kept{};
};

// As the losses of the logits, with indices for targets and no residual. A 16-bit x may meet a
// float32 weight, and is then widened. A shard's gradients of x and of the temperature are its
// terms of their sums over all shards.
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

// The models have the same rows and classes, and may differ in their features.
SOFTFUSE_API void linear_divergence(const LinearInputs& student, const LinearInputs& teacher,
                                    const View& out, const LinearDivergenceOptions& options = {},
                                    const Context& context = {});
SOFTFUSE_API void linear_divergence_backward(const LinearInputs& student,
                                             const LinearInputs& teacher, const ConstView& grad_out,
                                             const Gradients& gradients,
                                             const LinearDivergenceOptions& options,
                                             const Context& context = {});

}  // namespace softfuse
