// A loss's targets and options, which its forward and backward passes both read.
#pragma once

#include "core/problems.h"

namespace softfuse {

struct Targets {
  bool are_indices = true;
  Operand index{};
  Matrix probabilities{};
  Matrix class_weight{};
  int64_t ignore_index = 0;
  int64_t first_class = 0;  // Of the source's entries, among the...
  int64_t classes = 0;      // ...that indices count in.
  double smoothing = 0;
  double z_loss = 0;

  // Per row: its state; the weight of log(sum) in its loss, or for an entropy its mean gap; and
  // the number of visible classes.
  StateOperand state{};
  Operand extra{};
  Operand visible{};
  bool saved_in_vectors = false;  // Each row's four are floats, side by side and aligned.

  struct OfRow {
    int64_t index = -1;  // Among the source's entries, if it is one of them.
    double weight = 1;   // Its share of a mean's denominator. NaN for an index out of range.
    bool ignored = false;
  };

  [[nodiscard]] SOFTFUSE_INLINE OfRow of(const ScoreSource& source, int64_t row) const {
    if (!are_indices) return {};
    const int64_t target = index.integer_at(index.offset(source.rows, row));
    if (target == ignore_index) return {.weight = 0, .ignored = true};
    if (target < 0 || target >= classes) return {.weight = kNaN<double>};
    const int64_t own = target - first_class;
    if (own < 0 || own >= source.length()) return {.weight = 0};
    if (!class_weight.present()) return {.index = own};
    return {.index = own, .weight = class_weight.number_at(own * class_weight.entries.step[0])};
  }

  // In one store if it can: on a GPU, four take longer than reading a short row.
  SOFTFUSE_INLINE void save(const Extent& rows, int64_t row, const double (&numbers)[4]) const {
    if (saved_in_vectors) {
      struct alignas(4 * sizeof(float)) Vector {
        float numbers[4];
      } vector{};
      SOFTFUSE_UNROLL
      for (int i = 0; i < 4; ++i) vector.numbers[i] = static_cast<float>(numbers[i]);
      *reinterpret_cast<Vector*>(state.max.at<float>(rows, row)) = vector;
      return;
    }
    state.max.write(rows, row, numbers[0]);
    state.sum.write(rows, row, numbers[1]);
    extra.write(rows, row, numbers[2]);
    visible.write(rows, row, numbers[3]);
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void read_weights(const Fragment& fragment, Real* weights) const {
    if constexpr (!Fragment::kOnlyX) {
      if (class_weight.present()) {
        fragment.load(class_weight, 0, weights);
        return;
      }
    }
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) weights[i] = 1;
  }
};

}  // namespace softfuse
