// A product of tiles can spoil a row whose exact result is finite, in two ways. A hidden key's
// weight of 0 does not silence a NaN or an infinity in its value. And an accumulator of large
// values can overflow before it is normalised. Either leaves a number that is not finite, so
// kernels check their accumulators once, at the end, and compute such rows again here: key by key,
// and slowly.
//
// A *team* is the threads that share a row, as a scope with:
//
//   kLanes, lane()     how many they are, and which this is. Each takes one key of a step
//   kColumns           how many columns each of them sums at a time
//   from(value, lane)  another lane's value
#pragma once

#include "core/attention/pages.h"

namespace softfuse {

// Only pages may hold float8, so dense problems get no code for it.
SOFTFUSE_EITHER_SIDE
template <class Real, class Source, class Visit>
SOFTFUSE_INLINE auto visit_dtype_in(const Source& source, const Visit& visit) {
  if constexpr (std::is_same_v<Source, PagedMatrix>) {
    return visit_stored_dtype<Real>(source.first_slot.dtype, visit);
  } else {
    return visit_dtype<Real>(source.dtype, visit);
  }
}

// A weighted sum of some columns of a matrix's rows.
template <class Real, class Team>
class KeySum {
 public:
  static constexpr int kWidth = Team::kLanes * Team::kColumns;

  SOFTFUSE_INLINE void scale(double factor) {
    SOFTFUSE_UNROLL
    for (Compensated& sum : sums_) sum = {sum.rounded * factor, sum.lost * factor};
  }

  // Each lane has the weight of one row, from `first_row` on. Those that do not `count` are not
  // read.
  SOFTFUSE_EITHER_SIDE
  template <class Source>
  SOFTFUSE_INLINE void add(const Source& source, int64_t first_row, Span columns, double weight,
                           bool counts) {
    SOFTFUSE_ROLLED
    for (int lane = 0; lane < Team::kLanes; ++lane) {
      const double own = Team::from(weight, lane);
      if (Team::from(static_cast<int>(counts), lane) == 0) continue;
      const MatrixView row = row_of(source, first_row + lane).cut({0, 1}, columns);
      visit_dtype_in<Real>(source, [&]<class T>(T /*element*/) {
        const T* first = reinterpret_cast<const T*>(row.data);
        for_each_sum(row.columns, [&](int64_t column, Compensated& sum) {
          const double term = own * widen(first[column * row.column_step]);
          const double next = sum.rounded + term;
          sum = {next, sum.lost + (term - (next - sum.rounded))};
        });
      });
    }
  }

  SOFTFUSE_EITHER_SIDE
  template <class Visit>
  SOFTFUSE_INLINE void for_each_column(int64_t columns, const Visit& visit) {
    for_each_sum(columns, [&](int64_t column, const Compensated& sum) {
      visit(column, std::isfinite(sum.rounded) ? sum.rounded + sum.lost : sum.rounded);
    });
  }

 private:
  // One long chain of additions would show in float64.
  struct Compensated {
    double rounded;
    double lost;
  };

  SOFTFUSE_EITHER_SIDE
  template <class Visit>
  SOFTFUSE_INLINE void for_each_sum(int64_t columns, const Visit& visit) {
    SOFTFUSE_UNROLL
    for (int i = 0; i < Team::kColumns; ++i) {
      if (const int column = i * Team::kLanes + Team::lane(); column < columns) {
        visit(column, sums_[i]);
      }
    }
  }

  Compensated sums_[Team::kColumns] = {};
};

// Over the columns of `a`, whose elements are As. Those of `b` are Bs.
template <class A, class B>
SOFTFUSE_INLINE double dot_of(const MatrixView& a, const MatrixView& b) {
  const A* left = reinterpret_cast<const A*>(a.data);
  const B* right = reinterpret_cast<const B*>(b.data);
  double sum = 0;
  SOFTFUSE_ROLLED
  for (int64_t i = 0; i < a.columns; ++i, left += a.column_step, right += b.column_step) {
    sum += static_cast<double>(widen(*left)) * widen(*right);
  }
  return sum;
}

// Of a row of each of two matrices, which have one type unless the first is in pages.
SOFTFUSE_EITHER_SIDE
template <class Real, class Source>
SOFTFUSE_INLINE Real dot_of_rows(const Source& a, int64_t of_a, const MatrixView& b, int64_t of_b) {
  const MatrixView left = row_of(a, of_a);
  const MatrixView right = row_of(b, of_b);
  return static_cast<Real>(visit_dtype_in<Real>(a, [&]<class A>(A /*element*/) {
    if constexpr (std::is_same_v<Source, PagedMatrix>) {
      return visit_dtype<Real>(b.dtype, [&]<class B>(B) { return dot_of<A, B>(left, right); });
    } else {
      return dot_of<A, A>(left, right);
    }
  }));
}

// Row `i` of a work tile's matrix, over the work tile's `keys`. Calls `write(column, value)` for
// each of the work tile's columns. The row's state is right as it is.
SOFTFUSE_EITHER_SIDE
template <class Real, class Team, class Problem, class Write>
SOFTFUSE_INLINE void repair_result(const Problem& problem, const MatmulWorkTile& work_tile,
                                   int64_t i, Span keys, const Write& write) {
  constexpr bool kAttends = std::is_base_of_v<AttentionProblem, Problem>;
  const auto row = problem.template row<Real>(work_tile.matrix * problem.height() + i);
  const auto matrix = [&](const BatchedView& batched) {
    return batched.at(problem.batch, work_tile.matrix);
  };
  const Span own = overlap(work_tile.columns, {0, problem.width()});
  keys = overlap(keys, row.visible);
  [[maybe_unused]] Real k_scale = 1;
  Real v_scale = 1;
  if constexpr (kAttends) {
    k_scale = problem.template k_scale_of<Real>(work_tile, row.index);
    v_scale = problem.template v_scale_of<Real>(work_tile, row.index);
  }
  // The weights then add up to under 1, so not even float64 values overflow their sum.
  const double shrink = 1 / (64 * static_cast<double>(keys.size() + 1));
  SOFTFUSE_ROLLED
  for (int64_t done = 0; done < own.size(); done += KeySum<Real, Team>::kWidth) {
    const Span columns{own.first + done, own.first + done + KeySum<Real, Team>::kWidth};
    KeySum<Real, Team> sums;
    RunningState<double> running;
    if constexpr (kAttends) {
      if (problem.ends_with_sink(work_tile))
        running.add_sink(problem.template sink<Real>(row.index));
    }
    SOFTFUSE_ROLLED
    for (int64_t first = keys.first; first < keys.last; first += Team::kLanes) {
      Real score = -kInfinity<Real>;
      if (const OneEntry key{first + Team::lane()}; key.index < keys.last) {
        if constexpr (kAttends) {
          score =
              k_scale * dot_of_rows<Real>(problem.k_of(work_tile), key.index, matrix(problem.q), i);
        } else {
          key.load(problem.x, row.x_offset, &score);
        }
        problem.score(row, key, &score);
      }
      const double rescale = running.update_max(Team{}.max(score));
      if (rescale != 1) sums.scale(rescale);
      auto weight = exp_below<double>(score, running.shift());
      running.add(Team{}.sum(weight));
      if (problem.dropout.active && problem.dropout_of(row.index).drops(first + Team::lane())) {
        weight = 0;
      }
      const bool counts = score != -kInfinity<Real>;
      if constexpr (kAttends) {
        sums.add(problem.v_of(work_tile), first, columns, weight * shrink, counts);
      } else {
        sums.add(matrix(problem.v), first, columns, weight * shrink, counts);
      }
    }
    // A row that is rightly NaN for want of scores does not get here.
    const auto factor = weighted<double>(
        problem.factor_for(running.sum * shrink, problem.parts > 1 || running.sum == 0), v_scale);
    sums.for_each_column(own.size() - done,
                         [&](int64_t column, double sum) { write(done + column, sum * factor); });
  }
}

// The same for row `i` of a work tile of the gradient of q, which a hidden key can spoil. A row
// whose gradient is rightly not finite stays as it is.
SOFTFUSE_EITHER_SIDE
template <class Real, class Team, class Write>
SOFTFUSE_INLINE void repair_query_gradient(const AttentionGradientProblem& problem,
                                           const FoldWorkTile& work_tile, int64_t i,
                                           const Write& write) {
  SOFTFUSE_ROLLED
  for (int64_t done = 0; done < work_tile.target.columns; done += KeySum<Real, Team>::kWidth) {
    const int64_t first_column = work_tile.columns.first + done;
    const Span columns{first_column, first_column + KeySum<Real, Team>::kWidth};
    KeySum<Real, Team> sums;
    SOFTFUSE_ROLLED
    for (int64_t visit = work_tile.visits.first; visit < work_tile.visits.last; ++visit) {
      const ScoreTile tile = problem.tile(work_tile, visit);
      const auto matrix = [&](const BatchedView& batched) {
        return batched.at(problem.batch, tile.matrix);
      };
      const auto row = problem.row<Real>(tile.matrix * problem.height() + i);
      const RowTerms<Real> terms = problem.terms<Real>(row.index);
      const Span keys = overlap(tile.keys, row.visible);
      if (keys.size() == 0) visit += problem.hidden_visits(tile, row.visible) - 1;
      SOFTFUSE_ROLLED
      for (int64_t first = keys.first; first < keys.last; first += Team::kLanes) {
        Real gradient = 0;
        if (const OneEntry key{first + Team::lane()}; key.index < keys.last) {
          Real score = dot_of_rows<Real>(matrix(problem.q), i, matrix(problem.k), key.index);
          Real slope = 1;
          problem.score(row, key, &score, &slope);
          // It rounds otherwise than the one that the max was measured on.
          if (score > terms.max) score = terms.max;
          gradient = dot_of_rows<Real>(matrix(problem.upstream), i, matrix(problem.v), key.index);
          problem.MatmulGradientSource::differentiate(GradientOf::kA, row, terms, key, &score,
                                                      &slope, &gradient);
        }
        if (!std::isfinite(Team{}.max(std::fabs(gradient)))) return;
        sums.add(matrix(problem.k), first, columns, gradient, gradient != 0);
      }
    }
    sums.for_each_column(work_tile.target.columns - done,
                         [&](int64_t column, double value) { write(done + column, value); });
  }
}

}  // namespace softfuse
