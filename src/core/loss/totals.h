// What a loss adds up over a row, which may come in pieces, and where its result goes.
#pragma once

#include "core/loss/targets.h"
#include "core/totals.h"

namespace softfuse {

// In a row whose sum is under this, rounding 1 + rest would cost the rest over four bits.
inline constexpr float kConfidentSum = 1.0625F;

// With gap = max - score.
struct LossSums {
  enum : std::uint8_t {
    kWeight,     // exp(score - max), without the ties...
    kWeightGap,  // ...and that times the gap.
    kTies,       // Entries at the max, whose weights of 1 are kept apart if the rest may be small.
    kMass,       // A target's probability times its class weight.
    kMassGap,
    kSpread,  // A visible class's weight.
    kSpreadGap,
    kVisible,
    kCount
  };

  template <class Real>
  SOFTFUSE_INLINE static void shift(Real* sums, Real step, Real rescale) {
    const Real weight = sums[kWeight] + sums[kTies];
    sums[kWeightGap] = weighted(rescale, sums[kWeightGap] + weight * step);
    sums[kWeight] = weight * rescale;
    sums[kTies] = 0;
    sums[kMassGap] += weighted(sums[kMass], step);
    sums[kSpreadGap] += weighted(sums[kSpread], step);
  }
};

using LossTotals = Totals<double, LossSums>;

// The first largest entry, by the keys that top-k ranks. A NaN has the best key.
struct Best {
  double key = -kInfinity<double>;
  int64_t index = -1;

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void take(const Fragment& fragment, const Real* keys) {
    const auto beaten = static_cast<Real>(key);
    int rivals = 0;
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) rivals |= static_cast<int>(!(keys[i] <= beaten));
    if (rivals == 0 || std::isnan(key)) return;
    Real largest = beaten;
    int64_t first = 0;
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      first = keys[i] > largest ? fragment.entry(i) : first;
      largest = max_or_nan(largest, keys[i]);
    }
    *this = {largest, first};
  }

  SOFTFUSE_INLINE void merge(const Best& other) {
    if (other.key > key || (other.key == key && other.index < index)) index = other.index;
    key = max_or_nan(key, other.key);
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t result() const {
    return key > -kInfinity<double> ? index : -1;
  }
};

// All that a piece of a row tells the others, for one target.
struct RowTotals {
  LossTotals totals{};
  Best best{};

  SOFTFUSE_INLINE void merge(const RowTotals& other) {
    totals.merge(other.totals);
    best.merge(other.best);
  }
};

// How a source's entries stand to their rows, which may come in pieces.
struct Progress {
  RowTotals* totals = nullptr;  // Of each row's pieces so far.
  bool continues = false;       // From those.
  bool measures = true;         // The source's entries are yet to be added.
  bool finishes = true;         // Otherwise the totals are all that is written.
  bool is_callers = false;      // The totals are a shard's, and so go by rows and not places.

  // Gives whether the row is now whole.
  SOFTFUSE_INLINE bool advance(const Targets& targets, int64_t place, int64_t which,
                               RowTotals& own) const {
    if (finishes && !continues) return true;
    const int64_t at = is_callers ? targets.order.row_at(place) : place;
    RowTotals& kept = totals[at * targets.per_row + which];
    if (continues) own.merge(kept);
    if (!finishes) kept = own;
    return finishes;
  }
};

// Where the rows' losses go.
struct LossOutput {
  Operand out{};            // Absent if they are to be summed...
  double* terms = nullptr;  // ...from these.
  double* weights = nullptr;
  int64_t out_step = 0;  // From one of a row's targets to the next.
  Progress progress{};

  SOFTFUSE_INLINE void write_loss(const Extent& rows, int64_t row, int64_t place, int64_t which,
                                  double loss, double weight) const {
    if (out.present()) {
      const int64_t at = out.offset(rows, row) + which * out_step;
      if (out.dtype == DType::kFloat64) {
        reinterpret_cast<double*>(out.data)[at] = loss;
      } else {
        reinterpret_cast<float*>(out.data)[at] = static_cast<float>(loss);
      }
    }
    if (terms != nullptr) terms[place] = loss;
    if (weights != nullptr) weights[place] = weight;
  }
};

// The totals of several pieces of each row, one piece after another, become one piece's.
struct MergeTotalsMap {
  int64_t pieces = 0;
  int64_t rows = 0;
  const RowTotals* totals = nullptr;
  RowTotals* merged = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows; }
  [[nodiscard]] int64_t cost() const { return 64 * pieces; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    RowTotals whole;
    for (int64_t piece = 0; piece < pieces; ++piece) whole.merge(totals[piece * rows + row]);
    merged[row] = whole;
  }
};

}  // namespace softfuse
