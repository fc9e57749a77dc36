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
      for_each_line(problem.x, [&](const Line& line, Real* values) {
        gather(line, values, tile_.rows);
        std::fill(values + tile_.rows, values + kColumns, Real{0});
      });
      if (problem.has_score_options()) score_all_alike();
    }
    for (int column = 0; column < tile_.rows && problem.left_out.present(); ++column) {
      const int entry = problem.left_out_among(tile_.first_row + column, start_, length_);
      if (entry >= 0) values_[entry * kColumns + column] = -kInfinity<Real>;
    }
  }

  [[nodiscard]] const ColumnTile& tile() const { return tile_; }

  void reduce(State<double>* states) const {
    for (int first = 0; first < tile_.rows; first += kStep) {
      Vector<Real> max = at(0, first);
      for (int entry = 1; entry < length_; ++entry) max = hn::Max(max, at(entry, first));
      WeightSum<Real> sum(hn::IfThenZeroElse(hn::Eq(max, splat(-kInfinity<Real>)), max));
      Vector<Real> weight;
      for (int entry = 0; entry < length_; ++entry) sum.add(sum.term(at(entry, first), weight));

      std::array<Real, kStep> maxima, ties, rests;  // NOLINT(readability-isolate-declaration)
      store<Real>(max, maxima.data());
      store<Real>(sum.ties(), ties.data());
      store<Real>(sum.rest(), rests.data());
      for (int lane = 0; lane < std::min(kStep, tile_.rows - first); ++lane) {
        states[first + lane] = {
            .max = std::isnan(rests[lane])
                       ? max_of_special(values_ + first + lane, length_, kColumns)
                       : maxima[lane],
            .sum = {.ties = ties[lane], .rest = rests[lane]}};
      }
    }
  }

  void normalise(const State<double>* states) {
    std::array<Real, kColumns> maxima{};
    std::array<Real, kColumns> factors{};
    for (int i = 0; i < tile_.rows; ++i) {
      const auto normaliser =
          Normaliser<Real>::of(settled(states[i], problem_.masking.given), problem_.logs());
      maxima[i] = normaliser.max;
      factors[i] = normaliser.factor;
    }
    for (Real* line = values_; line < values_ + length_ * kColumns; line += kColumns) {
      for (int i = 0; i < tile_.rows; i += kStep) {
        const auto distance = hn::Sub(load<Real>(line + i), load<Real>(&maxima[i]));
        const auto factor = load<Real>(&factors[i]);
        store<Real>(problem_.logs() ? hn::Sub(distance, factor)
                                    : hn::Mul(unbounded_exp<Real>(distance), factor),
                    line + i);
      }
    }
    for (int i = 0; i < tile_.rows && problem_.dropout.active; ++i) {
      drop(problem_, tile_.first_row + i, start_, length_, values_ + i, kColumns);
    }
    for_each_line(problem_.out,
                  [&](const Line& line, Real* values) { scatter(values, line, tile_.rows); });
  }

 private:
  static constexpr int kStep = kLanes<Real>;

  [[nodiscard]] HWY_INLINE Vector<Real> at(int entry, int column) const {
    return load<Real>(values_ + std::ptrdiff_t{entry} * kColumns + column);
  }

  template <class Visit>
  void for_each_line(const Matrix& array, const Visit& visit) {
    const int64_t row_offset = array.offset(problem_.rows, tile_.first_row);
    for (int64_t entry = 0; entry < length_; ++entry) {
      const int64_t offset =
          row_offset + offset_of(problem_.entries, array.entries, start_ + entry);
      visit(Line::of(array, offset, array.strides.step[0]), values_ + entry * kColumns);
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
