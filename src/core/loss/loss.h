// cross_entropy and token_logprobs.
//
// With gap = max - score, minus a log-probability is gap + log(sum). So every loss follows from a
// few sums of gaps, none of which cancels.
#pragma once

#include "core/loss/totals.h"
#include "core/product.h"

namespace softfuse {

// A row reduction that only measures, where a state is not enough; and a map that then finishes
// each target of each row.
struct LossProblem : ScoreSource, LossOutput {
  using Sums = LossSums;
  static constexpr bool kApplies = false;

  Targets targets{};
  ChunkTotals<Sums> chunks{};
  StateOperand states{};           // In place of those.
  bool leaves_out_target = false;  // They do, so that a confident row's rest is not rounded away.
  bool tokens = false;             // Log-probabilities, not losses.
  Operand entropy{};
  Operand predictions{};
  Best* bests = nullptr;  // Of each row's parts, for those.
  int64_t best_parts = 0;
  const float* target_scores = nullptr;  // Of each row, where x is not in memory.

  [[nodiscard]] bool needs_totals() const {
    return !targets.are_indices || targets.smoothing > 0 || targets.per_row > 1 ||
           targets.counted.present() || entropy.present();
  }

  template <class Real>
  struct Row : SourceRow<Real> {
    int64_t second_offset;
  };

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Row<Real> reduce_row(int64_t place) const {
    Row<Real> result{targets.row_at<Real>(*this, place), targets.probabilities.offset(rows, place)};
    if (targets.ignores(rows, result.index)) result.visible = {};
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
    if (sums[Sums::kWeight] > 0 && sums[Sums::kWeight] < kConfidentSum) {
      sums[Sums::kTies] = 1;
      sums[Sums::kWeight] =
          sum_over<Real>(fragment, [&](int i) { return gaps[i] == 0 ? 0 : factors[i]; });
    }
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

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count * targets.per_row; }
  static int64_t cost() { return 128; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t place) const {
    const int64_t which = take_digit(place, targets.per_row);
    const int64_t row = targets.order.row_at(place);
    const Targets::OfRow target = targets.of(*this, row, which);
    RowTotals own;
    if (progress.measures && !is_ignored(row, target)) {
      own.totals = totals_of(place);
      if (target.index >= 0 && wide) take_target<double, Fragment>(place, target, own.totals);
      if (target.index >= 0 && !wide) take_target<float, Fragment>(place, target, own.totals);
      for (int64_t part = 0; part < best_parts; ++part) {
        own.best.merge(bests[place * best_parts + part]);
      }
      own.best.index += targets.first_class;
    }
    conclude(place, which, target, own);
  }

  SOFTFUSE_INLINE static void add_target(LossTotals& totals, const Targets::OfRow& target,
                                         double score) {
    totals.sums[Sums::kMass] = target.weight;
    totals.sums[Sums::kMassGap] = weighted(target.weight, shift_for(totals.max) - score);
  }

  // From the totals of the source's entries, its target's included.
  SOFTFUSE_INLINE void conclude(int64_t place, int64_t which, const Targets::OfRow& target,
                                RowTotals own) const {
    if (progress.advance(targets, place, which, own)) finish(place, which, target, own);
  }

 private:
  [[nodiscard]] SOFTFUSE_INLINE bool is_ignored(int64_t row, const Targets::OfRow& target) const {
    return target.ignored && (targets.per_row == 1 || targets.ignores(rows, row));
  }

  SOFTFUSE_INLINE void finish(int64_t place, int64_t which, const Targets::OfRow& target,
                              const RowTotals& whole) const {
    const double max = whole.totals.max;
    const double* sums = whole.totals.sums;
    const double sum = sums[Sums::kTies] + sums[Sums::kWeight];
    const double rest = (sums[Sums::kTies] - 1) + sums[Sums::kWeight];
    const bool empty = sum == 0 && masking.given;
    const double log_sum = empty ? 0 : std::log1p(rest);

    const double hard = 1 - targets.smoothing;
    const double soft = sums[Sums::kVisible] > 0 ? targets.smoothing / sums[Sums::kVisible] : 0;
    const double mass = hard * sums[Sums::kMass] + soft * sums[Sums::kSpread];
    const double logsumexp = max + log_sum;
    double loss = weighted(hard, sums[Sums::kMassGap]) + weighted(soft, sums[Sums::kSpreadGap]) +
                  weighted(mass, log_sum) + weighted(targets.z_loss, logsumexp * logsumexp);
    double mean_gap = entropy.present() && !empty ? sums[Sums::kWeightGap] / sum : 0;
    if (std::isnan(target.weight) || std::isnan(log_sum)) loss = mean_gap = kNaN<double>;
    if (target.ignored) loss = 0;

    // A row with a bad index has spoilt the mean, but the other rows keep their gradients.
    const bool counts_once = !targets.are_indices || std::isnan(target.weight);
    const int64_t row = targets.order.row_at(place);
    write_loss(rows, row, place, which, tokens ? 0 - loss : loss,
               counts_once ? 1 : sums[Sums::kMass]);
    if (which > 0) return;
    const bool counts = !is_ignored(row, target);
    if (!counts) mean_gap = 0;
    if (entropy.present()) entropy.write(rows, row, counts ? log_sum + mean_gap : 0);
    if (predictions.present()) *predictions.at<int64_t>(rows, row) = whole.best.result();
    if (!targets.saved.present()) return;
    targets.saved.write(
        rows, row,
        {max, rest, tokens ? mean_gap : mass, targets.smoothing > 0 ? sums[Sums::kVisible] : 1});
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void take_target(int64_t place, const Targets::OfRow& target,
                                   LossTotals& totals) const {
    const SourceRow<Real> row = targets.row_at<Real>(*this, place);
    const Real score =
        target_scores != nullptr ? target_scores[place] : score_at<Fragment>(row, target.index);
    if (leaves_out_target) {
      const auto others = static_cast<Real>(totals.max);
      const Real max = max_or_nan(others, score);
      if (max != others) Sums::shift<double>(totals.sums, max - totals.max, exp_below(others, max));
      totals.max = max;
      const double weight = exp_below(score, shift_for(max));
      totals.sums[Sums::kTies] += score == max ? weight : 0;
      totals.sums[Sums::kWeight] += score == max ? 0 : weight;
      totals.sums[Sums::kWeightGap] += weighted(weight, totals.max - score);
    }
    add_target(totals, target, score);
  }

  [[nodiscard]] SOFTFUSE_INLINE LossTotals totals_of(int64_t place) const {
    if (!states.present()) return chunks.of_row(place);
    LossTotals totals{.max = states.max.read(rows, place)};
    totals.sums[Sums::kWeight] = states.sum.read(rows, place);
    return totals;
  }
};

// Finds a problem's `bests`. An item is every so many-th fragment of a row.
struct BestMap {
  LossProblem problem{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const {
    return problem.rows.count * problem.best_parts;
  }
  [[nodiscard]] int64_t cost() const { return 64 + problem.length() / problem.best_parts; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    int64_t place = item;
    const int64_t part = take_digit(place, problem.best_parts);
    problem.bests[item] =
        problem.wide ? find<double, Fragment>(place, part) : find<float, Fragment>(place, part);
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE Best find(int64_t place, int64_t part) const {
    const auto row = problem.reduce_row<Real>(place);
    Best best;
    for (int64_t first = part * Fragment::kSize; first < row.visible.last;
         first += problem.best_parts * Fragment::kSize) {
      const auto size = static_cast<int>(clamped(row.visible.last - first, 0, Fragment::kSize));
      const Fragment fragment(problem.entries, first, size);
      Real keys[Fragment::kSize];
      problem.read<Until::kRanking>(row, fragment, keys);
      best.take(fragment, keys);
    }
    return best;
  }
};

}  // namespace softfuse
