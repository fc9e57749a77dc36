// The divergence between a student's probabilities p and a teacher's q.
//
// With the mixture m = beta q + (1 - beta) p, it is beta KL(q || m) + (1 - beta) KL(p || m), and
// the gradient of a student's score is (1 - beta) p (log(p / m) - KL(p || m)). At beta = 0 and 1
// that would vanish, and the loss is KL(q || p) and KL(p || q).
#pragma once

#include "core/loss/totals.h"

namespace softfuse {

// A chunk's share of its row's totals, as a fused product leaves it.
struct LossChunk {
  static constexpr int kLength = 256;

  float max;
  float sum;
  float gaps;  // Their sum: for an entropy each times its weight, and for smoothing as they are.
};

// One model's log-probabilities.
struct Distribution : ScoreSource {
  // If set, x holds each score less the max of its chunk. A fragment then lies in one chunk.
  const LossChunk* maxima = nullptr;

  template <class Real>
  struct Row : SourceRow<Real> {
    Normaliser<Real> normaliser;
    int64_t first_chunk;
  };

  // Without its normaliser.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Row<Real> row_at(const Targets& targets, int64_t place) const {
    return {targets.row_at<Real>(*this, place), {}, place * ceil_div(length(), LossChunk::kLength)};
  }

  // From a row's max, and its sum less 1. Each thread takes this logarithm, so it is not in double.
  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Normaliser<Real> normaliser_of(Real max, Real rest) const {
    if (masking.given && max == -kInfinity<Real>) return {};
    return {.max = max, .factor = max < kInfinity<Real> ? std::log1p(rest) : kNaN<Real>};
  }

  template <class Real>
  SOFTFUSE_INLINE void normalise_by(const SavedRows& saved, Row<Real>& row) const {
    row.normaliser = normaliser_of(static_cast<Real>(saved.max.read(rows, row.index)),
                                   static_cast<Real>(saved.rest.read(rows, row.index)));
  }

  // From the values of x, which are loaded apart so that both models' are in flight together.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void to_logs(const Row<Real>& row, const Fragment& fragment, Real* values,
                               std::type_identity_t<Real>* slopes = nullptr) const {
    Normaliser<Real> normaliser = row.normaliser;
    if (maxima == nullptr) {
      score(row, fragment, values, slopes);
    } else {
      const auto chunk = static_cast<unsigned>(fragment.entry(0)) / LossChunk::kLength;
      normaliser.max -= shift_for(maxima[row.first_chunk + chunk].max);
      fragment.hide(values);
    }
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) values[i] = normaliser.log_probability(values[i]);
  }
};

// Between pieces of a row, they travel as the first two of a loss's sums.
struct DivergenceSums {
  enum : std::uint8_t { kStudent, kTeacher, kCount };  // Their KL from the mixture.

  // The max is never raised.
  template <class Real>
  SOFTFUSE_INLINE static void shift(Real* /*sums*/, Real /*step*/, Real /*rescale*/) {}
};

// A row reduction that measures the loss from both models' saved states, and a map that then
// finishes each row; or one that writes the gradient. Pass::kWhole finds and saves the states too.
struct DivergenceProblem : Distribution, LossOutput {
  using Sums = DivergenceSums;
  static constexpr bool kApplies = true;

  Targets targets{};
  Distribution teacher{};
  SavedRows teacher_saved{};
  double beta = 0;
  bool mixes = false;  // Beta is neither 0 nor 1.
  ChunkTotals<Sums> chunks{};

  Operand row_upstream{};  // By default 1.
  Operand denominator{};
  Matrix x_gradient{};

  template <class Real>
  struct Row : Distribution::Row<Real> {
    Distribution::Row<Real> teacher;
    int64_t second_offset;
    int64_t gradient_offset;
  };

  template <class Real>
  struct Coefficients {
    Real factor;  // From upstream.
    Real mean;    // KL(p || m).
    bool silent;
  };

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Row<Real> unnormalised_row(int64_t place) const {
    Row<Real> row{row_at<Real>(targets, place), teacher.row_at<Real>(targets, place), 0,
                  x_gradient.offset(rows, place)};
    row.second_offset = row.teacher.x_offset;
    if (targets.ignores(rows, row.index)) row.visible = {};
    return row;
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Row<Real> reduce_row(int64_t place) const {
    Row<Real> row = unnormalised_row<Real>(place);
    normalise_by<Real>(targets.saved, row);
    teacher.normalise_by(teacher_saved, row.teacher);
    return row;
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Span measured(const Row<Real>& row) const {
    return row.visible;
  }
  [[nodiscard]] SOFTFUSE_INLINE const Matrix& second_input() const { return teacher.x; }

  // Calls `add(which, term)` for each of the sums that beta needs. `term(slot)` is a slot's share.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment, class Add>
  SOFTFUSE_INLINE void add_terms(const Row<Real>& row, const Fragment& fragment,
                                 const Add& add) const {
    Entries<Real, Fragment::kSize> each;
    compare(row, visible_part(row, fragment), each);
    // The differences of the probabilities add up to 0. With them each term is positive, and an
    // error in either normaliser counts only as its square.
    const auto kl = [](const Real* own, const Real* other, const Real* ratios) {
      return [=](int i) { return weighted(own[i], ratios[i]) + (other[i] - own[i]); };
    };
    if (mixes) {
      add(Sums::kStudent, [&](int i) { return weighted(each.p[i], each.student[i]); });
      add(Sums::kTeacher, [&](int i) { return weighted(each.q[i], each.teacher[i]); });
    } else if (beta == 0) {
      add(Sums::kTeacher, kl(each.q, each.p, each.teacher));
    } else {
      add(Sums::kStudent, kl(each.p, each.q, each.student));
    }
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  [[nodiscard]] SOFTFUSE_INLINE Totals<Real, Sums> measure(const Row<Real>& row,
                                                           const Fragment& fragment) const {
    Totals<Real, Sums> totals;
    add_terms(row, fragment, [&](int which, const auto& term) {
      totals.sums[which] = sum_over<Real>(fragment, term);
    });
    return totals;
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count; }
  static int64_t cost() { return 64; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t place) const {
    const int64_t row = targets.order.row_at(place);
    const bool counts = !targets.ignores(rows, row);
    RowTotals own;
    double* sums = own.totals.sums;
    if (progress.measures && counts) {
      const auto measured = chunks.of_row(place);
      for (int i = 0; i < Sums::kCount; ++i) sums[i] = measured.sums[i];
    }
    if (!progress.advance(targets, place, 0, own)) return;
    write_row(row, place, sums, counts);
    if (targets.saved.present()) targets.saved.extra.write(rows, row, sums[Sums::kStudent]);
  }

  // From the sums of a whole row.
  SOFTFUSE_INLINE void write_row(int64_t row, int64_t place, const double* sums,
                                 bool counts) const {
    const double loss = mixes ? beta * sums[Sums::kTeacher] + (1 - beta) * sums[Sums::kStudent]
                              : sums[Sums::kTeacher] + sums[Sums::kStudent];
    write_loss(rows, row, place, 0, loss < 0 ? 0 : loss, counts ? 1 : 0);
  }

  template <class Real>
  [[nodiscard]] SOFTFUSE_INLINE Coefficients<Real> from_saved(int64_t place) const {
    const int64_t row = targets.order.row_at(place);
    const double divisor = denominator.present() ? denominator.number_at(0) : 1;
    const double from = row_upstream.present() ? row_upstream.read(rows, row) : 1;
    return {.factor = static_cast<Real>(from / divisor * (mixes ? 1 - beta : 1)),
            .mean = static_cast<Real>(targets.saved.extra.read(rows, row)),
            .silent = divisor == 0 || from == 0 || targets.ignores(rows, row)};
  }

  // Of the size of a row's gradients, but for the scores' slope.
  [[nodiscard]] SOFTFUSE_INLINE double bound(int64_t place) const {
    const auto with = from_saved<double>(place);
    return with.silent ? 0 : std::fabs(with.factor) * (2 * with.mean + 1);
  }

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void apply(const Row<Real>& row, const Coefficients<Real>& with,
                             const Fragment& fragment) const {
    const auto for_each_slot = [&](const auto& visit) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) visit(i);
    };
    Entries<Real, Fragment::kSize> each;
    Real* gradients = each.student;
    const Fragment seen = visible_part(row, fragment);
    if (with.silent || seen.is_empty()) {
      for_each_slot([&](int i) { gradients[i] = 0; });
    } else {
      compare(row, seen, each);
      const Real factor = with.factor * row.scorer.linear_slope();
      const Real mean = with.mean;
      if (beta == 0) {
        for_each_slot([&](int i) { gradients[i] = (each.p[i] - each.q[i]) * factor; });
      } else {
        for_each_slot(
            [&](int i) { gradients[i] = weighted(each.p[i], each.student[i] - mean) * factor; });
      }
      if (masking.given || row.scorer.caps()) {
        for_each_slot([&](int i) {
          gradients[i] = is_hidden(each.slopes[i]) ? 0 : gradients[i] * each.slopes[i];
        });
      }
    }
    fragment.store(x_gradient, row.gradient_offset, gradients);
  }

 private:
  template <class Real, int kSize>
  struct Entries {
    Real p[kSize];
    Real q[kSize];
    Real student[kSize];  // log(p / m)...
    Real teacher[kSize];  // ...and log(q / m), where m is the other model's in a KL.
    Real slopes[kSize];
  };

  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void compare(const Row<Real>& row, const Fragment& fragment,
                               Entries<Real, Fragment::kSize>& each) const {
    fragment.load(x, row.x_offset, each.student);
    fragment.load(teacher.x, row.teacher.x_offset, each.teacher);
    to_logs(row, fragment, each.student, each.slopes);
    teacher.to_logs(row.teacher, fragment, each.teacher);
    fragment.exp(each.student, Real{0}, each.p);
    fragment.exp(each.teacher, Real{0}, each.q);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      each.teacher[i] -= each.student[i];  // NaN where both are ruled out, and so weigh nothing.
      each.student[i] = -each.teacher[i];
    }
    if (mixes) mix(fragment, each);
  }

  // From log(p / q) and log(q / p). The mixture is taken over the larger of the two, so that it
  // cannot underflow, and is exactly 1 where they are equal.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void mix(const Fragment& fragment, Entries<Real, Fragment::kSize>& each) const {
    const auto of_teacher = static_cast<Real>(beta < FLT_MIN ? FLT_MIN : beta);
    const auto of_student = static_cast<Real>(1 - beta);
    Real mixture[Fragment::kSize];
    mixture[0] = 0;  // For a compiler that thinks the fragment may have no slots.
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) mixture[i] = -std::fabs(each.teacher[i]);
    fragment.exp(mixture, Real{0}, mixture);
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      const Real ratio = each.teacher[i];
      const Real sum = ratio > 0 ? std::fma(of_student, mixture[i], of_teacher)
                                 : std::fma(of_teacher, mixture[i], of_student);
      mixture[i] = ratio == 0 ? 1 : sum;
    }
    fragment.log(mixture, /*roughly=*/maxima != nullptr);  // Those scores have 16 bits.
    SOFTFUSE_UNROLL
    for (int i = 0; i < fragment.count(); ++i) {
      each.student[i] = (each.student[i] > 0 ? 0 : each.student[i]) - mixture[i];
      each.teacher[i] = (each.teacher[i] > 0 ? 0 : each.teacher[i]) - mixture[i];
    }
  }
};

}  // namespace softfuse
