// softmax_topk: the order of entries, and the chosen ones as the backward pass finds them again.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/source.h"
#include "core/state.h"

namespace softfuse {

// An unsigned number that grows with a score. NaN is the largest, and a hidden entry the smallest.
template <class Real>
struct Rank {
  using Key = std::conditional_t<std::is_same_v<Real, float>, std::uint32_t, std::uint64_t>;
  static constexpr Key kAbsent = 0;  // Below even those: not an entry at all.
  static constexpr Key kHidden = 1;
  static constexpr Key kSign = ~(~Key{0} >> 1U);

  SOFTFUSE_INLINE static Key of(Real score, Real slope) {
    score += 0;  // Makes -0 tie with 0.
    const auto bits = with_bits<Key>(score);
    const Key ordered = (bits & kSign) != 0 ? ~bits : bits | kSign;
    const Key visible = std::isnan(score) ? ~Key{0} : ordered;
    return is_hidden(slope) ? kHidden : visible;
  }

  SOFTFUSE_INLINE static Real score(Key key) {
    const Key bits = (key & kSign) != 0 ? key ^ kSign : ~key;
    return key <= kHidden ? -kInfinity<Real> : with_bits<Real>(bits);
  }
};

// An entry's key above the complement of its place: larger is better, and none tie.
template <class Real>
using Entry = std::conditional_t<std::is_same_v<Real, float>, std::uint64_t, unsigned __int128>;
inline constexpr unsigned kPlaceBits = 32;

// The lowest that has this key.
template <class Real>
SOFTFUSE_INLINE Entry<Real> floor_of(typename Rank<Real>::Key key) {
  return Entry<Real>{key} << kPlaceBits;
}
template <class Real>
SOFTFUSE_INLINE Entry<Real> entry_of(typename Rank<Real>::Key key, int place) {
  return floor_of<Real>(key) | ~static_cast<std::uint32_t>(place);
}

template <class Item>
SOFTFUSE_INLINE std::uint32_t place_of(Item entry) {
  return ~static_cast<std::uint32_t>(entry);
}
SOFTFUSE_INLINE Rank<float>::Key key_of(Entry<float> entry) { return entry >> kPlaceBits; }
SOFTFUSE_INLINE Rank<double>::Key key_of(Entry<double> entry) { return entry >> kPlaceBits; }
SOFTFUSE_INLINE float value_of(Entry<float> entry) { return Rank<float>::score(key_of(entry)); }
SOFTFUSE_INLINE double value_of(Entry<double> entry) { return Rank<double>::score(key_of(entry)); }

// Keys are made before the ranking, and the row's state and results after it.
struct TopKProblem : ScoreSource {
  int64_t k = 0;
  bool log = false;
  bool renormalize = false;
  Matrix values{};
  Matrix indices{};

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Scorer<Real> after_ranking(const Scorer<Real>& all) const {
    return all.after_ranking(masking.adds());
  }

  // `state` is the row's or, to renormalize, that of the chosen entries.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Normaliser<Real> normaliser(const State<Real>& state) const {
    return Normaliser<Real>::of(settled(state, masking.given), log);
  }

  template <class Real>
  SOFTFUSE_INLINE void write(int64_t row, int64_t place, std::type_identity_t<Real> score,
                             int64_t index, const Normaliser<Real>& normaliser) const {
    write_value(row, place, log ? normaliser.log_probability(score) : normaliser.probability(score),
                index);
  }

  template <class Real>
  SOFTFUSE_INLINE void write_value(int64_t row, int64_t place, Real value, int64_t index) const {
    indices.at<int64_t>(rows, row)[place * indices.entries.step[0]] = index;
    if (values.dtype == DType::kFloat64) {
      values.at<double>(rows, row)[place * values.entries.step[0]] = value;
    } else {
      values.at<float>(rows, row)[place * values.entries.step[0]] = static_cast<float>(value);
    }
  }
};

// The state of one score.
template <class Real = double>
SOFTFUSE_INLINE State<Real> state_of_score(std::type_identity_t<Real> score) {
  const Real shift = shift_for(score);
  return {.max = score, .sum = term(score, shift, exp_below(score, shift))};
}

// The entries that a forward pass chose, in its order.
struct Chosen {
  bool active = false;  // The operation is top-k.
  int64_t k = 0;
  bool renormalize = false;
  Matrix indices{};
  double* scores = nullptr;  // k for each row, as they were ranked.

  [[nodiscard]] SOFTFUSE_INLINE int64_t index(const Extent& rows, int64_t row,
                                              int64_t place) const {
    return indices.integer_at(indices.offset(rows, row) + place * indices.entries.step[0]);
  }

  // The place of an entry whose score is above -inf, or k if it has none.
  [[nodiscard]] SOFTFUSE_INLINE int64_t place_of(const Extent& rows, int64_t row, int64_t entry,
                                                 double score) const {
    const double* ranked = scores + row * k;
    int64_t low = 0;
    for (int64_t high = k; low < high;) {
      const int64_t middle = (low + high) / 2;
      const bool before =
          ranked[middle] == score ? index(rows, row, middle) < entry : !(ranked[middle] < score);
      if (before) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < k && index(rows, row, low) == entry ? low : k;
  }
};

// Fills Chosen::scores.
struct ChosenScoresMap {
  ScoreSource source;
  Chosen chosen;

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return source.rows.count * chosen.k; }
  static int64_t cost() { return 64; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    constexpr Until kUntil = Until::kRanking;
    const int64_t row = item / chosen.k;
    const int64_t index = chosen.index(source.rows, row, item - row * chosen.k);
    double score = -kInfinity<double>;
    if (index >= 0 && index < source.length()) {
      score = source.wide ? source.score_at<Fragment, kUntil>(source.row<double>(row), index)
                          : source.score_at<Fragment, kUntil>(source.row<float>(row), index);
    }
    chosen.scores[item] = score;
  }
};

}  // namespace softfuse
