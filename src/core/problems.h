// What ops/ hands to a backend: a checked call, with its layout simplified.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/layout.h"
#include "core/scores.h"
#include "core/state.h"

namespace softfuse {

struct StateOperand {
  Operand max{};
  Operand sum{};

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return max.present(); }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE State<Real> read(const Extent& rows, int64_t row) const {
    return State<Real>::from(static_cast<Real>(max.read(rows, row)),
                             static_cast<Real>(sum.read(rows, row)));
  }
};

// Where a finished state goes: to `state` if that is present, and else to `logsumexp`.
template <class Real>
SOFTFUSE_INLINE void write_reduction(const State<Real>& result, const Extent& rows, int64_t row,
                                     const StateOperand& state, const Operand& logsumexp) {
  if (state.present()) {
    state.max.write(rows, row, result.max);
    state.sum.write(rows, row, total(result.sum));
  } else {
    logsumexp.write(rows, row, logsumexp_of(result));
  }
}

// What becomes of a row's state.
enum class Sink : std::uint8_t { kSoftmax, kLogSoftmax, kLogSumExp, kState };

struct RowProblem {
  Sink sink = Sink::kSoftmax;
  bool wide = false;         // Arithmetic in double.
  bool wide_scores = false;  // The score options too; never without `wide`.
  Extent rows{};
  Extent entries{};  // Of one row.
  Operand x{};
  Operand out{};                     // Absent for Sink::kState.
  const std::byte* x_end = nullptr;  // Past x's last byte; wide loads stop short of it.
  Strides x_entries{};
  Strides out_entries{};
  Operand temperature{};
  StateOperand state{};  // Written by Sink::kState; for the other sinks, the state to normalise by.
  Scorer<float> narrow_scorer{};
  Scorer<double> wide_scorer{};

  // The softmax of a dense matrix that has no data: enough to ask which kernel it would get.
  static RowProblem dense(DType dtype, int64_t rows, int64_t length) {
    const Operand matrix{.dtype = dtype, .strides = {{length}}};
    return {.wide = dtype == DType::kFloat64,
            .wide_scores = dtype == DType::kFloat64,
            .rows = {.count = rows, .size = {rows}},
            .entries = {.count = length, .size = {length}},
            .x = matrix,
            .out = matrix,
            .x_entries = {{1}},
            .out_entries = {{1}}};
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t length() const { return entries.count; }
  [[nodiscard]] SOFTFUSE_INLINE bool logs() const { return sink == Sink::kLogSoftmax; }
  [[nodiscard]] SOFTFUSE_INLINE bool reduces() const {
    return sink == Sink::kLogSumExp || sink == Sink::kState;
  }
  [[nodiscard]] SOFTFUSE_INLINE bool state_given() const { return !reduces() && state.present(); }
  [[nodiscard]] SOFTFUSE_INLINE bool has_score_options() const {
    return temperature.present() || (wide_scores ? wide_scorer.changes() : narrow_scorer.changes());
  }
  // No score options, no change of type, and evenly spaced entries.
  [[nodiscard]] bool is_plain() const {
    return !has_score_options() && entries.rank == 1 && (reduces() || out.dtype == x.dtype);
  }
  [[nodiscard]] bool has_unit_stride() const {
    return entries.rank == 1 && x_entries.step[0] == 1 && (reduces() || out_entries.step[0] == 1);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Scorer<Real> scorer(int64_t row) const {
    Scorer<Real> result;
    if constexpr (std::is_same_v<Real, double>) {
      result = wide_scorer;
    } else {
      result = narrow_scorer;
    }
    if (temperature.present()) result.cooling = Cooling<Real>::by(temperature.read(rows, row));
    return result;
  }

  // Turns at most kMost raw values of a row into scores, through `apply(scorer, values, count)`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <int kMost, class Real, class Apply>
  SOFTFUSE_INLINE void score(int64_t row, Real* values, int count, const Apply& apply) const {
    if constexpr (std::is_same_v<Real, double>) {
      if (!wide_scores) {
        float narrow[kMost];
        SOFTFUSE_UNROLL
        for (int i = 0; i < count; ++i) narrow[i] = static_cast<float>(values[i]);
        apply(scorer<float>(row), narrow, count);
        SOFTFUSE_UNROLL
        for (int i = 0; i < count; ++i) values[i] = narrow[i];
        return;
      }
    }
    apply(scorer<Real>(row), values, count);
  }

  template <class Real>
  SOFTFUSE_INLINE void write_result(int64_t row, const State<Real>& result) const {
    write_reduction(result, rows, row, state, out);
  }
};

// Merges two arrays of states, position by position. An absent `second` is the empty state.
struct MergeProblem {
  Extent rows{};
  StateOperand first{};
  StateOperand second{};
  StateOperand merged{};
  Operand logsumexp{};  // Written when `merged` is absent.

  SOFTFUSE_INLINE void solve(int64_t row) const {
    const auto other = second.present() ? second.read<double>(rows, row) : State<double>::empty();
    write_reduction(merge(first.read<double>(rows, row), other), rows, row, merged, logsumexp);
  }
};

}  // namespace softfuse
