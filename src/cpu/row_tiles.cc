// One row at a time, with vectors along it.
#include <algorithm>
#include <array>

#include "cpu/isa.h"
#include "cpu/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/row_tiles.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/leaf-inl.h"
#include "cpu/simd/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// A row whose x and out have one element type, unit stride and no score options: the kernels read
// and write it in place.
template <class Arithmetic, class T>
class PlainRow {
 public:
  using Real = Arithmetic;

  HWY_INLINE PlainRow(const RowProblem& problem, int64_t row)
      : x_(problem.x.at<const T>(problem.rows, row)),
        out_(problem.reduces() ? nullptr : problem.out.at<T>(problem.rows, row)) {}

  HWY_INLINE const T* scores(int64_t start, int /*count*/, Real* /*buffer*/) const {
    return x_ + start;
  }

  // What will be read and written about one leaf from now. Rows nearly always follow one another.
  [[nodiscard]] HWY_INLINE Upcoming upcoming(int64_t start) const {
    const auto ahead = [&](const T* row) {
      return reinterpret_cast<std::uintptr_t>(row + start) + kRowLeaf * sizeof(T);
    };
    return {.read = ahead(x_), .written = out_ == nullptr ? ahead(x_) : ahead(out_)};
  }

  template <class In, class Function>
  HWY_INLINE void write(const In* source, int64_t start, int count, Real* /*buffer*/,
                        const Function& function) const {
    transform<Real>(source, out_ + start, count, function);
  }

 private:
  const T* x_;
  T* out_;
};

// Any other row passes through a buffer.
template <class Arithmetic>
class GeneralRow {
 public:
  using Real = Arithmetic;

  GeneralRow(const RowProblem& problem, int64_t row) : problem_(problem), row_(row) {}

  const Real* scores(int64_t start, int count, Real* buffer) const {
    for_each_run(problem_.x, problem_.x_entries, start, count,
                 [&](const Run& run, int at, int size) { gather(run, buffer + at, size); });
    if (problem_.has_score_options()) apply_scores(problem_.scorer<Real>(row_), buffer, count);
    return buffer;
  }

  [[nodiscard]] Upcoming upcoming(int64_t start) const {
    const auto ahead = [&](const Operand& array) {
      const int64_t offset = offset_of(problem_.rows, array.strides, row_) + start + kRowLeaf;
      return reinterpret_cast<std::uintptr_t>(array.data) + offset * size_of(array.dtype);
    };
    return {.read = ahead(problem_.x),
            .written = ahead(problem_.reduces() ? problem_.x : problem_.out)};
  }

  template <class Function>
  void write(const Real* source, int64_t start, int count, Real* buffer,
             const Function& function) const {
    transform<Real>(source, buffer, count, function);
    for_each_run(problem_.out, problem_.out_entries, start, count,
                 [&](const Run& run, int at, int size) { scatter(buffer + at, run, size); });
  }

 private:
  template <class Visit>
  void for_each_run(const Operand& array, const Strides& entries, int64_t start, int count,
                    const Visit& visit) const {
    const int64_t row_offset = offset_of(problem_.rows, array.strides, row_);
    const int64_t innermost = problem_.entries.size[0];
    for (int at = 0; at < count;) {
      const int64_t entry = start + at;
      const auto size =
          static_cast<int>(std::min<int64_t>(count - at, innermost - entry % innermost));
      const int64_t offset = row_offset + offset_of(problem_.entries, entries, entry);
      visit(Run::of(array, offset, entries.step[0]), at, size);
      at += size;
    }
  }

  const RowProblem& problem_;
  int64_t row_;
};

int leaf_length(const RowProblem& problem, int64_t leaf) {
  return static_cast<int>(std::min<int64_t>(problem.length() - leaf * kRowLeaf, kRowLeaf));
}

State<double> merge_tree(const State<double>* leaves, int64_t first, int64_t last) {
  if (last - first == 1) return leaves[first];
  const int64_t middle = tree_middle(first, last);
  return merge(merge_tree(leaves, first, middle), merge_tree(leaves, middle, last));
}

template <class Row, class Real = typename Row::Real>
struct RowKernels {
  using Buffer = std::array<Real, kRowLeaf>;

  // A probability is exp(score - its leaf's max) times this, whether that exponential was kept or
  // is computed again; so a row has the same bits however its leaves were shared among threads.
  HWY_INLINE static Real leaf_factor(double leaf_max, const State<double>& row) {
    const double inverse = 1 / total(row.sum);
    return static_cast<Real>(leaf_max == row.max ? inverse
                                                 : exp_below(leaf_max, row.max) * inverse);
  }

  // Scales weights of one leaf and writes them.
  HWY_INLINE static void write_weights(const Row& row, const Real* weights, int64_t start,
                                       int count, Real factor, Buffer& buffer) {
    row.write(weights, start, count, buffer.data(),
              [=](Vector<Real> weight) HWY_ATTR { return hn::Mul(weight, splat(factor)); });
  }

  template <class T>
  HWY_INLINE static void write_logs(const Row& row, const T* scores, int64_t start, int count,
                                    Normaliser<Real> normaliser, Buffer& buffer) {
    row.write(scores, start, count, buffer.data(), [=](Vector<Real> score) HWY_ATTR {
      return hn::Sub(hn::Sub(score, splat(normaliser.max)), splat(normaliser.factor));
    });
  }

  static void solve_single_leaves(const RowProblem& problem, int64_t first, int64_t last) {
    alignas(HWY_ALIGNMENT) Buffer buffer;
    alignas(HWY_ALIGNMENT) Buffer weights;
    const auto length = static_cast<int>(problem.length());
    for (int64_t index = first; index < last; ++index) {
      const Row row(problem, index);
      const auto* scores = row.scores(0, length, buffer.data());
      if (problem.sink == Sink::kSoftmax) {
        const auto state = reduce_leaf<Real, true>(scores, length, weights.data(), row.upcoming(0));
        write_weights(row, weights.data(), 0, length, leaf_factor(state.max, state), buffer);
        continue;
      }
      const auto state = reduce_leaf<Real, false>(scores, length, nullptr, row.upcoming(0));
      if (problem.reduces()) {
        problem.write_result(index, state);
      } else {
        write_logs(row, scores, 0, length, Normaliser<Real>::of(state, true), buffer);
      }
    }
  }

  static void solve(const RowProblem& problem, int64_t first, int64_t last, std::byte* scratch) {
    const int64_t leaves = ceil_div(problem.length(), kRowLeaf);
    if (leaves == 1) {
      solve_single_leaves(problem, first, last);
      return;
    }
    alignas(HWY_ALIGNMENT) Buffer buffer;
    std::array<State<double>, kKeptLeaves> states;
    auto* weights = reinterpret_cast<Real*>(scratch);
    for (int64_t index = first; index < last; ++index) {
      const Row row(problem, index);
      for (int64_t leaf = 0; leaf < leaves; ++leaf) {
        if (problem.sink != Sink::kSoftmax) {
          reduce(problem, index, leaf, &states[leaf], scratch);
          continue;
        }
        const int64_t start = leaf * kRowLeaf;
        const int count = leaf_length(problem, leaf);
        states[leaf] = reduce_leaf<Real, true>(row.scores(start, count, buffer.data()), count,
                                               weights + start, row.upcoming(start));
      }

      const State<double> state = merge_tree(states.data(), 0, leaves);
      if (problem.reduces()) {
        problem.write_result(index, state);
      } else if (problem.logs()) {
        normalise(problem, index, 0, leaves, &state, scratch);
      } else {
        for (int64_t leaf = 0; leaf < leaves; ++leaf) {
          write_weights(row, weights + leaf * kRowLeaf, leaf * kRowLeaf, leaf_length(problem, leaf),
                        leaf_factor(states[leaf].max, state), buffer);
        }
      }
    }
  }

  static void reduce(const RowProblem& problem, int64_t index, int64_t leaf, State<double>* state,
                     std::byte* /*scratch*/) {
    alignas(HWY_ALIGNMENT) Buffer buffer;
    const Row row(problem, index);
    const int64_t start = leaf * kRowLeaf;
    const int count = leaf_length(problem, leaf);
    Upcoming upcoming = row.upcoming(start);
    if (problem.length() > int64_t{kKeptLeaves} * kRowLeaf) upcoming.written = upcoming.read;
    *state =
        reduce_leaf<Real, false>(row.scores(start, count, buffer.data()), count, nullptr, upcoming);
  }

  static void normalise(const RowProblem& problem, int64_t index, int64_t first, int64_t last,
                        const State<double>* state, std::byte* /*scratch*/) {
    alignas(HWY_ALIGNMENT) Buffer buffer;
    const Row row(problem, index);
    const auto logs = Normaliser<Real>::of(*state, true);
    for (int64_t leaf = first; leaf < last; ++leaf) {
      const int64_t start = leaf * kRowLeaf;
      const int count = leaf_length(problem, leaf);
      const auto* scores = row.scores(start, count, buffer.data());
      if (problem.logs()) {
        write_logs(row, scores, start, count, logs, buffer);
        continue;
      }
      const Real max = max_of<Real>(scores, count);
      const auto shift = splat(shift_for(max));
      const auto factor = splat(leaf_factor(max, *state));
      Prefetcher<Real> prefetcher(row.upcoming(start), sizeof(*scores));
      row.write(scores, start, count, buffer.data(), [&](Vector<Real> score) HWY_ATTR {
        prefetcher.advance();
        return hn::Mul(bounded_exp(hn::Sub(score, shift)), factor);
      });
    }
  }

  static constexpr TileKernels kTable{
      .solve = solve, .reduce_leaf = reduce, .normalise = normalise};
};

}  // namespace

TileKernels pick_row_kernels(const RowProblem& problem) {
  const bool plain = problem.is_plain() && problem.has_unit_stride();
  if (problem.wide) {
    return plain && problem.x.dtype == DType::kFloat64
               ? RowKernels<PlainRow<double, double>>::kTable
               : RowKernels<GeneralRow<double>>::kTable;
  }
  if (!plain) return RowKernels<GeneralRow<float>>::kTable;
  return visit_narrow_dtype(problem.x.dtype, []<class T>(T /*element*/) {
    return RowKernels<PlainRow<float, T>>::kTable;
  });
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

TileKernels row_kernels(const RowProblem& problem) {
  return SOFTFUSE_DISPATCH(pick_row_kernels)(problem);
}

}  // namespace softfuse::cpu
#endif
