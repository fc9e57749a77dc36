// A softcap gives a query that holds an infinity a finite row. But in the gradient of k, a weight
// of 0 would not silence it. So it becomes a row of NaN, which spares the keys that it does not
// see.
#pragma once

#include "core/attention/attention.h"

namespace softfuse {

struct InfiniteQueryMap : Attending<MatmulGradientSource> {
  [[nodiscard]] bool is_needed() const { return wide_scorer.caps() && masking.given; }

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  [[nodiscard]] int64_t cost() const { return 16 + depth(); }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    if (wide) {
      check<double>(row);
    } else {
      check<float>(row);
    }
  }

 private:
  template <class Real>
  SOFTFUSE_INLINE void check(int64_t row) const {
    RowTerms<Real>& own = terms<Real>(row);
    // All of its scores are at the cap, unless another option moves them.
    const bool are_moved =
        masking.adds() || temperature.present() || wide_scorer.applies_temperature();
    if (own.is_silent() || (!are_moved && 2 * own.max < wide_scorer.softcap)) return;
    const int64_t within = take_digit(row, height());
    const MatrixView query = q.at(batch, row).rows_from(within, 1);
    const Matrix array = query.as_matrix();
    for (int64_t i = 0; i < depth(); ++i) {
      if (std::isinf(array.number_at(i * query.column_step))) own.inverse_sum = kNaN<Real>;
    }
  }
};

}  // namespace softfuse
