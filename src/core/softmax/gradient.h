// Every backward pass over rows of scores.
//
// With p an entry's probability, u what comes from upstream for it, and w its class weight, the
// gradient of its score is always
//
//   p * (weight + gap * (max - score) + u) + direct * u + uniform * w + (hit at the target)
//
// with a few coefficients for each row, and with u in the first bracket for softmax alone. The
// score options then carry that back to x, the mask and the temperature.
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
  bool silent = false;  // The row's gradient is 0, whatever it holds.
  int64_t target = -1;  // Last, since nvcc stores a struct that ends in padding byte by byte.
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
  bool from_output = false;  // x holds the forward pass's result.
  Matrix upstream{};         // Of each entry, or of each chosen one.
  Operand row_upstream{};    // Of a reduction or a loss, by default 1; or of a given state's sum.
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
  [[nodiscard]] SOFTFUSE_INLINE Row<Real> reduce_row(int64_t index) const {
    const Matrix& second = second_input();
    return {row<Real>(index), second.present() ? second.offset(rows, index) : 0,
            x_gradient.offset(rows, index), dropout.active ? dropout_of(index) : RowDropout{}};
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
  [[nodiscard]] SOFTFUSE_INLINE Coefficients<Real> from_saved(int64_t row) const {
    const bool is_loss = forward >= Forward::kCrossEntropy;
    const State<double> own = (is_loss ? targets.state : state).read<double>(rows, row);
    const double sum = total(own.sum);
    double from = row_upstream.present() ? row_upstream.read(rows, row) : 1;
    Coefficients<Real> result{
        .max = static_cast<Real>(own.max),
        .inverse_sum = static_cast<Real>(1 / sum),
        .weight = static_cast<Real>(forward == Forward::kState ? from * sum : from),
        .silent = sum == 0 && (masking.given || !is_loss)};
    if (is_loss) {
      const Targets::OfRow target = targets.of(*this, row);
      const double divisor = denominator.present() ? denominator.number_at(0) : 1;
      const double extra = targets.extra.read(rows, row);
      from /= divisor;
      result.target = target.index;
      result.silent = result.silent || target.ignored || divisor == 0;
      if (forward == Forward::kTokenLogProbs) {
        const double gap =
            entropy_upstream.present() ? entropy_upstream.read(rows, row) / divisor : 0;
        result.weight = static_cast<Real>(-from - weighted(gap, extra));
        result.gap = static_cast<Real>(gap);
        result.hit = static_cast<Real>(from);
      } else {
        const double hard = -from * (1 - targets.smoothing);
        const double z = weighted(2 * targets.z_loss, logsumexp_of(own));
        result.weight = static_cast<Real>(from * (extra + z));
        result.hit = static_cast<Real>(hard * target.weight);
        if (targets.probabilities.present()) result.direct = static_cast<Real>(hard);
        if (targets.smoothing > 0) {
          const double visible = targets.visible.read(rows, row);
          result.uniform = static_cast<Real>(-from * targets.smoothing / visible);
        }
      }
      if (std::isnan(target.weight)) result.weight = kNaN<Real>;
    }
    return result;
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
    const auto [max, inverse_sum, weight, gap, direct, uniform, hit, silent, target] =
        Coefficients<Real>(with);
    if (!Fragment::kOnlyX && forward == Forward::kSoftmax) {
      for_each_slot([&](int i) { gradients[i] *= inverse_sum * (weight + entries.upstream[i]); });
    } else if (gap != 0) {
      for_each_slot([&](int i) {
        gradients[i] = weighted(gradients[i], inverse_sum * (weight + gap * (max - scores[i])));
      });
    } else {
      for_each_slot([&](int i) { gradients[i] *= inverse_sum * weight; });
    }
    if (!Fragment::kOnlyX && direct != 0) {
      for_each_slot([&](int i) { gradients[i] += direct * entries.upstream[i]; });
    }
    if (uniform != 0) {
      Real class_weights[Fragment::kSize];
      targets.read_weights(fragment, class_weights);
      for_each_slot([&](int i) { gradients[i] += uniform * class_weights[i]; });
    }
    if (const int64_t at = target - fragment.entry(0); at >= 0 && at < fragment.count()) {
      for_each_slot([&](int i) { gradients[i] += i == static_cast<int>(at) ? hit : 0; });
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

}  // namespace softfuse
