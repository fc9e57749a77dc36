// How a raw value x becomes the score whose softmax is taken, and dropout.
#pragma once

#include <concepts>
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

// How many keys a query sees before and after its diagonal. A side that is not set is open.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};

  [[nodiscard]] bool is_set() const { return left || right; }
};

// The entries begin at `start` in a row of `total`, in which lengths, causal, window and dropout
// count. By default they are the whole row.
struct Piece {
  std::int64_t start = 0;
  std::optional<std::int64_t> total{};
};

// A number that is 1 unless it is set. Attention has another default, and must know which.
class Scale {
 public:
  Scale() = default;
  Scale(double value) : value_(value) {}
  operator double() const { return value_.value_or(1); }

  [[nodiscard]] bool is_set() const { return value_.has_value(); }

 private:
  std::optional<double> value_;
};

// A number, by default 1, or an array. A plain variant would refuse an integer as narrowing.
struct NumberOrArray : std::variant<double, ConstView> {
  using variant::variant;
  NumberOrArray() : variant(1.0) {}
  NumberOrArray(std::integral auto number) : variant(static_cast<double>(number)) {}
};

using Temperature = NumberOrArray;  // Its array is per-row.

// In order: s = x * scale; s = softcap * tanh(s / softcap); s = s + mask; s = s / temperature; and
// hidden entries become -inf. -inf stays -inf, and a finite value stays finite.
// A per-row array is 0-d, or has one axis of size 1 or full size for each row axis.
struct ScoreOptions {
  Scale scale{};                    // Any finite number.
  std::optional<double> softcap{};  // Positive.
  Temperature temperature{};        // Positive.
  // Broadcast to x from the last axis. A boolean keeps where true; a floating-point one is added,
  // and hides where it is -inf.
  std::optional<ConstView> mask{};
  std::optional<ConstView> lengths{};  // Per-row integers: a row keeps its first so many entries.
  Causal causal = Causal::kNone;
  Window window{};
  Piece piece{};
};

// Nothing, an integer, or an integer array of one element on the call's device.
struct Seed : std::variant<std::monostate, std::uint64_t, ConstView> {
  using variant::variant;
  Seed() = default;
  Seed(std::signed_integral auto number) : variant(static_cast<std::uint64_t>(number)) {}
};

// Zeroes probabilities, and scales the rest by 1 / (1 - rate). Which ones follows from the seed and
// the entry's position alone.
struct Dropout {
  double rate = 0;
  Seed seed{};  // Needed unless the rate is 0.
};

}  // namespace softfuse
