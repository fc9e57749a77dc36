// Rows that are read once into *summaries*: each chunk's best key, and its sum of weights. Top-k
// and sampling then work on those, and read again only the few chunks that they cannot do without.
//
// The work is a sequence of *steps*. A backend runs a step on chunks as solve(row, chunk, part,
// lanes), and a step on rows as solve(team):
//
//   team    the threads that share a row: a block, or one thread of the CPU
//   lanes   those of them that share a chunk: a warp, or that same thread
//   part    what one thread has of a chunk: a `fragment`, and its values as they are `ranked`
//
// lone_team.h and cpu/topk/team-inl.h are the shortest list of what each of them offers.
#pragma once

#include <cstdint>
#include <limits>

#include "core/topk/topk.h"

// For rare work, whose code would crowd the rest out of a GPU's instruction cache.
#ifdef __CUDACC__
#define SOFTFUSE_OUTLINE __host__ __device__ __noinline__
#else
#define SOFTFUSE_OUTLINE
#endif

namespace softfuse {

inline constexpr int kRankedChunk = 256;
inline constexpr int64_t kLongestRankedRow = std::numeric_limits<std::int32_t>::max();
// Longer rows take double arithmetic, since their sums in fixed point would show their rounding.
inline constexpr int64_t kLongestFloatRow = 1 << 22;

template <class Real>
struct alignas(2 * sizeof(Real)) Summary {
  typename Rank<Real>::Key best;
  Real sum;  // With 1 for the best.
};

// From ranked values to weights, of which the top one's is 1. `One` is a fragment of one entry,
// which also has scale_and_cap() for any fragment.
template <class Real, class One>
class Weigher {
 public:
  // `rest` has the steps that follow the ranking.
  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE Weigher(const Scorer<Real>& rest, const One& one)
      : one_(one),
        cap_{.scale = rest.scale, .softcap = rest.softcap, .inverse_softcap = rest.inverse_softcap},
        boost_(rest.temperature_scale.boost),
        factor_(clamped(rest.temperature_scale.inverse * boost_ * (rest.caps() ? 1 : rest.scale),
                        std::numeric_limits<Real>::min(), kLargest<Real>)),
        is_moderate_(boost_ == 1 && factor_ > Real{0x1p-60}) {}

  SOFTFUSE_EITHER_SIDE
  [[nodiscard]] SOFTFUSE_INLINE Weigher below(Real top) const {
    Weigher result = *this;
    result.top_ = result.capped_top_ = shift_for(top);
    if (cap_.caps()) One::scale_and_cap(cap_, one_, &result.capped_top_);
    return result;
  }

  // The subtraction comes before the temperature, which then cannot make ties or infinite scores.
  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void take_logs(const Fragment& fragment, const Real* ranked, Real* logs) const {
    const Real top = capped_top_;
    const Real factor = factor_;
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) logs[i] = ranked[i];
    if (cap_.caps()) One::scale_and_cap(cap_, fragment, logs);
    if (is_moderate_) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) logs[i] = (logs[i] - top) * factor;
    } else {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i)
        logs[i] = (logs[i] / 2 - top / 2) * (2 * boost_) * factor;
    }
  }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void weigh(const Fragment& fragment, const Real* ranked, Real* weights) const {
    take_logs(fragment, ranked, weights);
    fragment.exp(weights, Real{0}, weights);
  }

  [[nodiscard]] SOFTFUSE_INLINE Real log_of(Real ranked) const {
    Real log = 0;
    take_logs(one_, &ranked, &log);
    return log;
  }
  [[nodiscard]] SOFTFUSE_INLINE Real weight_of(Real ranked) const {
    return exp_below(log_of(ranked), Real{0});
  }

  // The lowest key of a finite value whose weight has at least this logarithm.
  [[nodiscard]] SOFTFUSE_INLINE typename Rank<Real>::Key lowest_with(double log) const {
    const double gap = log / (double{boost_} * factor_);
    double least =
        cap_.caps() ? below_when_capped(cap_.scale, cap_.softcap, top_, gap) : top_ + gap;
    least = clamped<double>(least, -kLargest<Real>, top_);
    const auto rounded = static_cast<Real>(least);
    return Rank<Real>::of(rounded, 1) + (rounded < least ? 1 : 0);
  }

 private:
  // The value whose capped score is that `gap` from the top's.
  SOFTFUSE_OUTLINE static double below_when_capped(double scale, double softcap, double top,
                                                   double gap) {
    const double reach = softcap / scale;
    return reach * std::atanh(std::fmax(std::tanh(top / reach) + gap / softcap, -1.0));
  }

  One one_;
  Scorer<Real> cap_;
  Real boost_;
  Real factor_;
  bool is_moderate_;  // A difference that overflows has a weight of 0 in any case.
  Real top_ = 0;
  Real capped_top_ = 0;
};

// What a row's filters keep: the entries from `floor` up.
template <class Real>
struct Cut {
  Entry<Real> floor;
  Real top;    // The best value.
  double sum;  // Of their weights.
};

struct RankedProblem : TopKProblem {
  Matrix allowed{};            // Its entries are words.
  bool may_be_greedy = false;  // A temperature in the array may be 0. It then weighs as 1.
  Span stripe{};               // The rows that the steps work on.
  int64_t x_origin = 0;        // Where x starts, if it has only the stripe.
  void* summaries = nullptr;   // For each of the stripe's chunks.
  void* cuts = nullptr;        // For each of its rows; or null if all entries count.

  [[nodiscard]] SOFTFUSE_INLINE int chunks() const {
    return static_cast<int>(ceil_div(length(), kRankedChunk));
  }
  [[nodiscard]] std::size_t summary_bytes() const {
    return stripe.size() * chunks() * (wide ? sizeof(Summary<double>) : sizeof(Summary<float>));
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Summary<Real>* summaries_of(int64_t row) const {
    return static_cast<Summary<Real>*>(summaries) + (row - stripe.first) * chunks();
  }
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Cut<Real>& cut_of(int64_t row) const {
    return static_cast<Cut<Real>*>(cuts)[row - stripe.first];
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE SourceRow<Real> source_row(int64_t index) const {
    SourceRow<Real> result = row<Real>(index);
    result.x_offset -= x_origin;
    return result;
  }

  [[nodiscard]] SOFTFUSE_INLINE bool has_zero_temperature(int64_t row) const {
    return may_be_greedy && temperature.present() && temperature.read(rows, row) == 0;
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class One>
  [[nodiscard]] SOFTFUSE_INLINE Weigher<Real, One> weigher(int64_t row, const One& one) const {
    Scorer<Real> rest = after_ranking(scorer<Real>(row));
    if (has_zero_temperature(row)) rest.temperature_scale = {};
    return {rest, one};
  }

  // The bits of `allowed` from an entry to the end of its word.
  [[nodiscard]] SOFTFUSE_INLINE std::uint32_t allowed_from(int64_t row_offset, int entry) const {
    const int64_t word = allowed.integer_at(row_offset + entry / 32 * allowed.entries.step[0]);
    return static_cast<std::uint32_t>(word) >> (entry % 32);
  }
};

// Sets the `values` of a part's entries that rank below `floor`. NaN does not.
SOFTFUSE_EITHER_SIDE
template <class Part, class Item, class Value>
SOFTFUSE_INLINE void set_below(const Part& part, Item floor, Value* values,
                               std::type_identity_t<Value> with) {
  const auto value = value_of(floor);
  const int count = part.fragment.count();
  const int64_t last_tie = place_of(floor) - part.fragment.entry(0);
  if (last_tie >= count || (last_tie < 0 && value < kInfinity<float>)) {
    const auto least = last_tie < 0 ? value_of(floor + (Item{1} << kPlaceBits)) : value;
    SOFTFUSE_UNROLL
    for (int i = 0; i < count; ++i) values[i] = part.ranked[i] < least ? with : values[i];
  } else {
    SOFTFUSE_UNROLL
    for (int i = 0; i < count; ++i) {
      const bool loses_tie = part.ranked[i] == value && i > static_cast<int>(last_tie);
      values[i] = part.ranked[i] < value || loses_tie ? with : values[i];
    }
  }
}

// The one pass over all entries.
struct SummaryStep : RankedProblem {
  SOFTFUSE_EITHER_SIDE
  template <class Real, class One, class Part, class Lanes>
  SOFTFUSE_INLINE void solve(int64_t row, int chunk, const Weigher<Real, One>& weigher,
                             const Part& part, const Lanes& lanes) const {
    const auto best = lanes.max(part.best_key());
    Real weights[Part::kSize];
    weigher.below(Rank<Real>::score(best)).weigh(part.fragment, part.ranked, weights);
    const Real sum = lanes.sum(part.fragment.sum(weights));
    if (lanes.leads()) summaries_of<Real>(row)[chunk] = {best, sum};
  }
};

}  // namespace softfuse
