// How a raw value x becomes the score whose softmax is taken.
#pragma once

#include <optional>
#include <variant>

#include "softfuse/view.h"

namespace softfuse {

// In order: s = x * scale; s = softcap * tanh(s / softcap); s = s / temperature.
// -inf stays -inf, and a finite value that overflows saturates.
struct ScoreOptions {
  double scale = 1.0;               // Any finite number.
  std::optional<double> softcap{};  // Positive.
  // A positive number, or a per-row array: 0-d, or one axis of size 1 or full size per row axis.
  std::variant<double, ConstView> temperature = 1.0;
};

}  // namespace softfuse
