// A loss's targets and options, which its forward and backward passes both read.
#pragma once

#include "core/live_rows.h"
#include "core/problems.h"

namespace softfuse {

// The four numbers that a forward pass keeps of each row.
struct SavedRows {
  Operand max{};
  Operand rest{};  // The sum less 1, which keeps its accuracy in a confident row.
  // The weight of log(sum) in a loss; an entropy's mean gap; or a divergence's KL(student || m).
  Operand extra{};
  // With smoothing, the number of visible classes. Otherwise, what a kept gradient of the row's
  // logits is yet to be multiplied by.
  Operand count_or_factor{};
  bool in_vectors = false;  // Each row's four are floats, side by side and aligned.

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return max.present(); }

  [[nodiscard]] SOFTFUSE_INLINE State<double> state(const Extent& rows, int64_t row) const {
    auto state = State<double>::from(max.read(rows, row), rest.read(rows, row));
    state.sum.ties = 1;
    return state;
  }

  // In one store if it can: on a GPU, four take longer than reading a short row.
  SOFTFUSE_INLINE void write(const Extent& rows, int64_t row, const double (&numbers)[4]) const {
    if (in_vectors) {
      struct alignas(4 * sizeof(float)) Vector {
        float numbers[4];
      } vector{};
      SOFTFUSE_UNROLL
      for (int i = 0; i < 4; ++i) vector.numbers[i] = static_cast<float>(numbers[i]);
      *reinterpret_cast<Vector*>(max.at<float>(rows, row)) = vector;
      return;
    }
    max.write(rows, row, numbers[0]);
    rest.write(rows, row, numbers[1]);
    extra.write(rows, row, numbers[2]);
    count_or_factor.write(rows, row, numbers[3]);
  }
};

struct Targets {
  bool are_indices = true;
  Operand index{};    // A row's first. A divergence has none, but may say which rows are...
  Operand counted{};  // ...counted.
  int64_t per_row = 1;
  int64_t step = 0;  // From one of a row's indices to the next.
  Matrix probabilities{};
  Matrix class_weight{};
  int64_t ignore_index = 0;
  int64_t first_class = 0;  // Of the source's entries, among the...
  int64_t classes = 0;      // ...that indices count in.
  double smoothing = 0;
  double z_loss = 0;
  RowOrder order{};
  SavedRows saved{};

  struct OfRow {
    int64_t index = -1;  // Among the source's entries, if it is one of them.
    double weight = 1;   // Its share of a mean's denominator. NaN for an index out of range.
    bool ignored = false;
  };

  [[nodiscard]] SOFTFUSE_INLINE OfRow of(const ScoreSource& source, int64_t row,
                                         int64_t which = 0) const {
    if (!index.present()) return ignores(source.rows, row) ? of_ignored() : OfRow{};
    const int64_t target = index.integer_at(index.offset(source.rows, row) + which * step);
    if (target == ignore_index) return of_ignored();
    if (target < 0 || target >= classes) return {.weight = kNaN<double>};
    const int64_t own = target - first_class;
    if (own < 0 || own >= source.length()) return {.weight = 0};
    if (!class_weight.present()) return {.index = own};
    return {.index = own, .weight = class_weight.number_at(own * class_weight.entries.step[0])};
  }

  // Every target of the row.
  [[nodiscard]] SOFTFUSE_INLINE bool ignores(const Extent& rows, int64_t row) const {
    if (!index.present()) return counted.present() && counted.at<Keep>(rows, row)->byte == 0;
    const int64_t first = index.offset(rows, row);
    SOFTFUSE_ROLLED
    for (int64_t which = 0; which < per_row; ++which) {
      if (index.integer_at(first + which * step) != ignore_index) return false;
    }
    return true;
  }

  // The row at a place, which is where its logits lie.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE SourceRow<Real> row_at(const ScoreSource& source,
                                                       int64_t place) const {
    SourceRow<Real> row = source.row<Real>(order.row_at(place));
    if (order.present()) row.x_offset = source.x.offset(source.rows, place);
    return row;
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

 private:
  SOFTFUSE_INLINE static OfRow of_ignored() { return {.weight = 0, .ignored = true}; }
};

}  // namespace softfuse
