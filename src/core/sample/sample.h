// The problem that the sampling operations share, and each row's filters and random numbers.
#pragma once

#include "core/topk/ranked.h"

namespace softfuse {

// The same number for all rows, or an array.
template <class Number>
struct RowNumber {
  Number number{};
  Operand array{};

  [[nodiscard]] SOFTFUSE_INLINE Number of(const Extent& rows, int64_t row) const {
    if (!array.present()) return number;
    if constexpr (std::is_integral_v<Number>) {
      return array.integer_at(array.offset(rows, row));
    } else {
      return array.read(rows, row);
    }
  }
  // Whether some row may have another.
  [[nodiscard]] bool may_differ_from(Number value) const {
    return array.present() || number != value;
  }
};

struct RowFilters {
  int64_t top_k;  // 0 if it is off.
  double top_p;
  double min_p;
  bool joint;
  bool is_greedy;

  [[nodiscard]] SOFTFUSE_INLINE bool are_valid() const {
    return top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
  }
};

// A token's random numbers are blocks of Philox4x32-10, whose key is the seed and whose counter is
// (position, row + 2^56 * use). The row is 0 if it has a seed of its own.
struct RowStream {
  // The first uses are candidates.
  static constexpr int kCandidates = 16;
  enum Use : std::uint8_t { kAmongKept = kCandidates, kAcceptance, kCorrection };

  std::uint64_t seed;
  std::uint64_t position;
  std::uint64_t row;

  [[nodiscard]] SOFTFUSE_INLINE Draws draws(int use) const {
    return Draws::philox(seed, position, row + (static_cast<std::uint64_t>(use) << 56U));
  }
};

// From 0 to just under 1.
SOFTFUSE_INLINE double random_share(std::uint64_t bits) {
  return static_cast<double>(bits >> 11U) * 0x1p-53;
}

// Its k, values and indices are those of the likeliest entries, if they are wanted.
struct SampleProblem : RankedProblem {
  RowNumber<int64_t> top_k{};
  RowNumber<double> top_p{.number = 1};
  RowNumber<double> min_p{};
  bool joint = false;
  bool is_greedy = false;  // Every row.

  RowNumber<int64_t> seed{};
  RowNumber<int64_t> position{};
  Strides stream{};  // Gives a row's index among those that share its seed...
  Strides step{};    // ...and this what to add to its position.

  Operand tokens{};
  // If present, the tokens that the entries stand for. They are then the best of masking.total.
  Matrix names{};

  [[nodiscard]] SOFTFUSE_INLINE bool is_on(int64_t count) const {
    return count > 0 && count < masking.total;
  }
  [[nodiscard]] bool may_filter() const {
    return !is_greedy && (top_k.array.present() || is_on(top_k.number) ||
                          top_p.may_differ_from(1) || min_p.may_differ_from(0));
  }

  [[nodiscard]] SOFTFUSE_INLINE bool is_row_greedy(int64_t row) const {
    return is_greedy || has_zero_temperature(row);
  }

  [[nodiscard]] SOFTFUSE_INLINE RowFilters filters_of(int64_t row) const {
    const int64_t count = top_k.of(rows, row);
    return {.top_k = is_on(count) ? count : 0,
            .top_p = top_p.of(rows, row),
            .min_p = min_p.of(rows, row),
            .joint = joint,
            .is_greedy = is_row_greedy(row)};
  }

  [[nodiscard]] SOFTFUSE_INLINE RowStream stream_of(int64_t row) const {
    const auto bits = [](int64_t number) { return static_cast<std::uint64_t>(number); };
    return {.seed = bits(seed.of(rows, row)),
            .position = bits(position.of(rows, row)) + bits(offset_of(rows, step, row)),
            .row = bits(offset_of(rows, stream, row))};
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t& token_of(int64_t row) const {
    return *tokens.at<int64_t>(rows, row);
  }
  SOFTFUSE_INLINE void write_token(int64_t row, int64_t index) const {
    if (index >= 0 && names.present()) index = names.at<int64_t>(rows, row)[index];
    token_of(row) = index;
  }
};

}  // namespace softfuse
