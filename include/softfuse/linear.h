// A linear layer and then softmax, without an array of logits.
#pragma once

#include <cstdint>
#include <optional>

#include "softfuse/export.h"
#include "softfuse/gradients.h"
#include "softfuse/runtime.h"
#include "softfuse/scores.h"
#include "softfuse/topk.h"
#include "softfuse/view.h"

namespace softfuse {

// The logits are x times the transpose of weight, plus bias and residual, and the scores are made
// from them. On CUDA, the size of the workspace also depends on which are aligned to 16 bytes.
struct LinearInputs {
  ConstView x{};                        // (..., features).
  ConstView weight{};                   // (classes, features), of the same type.
  std::optional<ConstView> bias{};      // (classes).
  std::optional<ConstView> residual{};  // Broadcast to (..., classes).
};

struct LinearOptions {
  ScoreOptions score{};
  Dropout dropout{};  // Not for linear_log_softmax.
  bool tf32 = false;  // On CUDA, lets float32 operands be rounded to 10 bits of fraction.
};

struct LinearTopKOptions {
  ScoreOptions score{};
  bool log = false;
  bool renormalize = false;
  bool tf32 = false;
};

// `out` is (..., classes), of any type.
SOFTFUSE_API void linear_softmax(const LinearInputs& inputs, const View& out,
                                 const LinearOptions& options = {}, const Context& context = {});
SOFTFUSE_API void linear_log_softmax(const LinearInputs& inputs, const View& out,
                                     const LinearOptions& options = {},
                                     const Context& context = {});
// As softmax_topk.
SOFTFUSE_API void linear_softmax_topk(const LinearInputs& inputs, std::int64_t k,
                                      const TopKView& out, const LinearTopKOptions& options = {},
                                      const Context& context = {});

// `out` is the forward call's result. Without it, or where it does not determine the gradient, the
// logits are made again in the workspace.
SOFTFUSE_API void linear_softmax_backward(const LinearInputs& inputs,
                                          const std::optional<ConstView>& out,
                                          const ConstView& grad_out, const Gradients& gradients,
                                          const LinearOptions& options = {},
                                          const Context& context = {});
SOFTFUSE_API void linear_log_softmax_backward(const LinearInputs& inputs,
                                              const std::optional<ConstView>& out,
                                              const ConstView& grad_out, const Gradients& gradients,
                                              const LinearOptions& options = {},
                                              const Context& context = {});
// `indices` are those of the forward call.
SOFTFUSE_API void linear_softmax_topk_backward(const LinearInputs& inputs, const ConstView& indices,
                                               const ConstView& grad_values,
                                               const Gradients& gradients,
                                               const LinearTopKOptions& options = {},
                                               const Context& context = {});

}  // namespace softfuse
