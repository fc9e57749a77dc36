// cross_entropy and token_logprobs.
//
// With gap = max - score, minus a log-probability is gap + log(sum). So every loss follows from a
// few sums of gaps, none of which cancels.
#pragma once

#include "core/loss/targets.h"
#include "core/totals.h"

namespace softfuse {

struct LossSums {
  enum : std::uint8_t {
    kWeight,     // exp(score - max)...
    kWeightGap,  // ...and that times the gap.
    kMass,       // A target's probability times its class weight.
    kMassGap,
    kSpread,  // A visible class's weight.
    kSpreadGap,
    kVisible,
    kCount
  };

  template <class Real>
  SOFTFUSE_INLINE static void shift(Real* sums, Real step, Real rescale) {
    sums[kWeightGap] = weighted(rescale, sums[kWeightGap] + sums[kWeight] * step);
    sums[kWeight] *= rescale;
    sums[kMassGap] += weighted(sums[kMass], step);
    sums[kSpreadGap] += weighted(sums[kSpread], step);
  }
};

using LossTotals = Totals<double, LossSums>;

// How a source's entries stand to their rows, which may come in pieces.
struct Progress {
  LossTotals* totals = nullptr;  // Of each row's pieces so far.
  bool continues = false;        // From those.
  bool measures = true;          // The source's entries are yet to be added.
  bool finishes = true;          // Otherwise the totals are all that is written.
};

// A row reduction that only measures, where a state is not enough; and a map that then finishes
// each row.
struct LossProblem : ScoreSource {
  using Sums = LossSums;
  static constexpr bool kApplies = false;

  Targets targets{};
  ChunkTotals<Sums> chunks{};  // Without totals, targets.state has been filled.
  bool tokens = false;         // Log-probabilities, not losses.
  Operand out{};               // Absent if the rows are to be summed...
  double* terms = nullptr;     // ...from these.
  double* weights = nullptr;
  Operand entropy{};
  Progress progress{};
  const float* target_scores = nullptr;  // Of each row, where x is not in memory.

  [[nodiscard]] bool needs_totals() const {
    return !targets.are_indices || targets.smoothing > 0 || entropy.present();
  }

  template <class Real>
  struct Row : SourceRow<Real> {
    int64_t second_offset;
  };

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Row<Real> reduce_row(int64_t index) const {
    Row<Real> result{row<Real>(index), targets.probabilities.offset(rows, index)};
    if (targets.of(*this, index).ignored) result.visible = {};
    return result;
  }

  // The entries that measure() has anything to add for.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Span measured(const Row<Real>& row) const {
    return targets.are_indices ? row.visible : Span{.first = 0, .last = length()};
  }
  [[nodiscard]] SOFTFUSE_INLINE const Matrix& second_input() const { return targets.probabilities; }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE Totals<Real, Sums> measure(const Row<Real>& row,
                                                           const Fragment& fragment) const {
    Real gaps[Fragment::kSize];
    Real slopes[Fragment::kSize];
    Real factors[Fragment::kSize];
    read(row, fragment, gaps, slopes);
    Totals<Real, Sums> totals{.max = fragment.max(gaps)};
    Real* sums = totals.sums;
    const auto add_pair = [&](int which) {
      sums[which] = fragment.sum(factors);
      sums[which + 1] =
          sum_over<Real>(fragment, [&](int i) { return weighted(factors[i], gaps[i]); });
    };
    const Real shift = shift_for(totals.max);
    fragment.exp(gaps, shift, factors);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) gaps[i] = shift - gaps[i];
    add_pair(Sums::kWeight);
    if (tokens) return totals;

    Real class_weights[Fragment::kSize];
    targets.read_weights(fragment, class_weights);
    if (targets.probabilities.present()) {
      fragment.load(targets.probabilities, row.second_offset, factors);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) {
        factors[i] = fragment.holds(i) ? factors[i] * class_weights[i] : 0;
      }
      add_pair(Sums::kMass);
    }
    if (targets.smoothing > 0) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i)
        factors[i] = is_hidden(slopes[i]) ? 0 : class_weights[i];
      add_pair(Sums::kSpread);
      sums[Sums::kVisible] =
          sum_over<Real>(fragment, [&](int i) { return is_hidden(slopes[i]) ? 0 : 1; });
    }
    return totals;
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  static int64_t cost() { return 128; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    const Targets::OfRow target = targets.of(*this, row);
    LossTotals totals;
    if (progress.measures) {
      totals = totals_of(row);
      if (target.index >= 0)
        add_target(totals, target, score_of_target<Fragment>(row, target.index));
    }
    conclude(row, target, totals);
  }

  SOFTFUSE_INLINE static void add_target(LossTotals& totals, const Targets::OfRow& target,
                                         double score) {
    totals.sums[Sums::kMass] = target.weight;
    totals.sums[Sums::kMassGap] = weighted(target.weight, shift_for(totals.max) - score);
  }

  // From the totals of the source's entries, its target's included.
  SOFTFUSE_INLINE void conclude(int64_t row, const Targets::OfRow& target,
                                LossTotals totals) const {
    if (progress.continues) totals.merge(progress.totals[row]);
    if (progress.finishes) {
      finish(row, target, totals);
    } else {
      progress.totals[row] = totals;
    }
  }

 private:
  SOFTFUSE_INLINE void finish(int64_t row, const Targets::OfRow& target,
                              const LossTotals& totals) const {
    const double* sums = totals.sums;
    const bool empty = sums[Sums::kWeight] == 0 && masking.given;
    const double log_sum = empty ? 0 : std::log(sums[Sums::kWeight]);

    const double hard = 1 - targets.smoothing;
    const double soft = sums[Sums::kVisible] > 0 ? targets.smoothing / sums[Sums::kVisible] : 0;
    const double mass = hard * sums[Sums::kMass] + soft * sums[Sums::kSpread];
    const double logsumexp = totals.max + log_sum;
    double loss = weighted(hard, sums[Sums::kMassGap]) + weighted(soft, sums[Sums::kSpreadGap]) +
                  weighted(mass, log_sum) + weighted(targets.z_loss, logsumexp * logsumexp);
    double mean_gap = 0;
    if (entropy.present() && !empty) mean_gap = sums[Sums::kWeightGap] / sums[Sums::kWeight];
    if (std::isnan(target.weight) || std::isnan(log_sum)) loss = mean_gap = kNaN<double>;
    if (target.ignored) loss = mean_gap = 0;

    if (out.present()) {
      out.write(rows, row, tokens ? 0 - loss : loss);
    } else {
      terms[row] = loss;
      // A row with a bad index has spoilt the mean, but the other rows keep their gradients.
      const bool counts_once = !targets.are_indices || std::isnan(target.weight);
      if (weights != nullptr) weights[row] = counts_once ? 1 : sums[Sums::kMass];
    }
    if (entropy.present()) entropy.write(rows, row, target.ignored ? 0 : log_sum + mean_gap);
    if (!targets.extra.present()) return;
    targets.save(rows, row,
                 {totals.max, sums[Sums::kWeight], tokens ? mean_gap : mass, sums[Sums::kVisible]});
  }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE double score_of_target(int64_t index, int64_t entry) const {
    if (target_scores != nullptr) return target_scores[index];
    return wide ? score_at<Fragment>(row<double>(index), entry)
                : score_at<Fragment>(row<float>(index), entry);
  }

  [[nodiscard]] SOFTFUSE_INLINE LossTotals totals_of(int64_t index) const {
    if (chunks.totals != nullptr) return chunks.of_row(index);
    LossTotals totals{.max = targets.state.max.read(rows, index)};
    totals.sums[Sums::kWeight] = targets.state.sum.read(rows, index);
    return totals;
  }
};

// The totals of several pieces of each row, one piece after another, become one piece's.
struct MergeTotalsMap {
  int64_t pieces = 0;
  int64_t rows = 0;
  const LossTotals* totals = nullptr;
  LossTotals* merged = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows; }
  [[nodiscard]] int64_t cost() const { return 64 * pieces; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    LossTotals whole;
    for (int64_t piece = 0; piece < pieces; ++piece) whole.merge(totals[piece * rows + row]);
    merged[row] = whole;
  }
};

}  // namespace softfuse
