// How a raw value x becomes the score whose softmax is taken, and dropout.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "softfuse/view.h"

namespace softfuse {

// Which keys j a query i sees, over the last two axes. The rows must lie along the last.
enum class Causal : std::uint8_t {
  kNone,
  kSquare,      // j <= i, where there are as many queries as keys; otherwise an error.
  kUpperLeft,   // j <= i.
  kLowerRight,  // j <= i + n - queries, where n is the row's `lengths`, or the number of keys.
};

// How many keys a query sees before and after its diagonal. Nothing leaves a side open.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
};

// The entries begin at `start` in a row of `total`, in which lengths, causal, window and dropout
// count.
struct Piece {
  std::int64_t start = 0;
  std::int64_t total = 0;
};

// In order: s = x * scale; s = softcap * tanh(s / softcap); s = s + mask; s = s / temperature; and
// hidden entries become -inf. -inf stays -inf, and a finite value that overflows saturates.
// A per-row array is 0-d, or has one axis of size 1 or full size for each row axis.
struct ScoreOptions {
  double scale = 1.0;                                 // Any finite number.
  std::optional<double> softcap{};                    // Positive.
  std::variant<double, ConstView> temperature = 1.0;  // Positive; a number or a per-row array.
  // Broadcast to x from the last axis. A boolean keeps where true; a floating-point one is added,
  // and hides where it is -inf.
  std::optional<ConstView> mask{};
  std::optional<ConstView> lengths{};  // Per-row integers: a row keeps its first so many entries.
  Causal causal = Causal::kNone;
  std::optional<Window> window{};
  std::optional<Piece> piece{};
};

// Zeroes probabilities, and scales the rest by 1 / (1 - rate). Which ones follows from the seed and
// the entry's position alone.
struct Dropout {
  double rate = 0;
  // Needed unless the rate is 0: a number, or an integer array of one element on the call's device.
  std::variant<std::monostate, std::uint64_t, ConstView> seed{};
};

}  // namespace softfuse
