// What a backward pass writes.
#pragma once

#include <optional>

#include "softfuse/view.h"

namespace softfuse {

// Each one that is set is overwritten. It has the shape of its argument, any floating-point type,
// and memory of its own. Where the argument was broadcast, its gradient is summed in a fixed order.
struct Gradients {
  std::optional<View> x{};
  std::optional<View> mask{};         // A floating-point one.
  std::optional<View> temperature{};  // An array.
  std::optional<View> state_sum{};    // Of SoftmaxOptions::state.
  std::optional<View> target{};       // The class probabilities of cross_entropy.
  std::optional<View> v{};            // The values of softmax_matmul.
  std::optional<View> weight{};       // These three are of the linear operations.
  std::optional<View> bias{};
  std::optional<View> residual{};
};

}  // namespace softfuse
