// The k most probable entries of each row, along the last axis.
#pragma once

#include <cstdint>

#include "softfuse/export.h"
#include "softfuse/gradients.h"
#include "softfuse/runtime.h"
#include "softfuse/scores.h"
#include "softfuse/view.h"

namespace softfuse {

struct TopKOptions {
  ScoreOptions score{};
  bool log = false;
  bool renormalize = false;  // Probabilities over the chosen k, not over the whole row.
};

// Both have the shape of x, with k as the last size.
struct TopKView {
  View values{};   // Of type reduced_dtype(x.dtype).
  View indices{};  // int64.
};

// Largest score first, ties to the lower index, hidden entries last.
SOFTFUSE_API void softmax_topk(const ConstView& x, std::int64_t k, const TopKView& out,
                               const TopKOptions& options = {}, const Context& context = {});
// `indices` are those of the forward call.
SOFTFUSE_API void softmax_topk_backward(const ConstView& x, const ConstView& indices,
                                        const ConstView& grad_values, const Gradients& gradients,
                                        const TopKOptions& options = {},
                                        const Context& context = {});

}  // namespace softfuse
