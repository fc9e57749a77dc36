// What ops/ hands to a backend for the row operations: a checked call, with its layout simplified.
#pragma once

#include <cstdint>

#include "core/source.h"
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

// A finished state goes to those of `state` and `logsumexp` that are present.
template <class Real>
SOFTFUSE_INLINE void write_reduction(const State<Real>& result, const Extent& rows, int64_t row,
                                     const StateOperand& state, const Operand& logsumexp) {
  if (state.present()) {
    state.max.write(rows, row, result.max);
    state.sum.write(rows, row, total(result.sum));
  }
  if (logsumexp.present()) logsumexp.write(rows, row, logsumexp_of(result));
}

// What becomes of a row's state.
enum class RowEpilogue : std::uint8_t { kSoftmax, kLogSoftmax, kLogSumExp, kState };

struct RowProblem : ScoreSource {
  RowEpilogue epilogue = RowEpilogue::kSoftmax;
  Matrix out{};  // Absent for RowEpilogue::kState.
  StateOperand
      state{};  // Written by a reduction; for the other epilogues, the state to normalise by.
  // The index, less `first_index`, of an entry that a row's state leaves out.
  Operand left_out{};
  int64_t first_index = 0;

  // The softmax of a dense matrix that has no data: enough to ask which kernel it would get.
  static RowProblem dense(DType dtype, int64_t rows, int64_t length) {
    RowProblem problem;
    problem.wide = problem.wide_scores = dtype == DType::kFloat64;
    problem.rows = {.count = rows, .size = {rows}};
    problem.entries = {.count = length, .size = {length}};
    problem.x = problem.out = {{.dtype = dtype, .strides = {{length}}}, {{1}}};
    return problem;
  }

  [[nodiscard]] SOFTFUSE_INLINE bool logs() const { return epilogue == RowEpilogue::kLogSoftmax; }
  [[nodiscard]] SOFTFUSE_INLINE bool reduces() const {
    return epilogue == RowEpilogue::kLogSumExp || epilogue == RowEpilogue::kState;
  }
  [[nodiscard]] SOFTFUSE_INLINE bool state_given() const { return !reduces() && state.present(); }
  // No change of type, evenly spaced entries, and no options but a positive `scale` and a number
  // for `temperature`.
  [[nodiscard]] bool is_at_most_scaled() const {
    return narrow_scorer.scale > 0 && has_only_factors() && !masking.given && entries.rank == 1 &&
           (reduces() || out.dtype == x.dtype);
  }
  [[nodiscard]] bool is_plain() const { return is_at_most_scaled() && !has_score_options(); }
  // As far as the visible scores go.
  [[nodiscard]] bool has_only_factors() const {
    return !masking.mask.present() && !dropout.active && !temperature.present() &&
           !narrow_scorer.caps();
  }
  [[nodiscard]] bool has_unit_stride() const {
    return is_contiguous(x) && (reduces() || is_contiguous(out));
  }

  // That entry, counted from the first of these; or -1 if it is none of them.
  [[nodiscard]] SOFTFUSE_INLINE int left_out_among(int64_t row, int64_t first, int count) const {
    if (!reduces() || !left_out.present()) return -1;
    const int64_t index = left_out.integer_at(left_out.offset(rows, row));
    first += first_index;
    return index >= first && index < first + count ? static_cast<int>(index - first) : -1;
  }

  template <class Real>
  SOFTFUSE_INLINE void write_result(int64_t row, const State<Real>& result) const {
    write_reduction(result, rows, row, state, out);
  }
};

}  // namespace softfuse
