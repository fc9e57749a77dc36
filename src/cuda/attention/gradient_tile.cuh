// What the portable backward mainloops share: a block's tile of scores, of which a warp has 16
// rows. What has to be transposed passes through a *square* in shared memory.
#pragma once

#include "cuda/attention/panels.cuh"

namespace softfuse::cuda {

// Registers must not keep out a block that a small panel has made room for.
template <class Panel, class Shape = PanelShape<Panel>>
constexpr int kGradientBlocks =
    Shape::kColumns < kPanel<typename Shape::Element> ? Shape::kSmallBlocks : 1;

template <bool kPlain, class Panel>
class GradientTile {
 public:
  using Shape = PanelShape<Panel>;
  using T = typename Shape::Element;
  using Real = Arithmetic<T>;
  static constexpr int kRows = Shape::kGradientRows;
  static constexpr int kKeys = kDepth<T>;
  static constexpr int kThreads = kRows / kWarpRows * kWarpSize;
  using Square = typename Shape::Square;
  using Values = Accumulator<Real, kKeys>;
  using Gradient = Accumulator<Real, Shape::kColumns>;

  __device__ static Panel queries() { return Panel::in(dynamic_shared_memory()); }
  __device__ static Panel upstream() { return queries().from(kRows, 0); }
  __device__ static Panel keys() { return upstream().from(kRows, 0); }
  __device__ static Panel values() { return keys().from(kKeys, 0); }
  __device__ static Square square(int i) {
    return Square::in(values().end(kKeys)).from(i * kRows, 0);
  }

  // Takes the raw scores, and upstream times v transposed. For each of the thread's rows, calls
  // `take_gradients(half, row)` and `take_probabilities(half, row)` if the problem wants them.
  template <class TakeGradients, class TakeProbabilities>
  __device__ __forceinline__ static void differentiate(
      const AttentionGradientProblem& problem, const ScoreTile& tile, Values& raw, Values& dots,
      const TakeGradients& take_gradients, const TakeProbabilities& take_probabilities) {
    using Rows = ThreadRows<T, kPlain>;
    Rows rows(problem, tile.matrix, tile.rows.first + warps_first_row());
    const auto key = static_cast<typename Rows::Key>(tile.keys.first);
    if constexpr (!kPlain) rows.check_mask(tile.matrix, tile.rows.first + warps_first_row(), key);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTerms<Real> terms = problem.terms<Real>(rows[half].index);
      const auto fragment = rows.fragment(half, key);
      Real scores[kRowSlots<T>];
      Real slopes[kRowSlots<T>];
      raw.get_row(half, scores);
      rows.score(half, key, scores, slopes);
      if (problem.loops_over_rows()) {
        const bool sees_none =
            LaneScope(kQuad).max(Rows::Fragment::max(scores)) == -kInfinity<Real>;
        __syncwarp();
        if (sees_none || terms.is_silent()) silence(warps_first_row() + row_in_warp(half));
      }
      if (problem.wants_scores()) {
        Real own[kRowSlots<T>];
        dots.get_row(half, own);
        problem.differentiate(rows[half], terms, fragment, scores, slopes, own);
        take_gradients(half, own);
      }
      if (problem.wants_values()) {
        problem.exponentiate(rows[half].index, terms, fragment, scores);
        take_probabilities(half, scores);
      }
    }
  }

  // The same in few instructions, for a plain problem whose rows see all of the tile, and whose
  // scale cannot overflow. Returns false to the whole warp, and takes nothing, if any value is
  // unusual.
  template <class TakeGradients, class TakeProbabilities>
  __device__ __forceinline__ static bool try_to_differentiate(
      Real scale, const RowTerms<Real> (&terms)[2], Values& raw, Values& dots,
      const TakeGradients& take_gradients, const TakeProbabilities& take_probabilities) {
    Values probes = raw;
    const bool is_usual = isfinite(pairwise_sum<kKeys / 2>(probes.values));
    if (!all_in_warp(is_usual && !terms[0].is_silent() && !terms[1].is_silent())) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTerms<Real>& with = terms[half];
      Real probabilities[kRowSlots<T>];
      Real gradients[kRowSlots<T>];
#pragma unroll
      for (int i = 0; i < kRowSlots<T>; ++i) {
        const Real probability = exp_below(raw.at(half, i) * scale, with.max) * with.inverse_sum;
        probabilities[i] = probability;
        gradients[i] = probability *
                       (probability == 1 ? with.of_state : dots.at(half, i) + with.offset) * scale;
      }
      take_gradients(half, gradients);
      take_probabilities(half, probabilities);
    }
    return true;
  }

  __device__ __forceinline__ static void write(Square to, int half, const Real* row) {
    write_slots(to, warps_first_row() + row_in_warp(half), 0, row);
  }

  // For these two, the block has done with its panels.
  __device__ __forceinline__ static void store_of_scores(const MatrixView& target, Values& acc) {
    const int first = warps_first_row();
    store_accumulator<T, true>(target.cut({first, first + kWarpRows}, {0, kKeys}), acc,
                               queries().end(first));
  }
  __device__ __forceinline__ static void store_of_keys(const MatrixView& target, Gradient& acc,
                                                       Real factor) {
    if (!kPlain) acc.map([&](int /*half*/, int /*slot*/, Real sum) { return sum * factor; });
    store_keys(target, acc, queries());
  }

 private:
  // The row may hold anything, and must not reach the keys that it does not see.
  __device__ __forceinline__ static void silence(int row) {
    clear_row(queries(), row);
    clear_row(upstream(), row);
  }
};

}  // namespace softfuse::cuda
