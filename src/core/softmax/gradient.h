// Every backward pass over rows of scores.
//
// With p an entry's probability, u what comes from upstream for it, and w its class weight, the
// gradient of its score is always
//
//   p * (weight + gap * (max - score) + u) + direct * u + uniform * w + (hit at the target)
//
// with a few coefficients for each row, and with u in the first bracket for softmax alone. The
// score options then carry that back to x, the mask and the temperature.
//
// At the target of a confident row, p * weight and the hit cancel. What is left of them is then a
// coefficient of its own.
#pragma once

#include "core/loss/targets.h"
#include "core/topk/topk.h"
#include "core/totals.h"

namespace softfuse {

// The operation whose gradient is wanted. Top-k is one of the first two, with a sparse upstream.
enum class Forward : std::uint8_t {
  kSoftmax,
  kLogSoftmax,
  kLogSumExp,
  kState,
  kCrossEntropy,
  kTokenLogProbs
};

template <class Real>
struct Coefficients {
  Real max = 0;
  Real inverse_sum = 0;
  Real weight = 0;
  Real gap = 0;
  Real direct = 0;
  Real uniform = 0;
  Real hit = 0;
  Real top_score = kNaN<Real>;  // The max, in a confident row. A target that has it gets...
  Real top = 0;                 // ...this. With `direct`, this and weight + direct * u.
  bool silent = false;          // The row's gradient is 0, whatever it holds.
  int64_t target = -1;  // Last, since nvcc stores a struct that ends in padding byte by byte.

  // From p times its bracket.
  [[nodiscard]] SOFTFUSE_INLINE Real at_target(Real score, Real usual) const {
    return score == top_score ? top : usual + hit;
  }
};

struct GradientSums {
  enum : std::uint8_t {
    kWeight,    // exp(score - max)...
    kDot,       // ...and that times u.
    kUpstream,  // u alone.
    kCount
  };

  template <class Real>
  SOFTFUSE_INLINE static void shift(Real* sums, Real /*step*/, Real rescale) {
    sums[kWeight] *= rescale;
    sums[kDot] *= rescale;
  }
};

// A row reduction; and, between its two passes, a map that finds each row's coefficients.
struct GradientProblem : ScoreSource {
  using Sums = GradientSums;
  static constexpr bool kApplies = true;

  Forward forward = Forward::kSoftmax;
  bool from_output = false;   // x holds the forward pass's result.
  Matrix upstream{};          // Of each entry, or of each chosen one.
  Operand row_upstream{};     // Of a reduction or a loss, by default 1; or of a given state's sum.
  int64_t upstream_step = 0;  // From that of one of a row's targets to the next.
  bool leaves_hits = false;   // Of several targets, to a HitMap.
  Operand entropy_upstream{};
  Operand denominator{};  // Of a mean.
  StateOperand state{};   // Given to softmax, or found by a reduction.
  Targets targets{};
  Chosen chosen{};

  Matrix x_gradient{};
  Matrix target_gradient{};
  double* temperature_terms = nullptr;  // For each chunk.
  double* state_terms = nullptr;        // For each row.

  ChunkTotals<Sums> chunks{};
  void* coefficients = nullptr;  // Of each row, in the arithmetic type; null if not kept.

  [[nodiscard]] SOFTFUSE_INLINE bool needs_totals() const {
    return forward <= Forward::kLogSoftmax;
  }
  [[nodiscard]] SOFTFUSE_INLINE bool logs() const { return forward == Forward::kLogSoftmax; }
  [[nodiscard]] SOFTFUSE_INLINE bool holds_probabilities() const { return from_output && !logs(); }
  [[nodiscard]] SOFTFUSE_INLINE const Matrix& second_input() const {
    return needs_totals() && !chosen.active ? upstream : targets.probabilities;
  }

  // An entry with this in x is a constant of the result, so nothing flows back from it. As in
  // PyTorch, a call without masking options has none.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Real constant_entry() const {
    if (!masking.given) return kNaN<Real>;
    return holds_probabilities() ? 0 : -kInfinity<Real>;
  }

  template <class Real>
  struct Row : SourceRow<Real> {
    int64_t second_offset;
    int64_t gradient_offset;
    RowDropout dropout;
  };

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Row<Real> reduce_row(int64_t place) const {
    const Matrix& second = second_input();
    return {targets.row_at<Real>(*this, place), second.present() ? second.offset(rows, place) : 0,
            x_gradient.offset(rows, place), dropout.active ? dropout_of(place) : RowDropout{}};
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Span measured(const Row<Real>& row) const {
    return row.visible;
  }

  template <class Real, int kSize>
  struct Entries {
    Real scores[kSize];
    Real slopes[kSize];
    Real upstream[kSize];
    Real gradients[kSize];  // Of the scores.
  };

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE Totals<Real, Sums> measure(const Row<Real>& row,
                                                           const Fragment& fragment) const {
    Entries<Real, Fragment::kSize> entries;
    read_entries(row, fragment, entries);
    Totals<Real, Sums> totals{.max = from_output ? 0 : fragment.max(entries.scores)};
    Real* weights = entries.scores;
    if (!from_output) {
      fragment.exp(entries.scores, shift_for(totals.max), weights);
      totals.sums[Sums::kWeight] = fragment.sum(weights);
    }
    if (logs()) {
      totals.sums[Sums::kUpstream] = fragment.sum(entries.upstream);
    } else {
      totals.sums[Sums::kDot] =
          sum_over<Real>(fragment, [&](int i) { return weights[i] * entries.upstream[i]; });
    }
    return totals;
  }

  [[nodiscard]] SOFTFUSE_INLINE bool keeps_anything() const {
    return state_terms != nullptr || coefficients != nullptr;
  }

  // For softmax and log_softmax. The caller that `leads` also keeps what later steps need.
  template <class Real, class Wider>
  [[nodiscard]] SOFTFUSE_INLINE Coefficients<Real> from_totals(int64_t row,
                                                               const Totals<Wider, Sums>& totals,
                                                               bool leads) const {
    const bool given = state.present();
    const auto whole = given ? state.read<Wider>(rows, row)
                             : State<Wider>::from(totals.max, totals.sums[Sums::kWeight]);
    const Wider sum = total(whole.sum);
    Coefficients<Real> result{.max = from_output ? 0 : static_cast<Real>(whole.max),
                              .inverse_sum = from_output ? 1 : static_cast<Real>(1 / sum),
                              .direct = logs() ? Real{1} : Real{0},
                              .silent = masking.given && sum == 0 && (given || !from_output)};
    Wider dot = logs() ? totals.sums[Sums::kUpstream] : totals.sums[Sums::kDot];
    if (!logs() && !from_output) dot = dot * exp_below(totals.max, shift_for(whole.max)) / sum;
    if (!given) result.weight = static_cast<Real>(-dot);
    if (row_upstream.present())
      result.weight = static_cast<Real>(static_cast<Wider>(row_upstream.read(rows, row)) * sum);
    if (leads && state_terms != nullptr) state_terms[row] = result.silent ? 0 : -dot / sum;
    if (leads && coefficients != nullptr) kept<Real>(row) = result;
    return result;
  }

  // For the operations whose forward pass kept all that is needed.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Coefficients<Real> from_saved(int64_t place) const {
    const int64_t row = targets.order.row_at(place);
    if (is_loss()) return of_loss<Real>(row);
    const State<double> own = state.read<double>(rows, row);
    const double sum = total(own.sum);
    const double from = upstream_of(row);
    return {.max = static_cast<Real>(own.max),
            .inverse_sum = static_cast<Real>(1 / sum),
            .weight = static_cast<Real>(forward == Forward::kState ? from * sum : from),
            .silent = sum == 0};
  }

  // Of the size of a loss's gradients in a row, but for the scores' slope.
  [[nodiscard]] SOFTFUSE_INLINE double bound(int64_t place) const {
    const Coefficients<double> with = from_saved<double>(place);
    const double spread = weighted(
        with.uniform, targets.saved.count_or_factor.read(rows, targets.order.row_at(place)));
    return with.silent ? 0
                       : std::fabs(with.weight) + std::fabs(with.gap) + std::fabs(with.hit) +
                             std::fabs(spread);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Coefficients<Real>& kept(int64_t row) const {
    return static_cast<Coefficients<Real>*>(coefficients)[row];
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  static int64_t cost() { return 64; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    if (wide) {
      keep_coefficients<double>(row);
    } else {
      keep_coefficients<float>(row);
    }
  }

  // Writes a fragment's gradients, and returns its share of the sum of gradient * score.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE Real apply(const Row<Real>& row, const Coefficients<Real>& with,
                                           const Fragment& fragment) const {
    Entries<Real, Fragment::kSize> entries;
    differentiate(row, with, fragment, entries);
    Real* gradients = entries.gradients;
    Real moment = 0;
    if constexpr (!Fragment::kOnlyX) {
      if (temperature_terms != nullptr) {
        const Real pivot = sums_to_zero() ? with.max : 0;
        moment = sum_over<Real>(fragment, [&](int i) {
          const Real score = entries.scores[i];
          return score == -kInfinity<Real> ? 0 : weighted(gradients[i], score - pivot);
        });
      }
      if (target_gradient.present()) write_target_gradient(row, with, fragment, entries);
      if (!x_gradient.present()) return moment;
    }
    if (row.scorer.caps()) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) {
        gradients[i] = is_hidden(entries.slopes[i]) ? 0 : gradients[i] * entries.slopes[i];
      }
    }
    if (const Real slope = row.scorer.linear_slope(); slope != 1) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) gradients[i] *= slope;
    }
    fragment.store(x_gradient, row.gradient_offset, gradients);
    return moment;
  }

  SOFTFUSE_INLINE void keep_moment(int64_t row, int64_t chunk, double moment) const {
    temperature_terms[row * chunks.per_row + chunk] = -moment / temperature.read(rows, row);
  }

  // Fills `entries`, as far as the gradients of the scores.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void differentiate(const Row<Real>& row, const Coefficients<Real>& with,
                                     const Fragment& fragment,
                                     Entries<Real, Fragment::kSize>& entries) const {
    const auto for_each_slot = [&](const auto& visit) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) visit(i);
    };
    const Real* scores = entries.scores;
    Real* gradients = entries.gradients;
    if (with.silent || visible_part(row, fragment).is_empty()) {
      for_each_slot([&](int i) {
        entries.scores[i] = entries.slopes[i] = -kInfinity<Real>;
        gradients[i] = 0;
      });
      return;
    }
    read_entries(row, fragment, entries);
    if (!Fragment::kOnlyX && holds_probabilities()) {
      for_each_slot([&](int i) { gradients[i] = scores[i]; });
    } else {
      fragment.exp(scores, with.max, gradients);
    }

    // By value, so that the compiler knows that writing a gradient leaves them alone.
    const Coefficients<Real> own = with;
    const Real max = own.max;
    const Real inverse_sum = own.inverse_sum;
    const Real weight = own.weight;
    const Real gap = own.gap;
    if (!Fragment::kOnlyX && forward == Forward::kSoftmax) {
      for_each_slot([&](int i) { gradients[i] *= inverse_sum * (weight + entries.upstream[i]); });
    } else if (gap != 0) {
      for_each_slot([&](int i) {
        gradients[i] = weighted(gradients[i], inverse_sum * (weight + gap * (max - scores[i])));
      });
    } else {
      for_each_slot([&](int i) { gradients[i] *= inverse_sum * weight; });
    }
    if (!Fragment::kOnlyX && own.direct != 0) {
      for_each_slot([&](int i) {
        const Real hit = own.direct * entries.upstream[i];
        gradients[i] = scores[i] == own.top_score ? (weight + hit) + own.top : gradients[i] + hit;
      });
    }
    if (const int64_t at = own.target - fragment.entry(0); at >= 0 && at < fragment.count()) {
      for_each_slot([&](int i) {
        const Real at_target = own.at_target(scores[i], gradients[i]);
        gradients[i] = i == static_cast<int>(at) ? at_target : gradients[i];
      });
    }
    if (own.uniform != 0) {
      Real class_weights[Fragment::kSize];
      targets.read_weights(fragment, class_weights);
      for_each_slot([&](int i) { gradients[i] += own.uniform * class_weights[i]; });
    }
    if constexpr (!Fragment::kOnlyX) {
      if (from_output && masking.mask.present() && std::isnan(fragment.sum(gradients))) {
        find_masked(row, visible_part(row, fragment), entries.slopes);
      }
    }
    if (masking.given || chosen.renormalize) {
      for_each_slot([&](int i) { gradients[i] = is_hidden(entries.slopes[i]) ? 0 : gradients[i]; });
    }
  }

 private:
  [[nodiscard]] SOFTFUSE_INLINE bool is_loss() const { return forward >= Forward::kCrossEntropy; }

  [[nodiscard]] SOFTFUSE_INLINE double upstream_of(int64_t row, int64_t which = 0) const {
    if (!row_upstream.present()) return 1;
    return row_upstream.number_at(row_upstream.offset(rows, row) + which * upstream_step);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Coefficients<Real> of_loss(int64_t row) const {
    const State<double> own = targets.saved.state(rows, row);
    const double inverse_sum = 1 / total(own.sum);
    const double divisor = denominator.present() ? denominator.number_at(0) : 1;
    const double extra = targets.saved.extra.read(rows, row);
    const double from = upstream_of(row) / divisor;
    Targets::OfRow target = targets.of(*this, row);
    // Under a max of +inf, weights of 0 would silence the row's NaN.
    Coefficients<Real> result{
        .max = static_cast<Real>(std::isnan(inverse_sum) ? inverse_sum : own.max),
        .inverse_sum = static_cast<Real>(inverse_sum)};
    double hit = from;
    double excess = 0;  // Of the weight over minus the hit.
    if (forward == Forward::kTokenLogProbs) {
      if (targets.per_row > 1) {
        hit = add_up_hits(row, target, result.hit) / divisor;
        result.hit /= static_cast<Real>(divisor);
        result.direct = static_cast<Real>(1 / divisor);
      }
      const double gap =
          entropy_upstream.present() ? entropy_upstream.read(rows, row) / divisor : 0;
      result.gap = static_cast<Real>(gap);
      excess = -weighted(gap, extra);
    } else {
      const double hard = -from * (1 - targets.smoothing);
      hit = hard * target.weight;
      if (targets.z_loss != 0) excess = from * (2 * targets.z_loss * logsumexp_of(own));
      // Otherwise the mass is the target's weight, but rounded. A shard lacks another's target.
      if (targets.smoothing > 0 || target.index < 0) excess += from * extra + hit;
      if (targets.probabilities.present()) result.direct = static_cast<Real>(hard);
      if (targets.smoothing > 0) {
        const double visible = targets.saved.count_or_factor.read(rows, row);
        result.uniform = static_cast<Real>(-from * targets.smoothing / visible);
      }
    }
    const double weight = std::isnan(target.weight) ? kNaN<double> : excess - hit;
    result.weight = static_cast<Real>(weight);
    if (result.direct == 0) result.hit = static_cast<Real>(hit);
    if (own.sum.rest >= 0 && own.sum.rest < 1) result.top_score = result.max;
    result.top =
        static_cast<Real>((result.direct == 0 ? excess : 0) - weight * own.sum.rest * inverse_sum);
    result.silent = (total(own.sum) == 0 && masking.given) || target.ignored || divisor == 0;
    result.target = target.index;
    return result;
  }

  // Makes one target of a row's several, whose hits are u. `sizes` gets the sum of theirs.
  template <class Real>
  SOFTFUSE_INLINE double add_up_hits(int64_t row, Targets::OfRow& all, Real& sizes) const {
    double sum = 0;
    all = {.weight = 0, .ignored = true};
    SOFTFUSE_ROLLED
    for (int64_t which = 0; which < targets.per_row; ++which) {
      const Targets::OfRow each = targets.of(*this, row, which);
      const double hit = each.ignored ? 0 : upstream_of(row, which);
      all = {.weight = all.weight + each.weight, .ignored = all.ignored && each.ignored};
      sum += hit;
      sizes += static_cast<Real>(std::fabs(hit));
    }
    return sum;
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void read_hits(int64_t row, const Fragment& fragment, Real* hits) const {
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) hits[i] = 0;
    SOFTFUSE_ROLLED
    for (int64_t which = 0; which < targets.per_row && !leaves_hits; ++which) {
      const int64_t index = targets.of(*this, row, which).index;
      const int64_t at = index - fragment.entry(0);
      if (index < 0 || at < 0 || at >= fragment.count()) continue;
      const auto hit = static_cast<Real>(upstream_of(row, which));
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) hits[i] += i == static_cast<int>(at) ? hit : 0;
    }
  }

  // Whether a row's gradients do, because a shift of its scores changes no result. Measuring the
  // scores from their max then spares the temperature's gradient most of its cancellation.
  [[nodiscard]] SOFTFUSE_INLINE bool sums_to_zero() const {
    return state.present() ? needs_totals() && row_upstream.present() : targets.z_loss == 0;
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void read_entries(const Row<Real>& row, const Fragment& fragment,
                                    Entries<Real, Fragment::kSize>& entries) const {
    const Fragment seen = visible_part(row, fragment);
    Real* scores = entries.scores;
    Real* slopes = entries.slopes;
    seen.load(x, row.x_offset, scores);
    if constexpr (!Fragment::kOnlyX) {
      if (second_input().present()) seen.load(second_input(), row.second_offset, entries.upstream);
    }
    if (Fragment::kOnlyX || !from_output) {
      score(row, seen, scores, slopes);
    } else {
      const Real nothing = logs() ? -kInfinity<Real> : 0;
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) {
        slopes[i] = seen.holds(i) ? 1 : -1;
        scores[i] = seen.holds(i) ? scores[i] : nothing;
      }
    }
    if constexpr (!Fragment::kOnlyX) finish_upstream(row, seen, entries);
  }

  // A masked entry's result silences its gradient, but not in a row of NaN. Then the mask is read.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void find_masked(const Row<Real>& row, const Fragment& fragment,
                                   Real* slopes) const {
    Real mask[Fragment::kSize];
    fragment.load(masking.mask, row.mask_offset, mask);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i)
      slopes[i] = mask[i] == -kInfinity<Real> ? -1 : slopes[i];
  }

  // Makes u from what was loaded for it.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void finish_upstream(const Row<Real>& row, const Fragment& fragment,
                                       Entries<Real, Fragment::kSize>& entries) const {
    Real* from = entries.upstream;
    if (chosen.active) {
      read_chosen(row, fragment, entries);
    } else if (needs_totals()) {
      if (dropout.active) {
        const auto scale = static_cast<Real>(dropout.scale);
        row.dropout.for_each(fragment.entry(0), fragment.count(),
                             [&](int i, bool dropped) { from[i] = dropped ? 0 : from[i] * scale; });
      }
      const Real constant = constant_entry<Real>();
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) {
        from[i] = is_hidden(entries.slopes[i]) || entries.scores[i] == constant ? 0 : from[i];
      }
    } else if (targets.per_row > 1) {
      read_hits(row.index, fragment, from);
    } else if (targets.probabilities.present() && targets.class_weight.present()) {
      Real class_weights[Fragment::kSize];
      fragment.load(targets.class_weight, 0, class_weights);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) from[i] *= class_weights[i];
    }
  }

  // To renormalize is to hide the entries that were not chosen.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void read_chosen(const Row<Real>& source, const Fragment& fragment,
                                   Entries<Real, Fragment::kSize>& entries) const {
    const int64_t row = source.index;
    Real ranked[Fragment::kSize];
    fragment.load(x, source.x_offset, ranked);
    score<Until::kRanking>(source, fragment, ranked);
    const Real lowest =
        chosen.k == 0 ? kNaN<Real> : static_cast<Real>(chosen.scores[(row + 1) * chosen.k - 1]);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      const Real score = ranked[i];
      const bool may_be = score >= lowest && score > -kInfinity<Real>;
      const int64_t place =
          may_be ? chosen.place_of(rows, row, fragment.entry(i), score) : chosen.k;
      entries.upstream[i] = 0;
      if (place < chosen.k) {
        entries.upstream[i] = static_cast<Real>(
            upstream.number_at(upstream.offset(rows, row) + place * upstream.entries.step[0]));
      } else if (chosen.renormalize && !std::isnan(score)) {
        entries.scores[i] = entries.slopes[i] = -kInfinity<Real>;
      }
    }
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void write_target_gradient(const Row<Real>& row, const Coefficients<Real>& with,
                                             const Fragment& fragment,
                                             const Entries<Real, Fragment::kSize>& entries) const {
    const Normaliser<Real> logs{.max = with.max, .factor = -std::log(with.inverse_sum)};
    Real results[Fragment::kSize];
    targets.read_weights(fragment, results);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      const Real weight = is_hidden(entries.slopes[i]) ? 0 : with.direct * results[i];
      results[i] = weighted(weight, logs.log_probability(entries.scores[i]));
    }
    fragment.store(target_gradient, target_gradient.offset(rows, row.index), results);
  }

  template <class Real>
  SOFTFUSE_INLINE void keep_coefficients(int64_t row) const {
    kept<Real>(row) =
        needs_totals() ? from_totals<Real>(row, chunks.of_row(row), true) : from_saved<Real>(row);
  }
};

// Writes the gradient at each of a row's several targets again, with its hit. The pass over the row
// then need not look for them.
struct HitMap {
  GradientProblem problem{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const {
    return problem.rows.count * problem.targets.per_row;
  }
  [[nodiscard]] int64_t cost() const { return 128 + 16 * problem.targets.per_row; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t place = item / problem.targets.per_row;
    const int64_t row = problem.targets.order.row_at(place);
    const int64_t index = problem.targets.of(problem, row, item % problem.targets.per_row).index;
    if (index < 0) return;
    for (int64_t earlier = 0; earlier < item % problem.targets.per_row; ++earlier) {
      if (problem.targets.of(problem, row, earlier).index == index) return;
    }
    const Fragment fragment(problem.entries, index, 1);
    if (problem.wide) {
      write<double>(place, fragment);
    } else {
      write<float>(place, fragment);
    }
  }

 private:
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void write(int64_t place, const Fragment& fragment) const {
    static_cast<void>(
        problem.apply(problem.reduce_row<Real>(place), problem.from_saved<Real>(place), fragment));
  }
};

}  // namespace softfuse
