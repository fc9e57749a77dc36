// Up to kColumns neighbouring rows at a time, with a lane for each: for a strided axis, and for
// rows much shorter than a vector.
#include <algorithm>
#include <array>

#include "cpu/isa.h"
#include "cpu/softmax/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/softmax/column_tiles.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// One chunk of a tile in scratch memory: a line of kColumns values for each entry.
template <class Real>
class ColumnChunk {
 public:
  ColumnChunk(const RowProblem& problem, int64_t tile, int64_t chunk, std::byte* scratch)
      : problem_(problem),
        tile_(ColumnTile::at(problem.rows, tile)),
        start_(chunk * kColumnChunk),
        length_(static_cast<int>(std::min<int64_t>(problem.length() - start_, kColumnChunk))),
        values_(reinterpret_cast<Real*>(scratch)) {
    if (problem.temperature.present() || problem.masking.given) {
      read_row_by_row();
    } else {
      read();
      if (problem.has_score_options()) score_all_alike();
    }
    for (int column = 0; column < tile_.rows && problem.left_out.present(); ++column) {
      const int entry = problem.left_out_among(tile_.first_row + column, start_, length_);
      if (entry >= 0) values_[entry * kColumns + column] = -kInfinity<Real>;
    }
  }

  [[nodiscard]] const ColumnTile& tile() const { return tile_; }

  void reduce(State<double>* states) {
    for (int first = 0; first < tile_.rows; first += kStep) {
      const Lanes lanes = measure(first, [](Real* /*place*/, Vector<Real> /*weight*/) {});
      write_states(lanes, first, states + first);
    }
  }

  void normalise(const State<double>* states) {
    for (int first = 0; first < tile_.rows; first += kStep) {
      std::array<Real, kStep> maxima{};
      std::array<Real, kStep> factors{};
      for (int lane = 0; lane < std::min(kStep, tile_.rows - first); ++lane) {
        const auto normaliser = Normaliser<Real>::of(
            settled(states[first + lane], problem_.masking.given), problem_.logs());
        maxima[lane] = normaliser.max;
        factors[lane] = normaliser.factor;
      }
      const auto max = load<Real>(maxima.data());
      const auto factor = load<Real>(factors.data());
      if (problem_.logs()) {
        take_logs(first, max, factor);
      } else {
        update(first, [&](Vector<Real> score) HWY_ATTR {
          return hn::Mul(unbounded_exp<Real>(hn::Sub(score, max)), factor);
        });
      }
    }
    write();
  }

  // Both steps for whole rows, with no scalar arithmetic and one exp for each entry. A double's
  // logarithm would need its ties.
  void solve_whole_rows()
    requires std::is_same_v<Real, float>
  {
    const hn::ScalableTag<Real> d;
    for (int first = 0; first < tile_.rows; first += kStep) {
      if (problem_.logs()) {
        const Lanes lanes = measure(first, [](Real* /*place*/, Vector<Real> /*weight*/) {});
        const auto sum = settled_sum(lanes);
        take_logs(first, shift_of(lanes.max), hn::IfThenElse(hn::IsNaN(sum), sum, hn::Log(d, sum)));
      } else {
        const Lanes lanes = measure(
            first, [](Real* place, Vector<Real> weight) HWY_ATTR { store<Real>(weight, place); });
        const auto factor = hn::Div(splat(Real{1}), settled_sum(lanes));
        update(first, [&](Vector<Real> weight) HWY_ATTR { return hn::Mul(weight, factor); });
      }
    }
    write();
  }

 private:
  static constexpr int kStep = kLanes<Real>;

  // The states of a vector of rows.
  struct Lanes {
    Vector<Real> max;
    Vector<Real> ties;
    Vector<Real> rest;
  };

  [[nodiscard]] HWY_INLINE Real* at(int entry, int column) const {
    return values_ + std::ptrdiff_t{entry} * kColumns + column;
  }

  static HWY_INLINE Vector<Real> shift_of(Vector<Real> max) {
    return hn::IfThenZeroElse(hn::Eq(max, splat(-kInfinity<Real>)), max);
  }

  // Calls `keep(place, weight)` for each entry.
  template <class Keep>
  HWY_INLINE Lanes measure(int first, const Keep& keep) {
    constexpr int kChain = 4;  // Terms that are added without compensation.
    Vector<Real> max = load<Real>(at(0, first));
    for (int entry = 1; entry < length_; ++entry) max = hn::Max(max, load<Real>(at(entry, first)));
    WeightSum<Real> sum(shift_of(max));
    for (int done = 0; done < length_; done += kChain) {
      auto terms = splat(Real{0});
      for (int entry = done; entry < std::min(done + kChain, length_); ++entry) {
        Vector<Real> weight;
        terms = hn::Add(terms, sum.term(load<Real>(at(entry, first)), weight));
        keep(at(entry, first), weight);
      }
      sum.add(terms);
    }
    return {max, sum.ties(), sum.rest()};
  }

  // An empty row gives zeros under a masking option, and otherwise NaN.
  [[nodiscard]] HWY_INLINE Vector<Real> settled_sum(const Lanes& lanes) const {
    return hn::IfThenElse(hn::Eq(lanes.rest, splat(Real{0})),
                          splat(problem_.masking.given ? Real{1} : kNaN<Real>), lanes.rest);
  }

  HWY_INLINE void write_states(const Lanes& lanes, int first, State<double>* states) const {
    std::array<Real, kStep> maxima, ties, rests;  // NOLINT(readability-isolate-declaration)
    store<Real>(lanes.max, maxima.data());
    store<Real>(lanes.ties, ties.data());
    store<Real>(lanes.rest, rests.data());
    for (int lane = 0; lane < std::min(kStep, tile_.rows - first); ++lane) {
      states[lane] = {.max = std::isnan(rests[lane])
                                 ? max_of_special(at(0, first + lane), length_, kColumns)
                                 : maxima[lane],
                      .sum = {.ties = ties[lane], .rest = rests[lane]}};
    }
  }

  template <class Function>
  HWY_INLINE void update(int first, const Function& function) {
    for (int entry = 0; entry < length_; ++entry)
      store<Real>(function(load<Real>(at(entry, first))), at(entry, first));
  }

  HWY_INLINE void take_logs(int first, Vector<Real> max, Vector<Real> log_sum) {
    update(first,
           [&](Vector<Real> score) HWY_ATTR { return hn::Sub(hn::Sub(score, max), log_sum); });
  }

  void read() {
    if (has_adjacent_rows(problem_.x)) {
      for_each_vector(problem_.x, [](const auto* scores, Real* values, auto... lanes) HWY_ATTR {
        store<Real>(load<Real>(scores, lanes...), values);
      });
      return;
    }
    for_each_line(problem_.x, [&](const Line& line, Real* values) {
      gather(line, values, tile_.rows);
      std::fill(values + tile_.rows, values + kColumns, Real{0});
    });
  }

  void write() {
    for (int i = 0; i < tile_.rows && problem_.dropout.active; ++i) {
      drop(problem_, tile_.first_row + i, start_, length_, values_ + i, kColumns);
    }
    if (has_adjacent_rows(problem_.out)) {
      for_each_vector(problem_.out, [](auto* results, const Real* values, auto... lanes) HWY_ATTR {
        store<Real>(load<Real>(values), results, lanes...);
      });
      return;
    }
    for_each_line(problem_.out,
                  [&](const Line& line, Real* values) { scatter(values, line, tile_.rows); });
  }

  [[nodiscard]] bool has_adjacent_rows(const Matrix& array) const {
    return array.strides.step[0] == 1 && problem_.entries.rank == 1;
  }

  // Calls `visit(elements, values)` for each whole vector of such an array, and with a number of
  // lanes for the rest. The hardware does not foresee the jumps between lines, so what comes next
  // is fetched: the same line of the next tile, or in a long row a later line.
  template <class Visit>
  HWY_NOINLINE void for_each_vector(const Matrix& array, const Visit& visit) {
    constexpr int kLinesAhead = 8;
    const int64_t step = array.entries.step[0];
    const int64_t ahead = problem_.length() <= kColumnChunk ? kColumns : kLinesAhead * step;
    const int rows = tile_.rows;
    with_element<Real>(array.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
      T* const first = array.at<T>(problem_.rows, tile_.first_row) + start_ * step;
      Real* values = values_;
      for (int entry = 0, length = length_; entry < length; ++entry, values += kColumns) {
        T* line = first + entry * step;
        for (unsigned byte = 0; byte <= kColumns * sizeof(T); byte += kCacheLine)
          prefetch(reinterpret_cast<std::uintptr_t>(line) + ahead * sizeof(T) + byte);
        across<Real>(rows, [&](int row, auto... lanes)
                               HWY_ATTR { visit(line + row, values + row, lanes...); });
      }
    });
  }

  template <class Visit>
  void for_each_line(const Matrix& array, const Visit& visit) {
    const int64_t row_offset = array.offset(problem_.rows, tile_.first_row);
    for (int entry = 0; entry < length_; ++entry) {
      const int64_t offset =
          row_offset + offset_of(problem_.entries, array.entries, start_ + entry);
      visit(Line::of(array, offset, array.strides.step[0]), at(entry, 0));
    }
  }

  void read_row_by_row() {
    std::array<Real, kColumnChunk> row{};
    for (int column = 0; column < round_up(tile_.rows, kStep); ++column) {
      if (column < tile_.rows)
        read_scores(problem_, tile_.first_row + column, start_, length_, row.data());
      for (int entry = 0; entry < length_; ++entry) values_[entry * kColumns + column] = row[entry];
    }
  }

  // The options are the same everywhere, so the chunk passes for one row.
  void score_all_alike() {
    const SourceRow<Real> any = problem_.row<Real>(0);
    for (int entry = 0; entry < length_; ++entry)
      std::fill(at(entry, tile_.rows), at(entry, kColumns), Real{0});
    Real* const values = values_;
    for_each_fragment(problem_.entries, {0, length_ * kColumns},
                      [&](const Fragment& fragment)
                          HWY_ATTR { problem_.score(any, fragment, values + fragment.entry(0)); });
  }

  const RowProblem& problem_;
  ColumnTile tile_;
  int64_t start_;
  int length_;
  Real* values_;
};

template <class Real>
void solve(const RowProblem& problem, int64_t first, int64_t last, std::byte* scratch) {
  std::array<State<double>, kColumns> states;
  for (int64_t tile = first; tile < last; ++tile) {
    ColumnChunk<Real> chunk(problem, tile, 0, scratch);
    if constexpr (std::is_same_v<Real, float>) {
      if (!problem.reduces()) {
        chunk.solve_whole_rows();
        continue;
      }
    }
    chunk.reduce(states.data());
    if (!problem.reduces()) {
      chunk.normalise(states.data());
      continue;
    }
    for (int i = 0; i < chunk.tile().rows; ++i)
      problem.write_result(chunk.tile().first_row + i, states[i]);
  }
}

template <class Real>
void reduce(const RowProblem& problem, int64_t tile, int64_t chunk, State<double>* states,
            std::byte* scratch) {
  ColumnChunk<Real>(problem, tile, chunk, scratch).reduce(states);
}

template <class Real>
void normalise(const RowProblem& problem, int64_t tile, int64_t first, int64_t last,
               const State<double>* states, std::byte* scratch) {
  for (int64_t chunk = first; chunk < last; ++chunk) {
    ColumnChunk<Real>(problem, tile, chunk, scratch).normalise(states);
  }
}

template <class Real>
constexpr TileKernels kTable{
    .solve = solve<Real>, .reduce_chunk = reduce<Real>, .normalise = normalise<Real>};

TileKernels pick_column_kernels(const RowProblem& problem) {
  return problem.wide ? kTable<double> : kTable<float>;
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

TileKernels column_kernels(const RowProblem& problem) {
  return SOFTFUSE_DISPATCH(pick_column_kernels)(problem);
}

}  // namespace softfuse::cpu
#endif
