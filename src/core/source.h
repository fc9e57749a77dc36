// Scores from memory: an array, and the options that turn its values into scores.
//
// The arithmetic of core/ works on *fragments*, so that it is written once for every device. A
// fragment is some entries of one row, each in a slot of the caller's arrays, and each backend has
// its own:
//
//   kSize, count()         the most slots that a fragment has, and how many this one has
//   kAdjacent              slots come in groups of this many, whose entries are neighbours
//   entry(slot)            where a slot's entry is in the row
//   holds(slot), is_empty()
//   within(span)           the same fragment, holding only the entries in the span
//   hide(values)           sets the slots that it does not hold to -inf
//   load, store            move the entries that it holds; other slots load as anything
//   cap, exp, log, max,    arithmetic on all slots, which compilers do not vectorise unaided
//   sum
//   kOnlyX                 it can load nothing but x, so code for other arrays is left out
#pragma once

#include <type_traits>

#include "core/dropout.h"
#include "core/masking.h"
#include "core/scores.h"

namespace softfuse {

// What a source says about one row, worked out once.
template <class Real>
struct SourceRow {
  int64_t index;
  int64_t x_offset;
  int64_t mask_offset;
  Span visible;
  Scorer<Real> scorer;
};

// An entry's slope is the derivative of softcap there, or 1; and negative if the entry is hidden.
template <class Real>
SOFTFUSE_INLINE bool is_hidden(Real slope) {
  return slope < 0;
}

// How far to take the score options: see Scorer::before_ranking().
enum class Until : std::uint8_t { kRanking, kEnd };

// The fragment of one entry of a row along one axis, for rare work that should take little code.
struct OneEntry {
  static constexpr int kSize = 1;
  static constexpr int kAdjacent = 1;
  static constexpr bool kOnlyX = false;

  int64_t index;

  SOFTFUSE_INLINE static constexpr int count() { return 1; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t entry(int /*slot*/) const { return index; }
  template <class Real>
  SOFTFUSE_INLINE static void hide(Real* /*value*/) {}

  template <class Real>
  SOFTFUSE_INLINE void load(const Matrix& array, int64_t row_offset, Real* value) const {
    const int64_t offset = row_offset + index * array.entries.step[0];
    *value = array.dtype == DType::kBool ? widen(reinterpret_cast<const Keep*>(array.data)[offset])
                                         : static_cast<Real>(array.number_at(offset));
  }
  template <class Real>
  SOFTFUSE_INLINE static void cap(const Scorer<Real>& scorer, Real* value) {
    *value = scorer.capped(*value);
  }
  template <class Real>
  SOFTFUSE_INLINE static void exp(const Real* score, Real shift, Real* weight) {
    *weight = exp_below(*score, shift);
  }
};

struct ScoreSource {
  bool wide = false;         // Arithmetic in double.
  bool wide_scores = false;  // The score options too; never without `wide`.
  Extent rows{};
  Extent entries{};  // Of one row.
  Matrix x{};
  Operand temperature{};
  Scorer<float> narrow_scorer{};
  Scorer<double> wide_scorer{};
  Masking masking{};
  Dropper dropout{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t length() const { return entries.count; }
  [[nodiscard]] SOFTFUSE_INLINE bool has_score_options() const {
    return temperature.present() || masking.given ||
           (wide_scores ? wide_scorer.changes() : narrow_scorer.changes());
  }
  [[nodiscard]] SOFTFUSE_INLINE bool is_contiguous(const Matrix& array) const {
    return entries.rank == 1 && array.entries.step[0] == 1;
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Scorer<Real> scorer(int64_t row) const {
    Scorer<Real> result;
    if constexpr (std::is_same_v<Real, double>) {
      result = wide_scorer;
    } else {
      result = narrow_scorer;
    }
    if (temperature.present())
      result.temperature_scale = TemperatureScale<Real>::by(temperature.read(rows, row));
    return result;
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE SourceRow<Real> row(int64_t index) const {
    return {.index = index,
            .x_offset = x.offset(rows, index),
            .mask_offset = masking.mask.present() ? masking.mask.offset(rows, index) : 0,
            .visible = masking.visible(rows, index, length()),
            .scorer = scorer<Real>(index)};
  }

  [[nodiscard]] SOFTFUSE_INLINE RowDropout dropout_of(int64_t row) const {
    return dropout.of(rows, row, masking.start);
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE Fragment visible_part(const SourceRow<Real>& row,
                                                      const Fragment& fragment) const {
    return masking.narrows() ? fragment.within(row.visible) : fragment;
  }

  // Turns raw values into scores. The fragment holds only entries in the row's visible span.
  SOFTFUSE_EITHER_SIDE
  template <Until kUntil = Until::kEnd, class Real, class Fragment>
  SOFTFUSE_INLINE void score(const SourceRow<Real>& row, const Fragment& fragment, Real* values,
                             std::type_identity_t<Real>* slopes = nullptr) const {
    if (std::is_same_v<Real, float> || wide_scores) {
      apply(only<kUntil>(row.scorer), row.mask_offset, fragment, values, slopes);
    } else if constexpr (std::is_same_v<Real, double>) {
      float narrow[Fragment::kSize];
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) narrow[i] = static_cast<float>(values[i]);
      apply(only<kUntil>(scorer<float>(row.index)), row.mask_offset, fragment, narrow, slopes);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) values[i] = narrow[i];
    }
    fragment.hide(values);
    if (slopes != nullptr) fragment.hide(slopes);
  }

  // Reads what is visible of a fragment, as scores.
  SOFTFUSE_EITHER_SIDE
  template <Until kUntil = Until::kEnd, class Real, class Fragment>
  SOFTFUSE_INLINE void read(const SourceRow<Real>& row, const Fragment& fragment, Real* scores,
                            std::type_identity_t<Real>* slopes = nullptr) const {
    const Fragment seen = visible_part(row, fragment);
    seen.load(x, row.x_offset, scores);
    score<kUntil>(row, seen, scores, slopes);
  }

  // One entry's score, in the bits that every fragment gives it.
  SOFTFUSE_EITHER_SIDE
  template <class Fragment, Until kUntil = Until::kEnd, class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real score_at(const SourceRow<Real>& row, int64_t entry) const {
    Real scores[Fragment::kSize];
    read<kUntil>(row, Fragment(entries, entry, 1), scores);
    return scores[0];
  }

 private:
  template <Until kUntil, class Real>
  [[nodiscard]] SOFTFUSE_INLINE Scorer<Real> only(const Scorer<Real>& all) const {
    return kUntil == Until::kEnd ? all : all.before_ranking(masking.adds());
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment, class Slope>
  SOFTFUSE_INLINE void apply(const Scorer<Real>& scorer, int64_t mask_offset,
                             const Fragment& fragment, Real* values, Slope* slopes) const {
    const int count = fragment.count();
    scorer.scale_all(values, count);
    if (scorer.caps()) {
      fragment.cap(scorer, values);
      SOFTFUSE_UNROLL
      for (int i = 0; i < count && slopes != nullptr; ++i) slopes[i] = scorer.cap_slope(values[i]);
    } else {
      SOFTFUSE_UNROLL
      for (int i = 0; i < count && slopes != nullptr; ++i) slopes[i] = 1;
    }
    if constexpr (!Fragment::kOnlyX) {
      if (masking.mask.present()) {
        Real mask[Fragment::kSize];
        fragment.load(masking.mask, mask_offset, mask);
        scorer.mask_all(values, mask, count);
        SOFTFUSE_UNROLL
        for (int i = 0; i < count && slopes != nullptr; ++i) {
          slopes[i] = mask[i] == -kInfinity<Real> ? mask[i] : slopes[i];
        }
      }
    }
    scorer.apply_temperature(values, count);
  }
};

}  // namespace softfuse
