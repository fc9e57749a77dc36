// What the portable backward kernels share: a block's square tile of scores, of which a warp has 16
// rows for one product and 16 keys for the next. What has to be transposed passes through shared
// memory.
#pragma once

#include "cuda/attention/panels.cuh"

namespace softfuse::cuda {

template <class T, bool kPlain, int kColumns>
class GradientTile {
 public:
  using Real = Arithmetic<T>;
  static constexpr int kSide = kDepth<T>;
  static constexpr int kThreads = kSide / kWarpRows * kWarpSize;
  using Panel = SharedTile<T, kColumns>;
  using Square = SharedTile<T, kSide>;
  using Values = Accumulator<Real, kSide>;

  __device__ static Panel queries() { return Panel::in(dynamic_shared_memory()); }
  __device__ static Panel upstream() { return queries().from(kSide, 0); }
  __device__ static Panel keys() { return upstream().from(kSide, 0); }
  __device__ static Panel values() { return keys().from(kSide, 0); }
  __device__ static Square square(int i) {
    return Square::in(values().end(kSide)).from(i * kSide, 0);
  }

  // The warp's, in the tile.
  __device__ static int first_row() {
    return static_cast<int>(threadIdx.x / kWarpSize) * kWarpRows;
  }

  // Takes the raw scores, and upstream times v transposed. For each of the thread's rows, calls
  // `take_gradients(half, row)` and `take_probabilities(half, row)` if the problem wants them.
  template <class TakeGradients, class TakeProbabilities>
  __device__ __forceinline__ static void differentiate(
      const AttentionGradientProblem& problem, const ScoreTile& tile, Values& raw, Values& dots,
      const TakeGradients& take_gradients, const TakeProbabilities& take_probabilities) {
    using Rows = ThreadRows<T, kPlain>;
    Rows rows(problem, tile.matrix, tile.rows.first + first_row());
    const auto key = static_cast<typename Rows::Key>(tile.keys.first);
    if constexpr (!kPlain) rows.check_mask(tile.matrix, tile.rows.first + first_row(), key);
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
        if (sees_none || terms.is_silent()) silence(first_row() + row_in_warp(half));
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

  __device__ __forceinline__ static void write(Square to, int half, const Real* row) {
    write_slots(to, first_row() + row_in_warp(half), 0, row);
  }

  // The warp's keys, once the whole block has written them.
  __device__ __forceinline__ static Left<T> transposed(Square from) {
    return Left<T>::template load<true>(from.from(0, first_row()));
  }

  // A warp stores its share of a gradient. The block has done with its panels.
  __device__ __forceinline__ static void store(const MatrixView& target,
                                               Accumulator<Real, kColumns>& acc, Real factor = 1) {
    if (!kPlain) acc.map([&](int /*half*/, int /*slot*/, Real sum) { return sum * factor; });
    store_accumulator<T, false>(own_rows(target), acc, spare());
  }
  __device__ static MatrixView own_rows(const MatrixView& target) {
    return target.cut({first_row(), first_row() + kWarpRows}, {0, kColumns});
  }
  __device__ static std::byte* spare() { return queries().end(first_row()); }

 private:
  // The row may hold anything, and must not reach the keys that it does not see.
  __device__ __forceinline__ static void silence(int row) {
#pragma unroll 1
    for (int i = place_in_quad(); i < kColumns; i += kQuad) {
      *queries().at(row, i) = *upstream().at(row, i) = {};
    }
  }
};

}  // namespace softfuse::cuda
