// The forward pass of a thread's two rows: their running states, their weights and their results.
#pragma once

#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda {

// The larger of two words of the left operand, element by element. In 16 bits it keeps a NaN.
template <class T, class Word>
__device__ __forceinline__ Word larger_word(Word a, Word b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (std::is_same_v<T, Float16>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    a = fmaxf(a, b);
  }
  return a;
}

// Finishes a warp's rows, which begin `first` into the work tile's. `finish_row(half, leads)` gives
// a row's factor as MatmulProblem::finish() does, and `store()` writes them to `target`.
template <class Problem, class Real, int kColumns, class FinishRow, class Store>
__device__ __forceinline__ void finish_rows(const Problem& problem, const MatmulWorkTile& work_tile,
                                            const MatrixView& target, int first,
                                            Accumulator<Real, kColumns>& acc,
                                            const FinishRow& finish_row, const Store& store) {
  if (all_in_warp(target.rows == 0)) return;
  // Lanes 0 and 1 of a quad each finish one of its rows.
  const int own = place_in_quad() % 2;
  const bool leads = place_in_quad() < 2 && row_in_warp(own) < target.rows;
  const Real factor = finish_row(own, leads);
#pragma unroll
  for (int half = 0; half < 2; ++half) acc.scale_row(half, __shfl_sync(~0U, factor, half, kQuad));
  store();
  unsigned spoiled = spoiled_rows(acc);
  if (spoiled == 0) [[likely]]
    return;
  // A row whose scores are NaN is right as it is, and one past the end does not count.
  spoiled &= __reduce_or_sync(~0U, (leads && !isnan(factor) ? 1U : 0U) << row_in_warp(own));
  if (spoiled != 0) repair_results<Real>(problem, work_tile, first, spoiled);
}

// A thread's state has its row's reference, and the max and the sum of its own slots.
template <class T, bool kPlain, int kWidth = kFragmentSize, int kKeys = kDepth<T>>
class RunningRows {
 public:
  using Rows = ThreadRows<T, kPlain, kWidth, kKeys>;
  using Real = typename Rows::Real;
  using Key = typename Rows::Key;
  using Fragment = typename Rows::Fragment;

  __device__ __forceinline__ RunningRows(const MatmulProblem& problem, int64_t matrix,
                                         int64_t first_row)
      : RunningRows(problem, rows_from<Real, kPlain>(problem, matrix, first_row)) {}

  template <class OwnRowAt>
  __device__ __forceinline__ RunningRows(const MatmulProblem& problem, const OwnRowAt& own_row_at)
      : problem_(problem), rows_(problem, own_row_at) {
    if constexpr (kPlain) {
      const float nothing[] = {-kInfinity<float>, -kInfinity<float>};
      peaks_[0] = peaks_[1] = Left<T>::word_of(nothing);
    }
  }

  // Exponentiates a tile against the references as they are, with no max to wait for and no special
  // case. Anything unusual shows in a sum; then this returns false to the whole warp, and
  // exponentiate() has to take the tile. Calls `take(half, weights)` either way.
  template <class Take>
  __device__ __forceinline__ bool try_to_exponentiate(Key first, const Left<T>& raw, bool allowed,
                                                      const Take& take) {
    float sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[Fragment::kSize];
      weigh_by_anchor(half, raw, values);
      take(half, values);
      sums[half] = Fragment::sum(values);
      const bool is_usual = rows_.sees_all(half, first) && !isnan(anchors_[half]);
      const auto peak = larger_word<T>(peaks_[half], peak_of(half, raw));
      peaks_[half] = is_usual ? peak : peaks_[half];
      bool passes = sums[half] <= kLargestSum;  // In steps, since && and || would branch.
      passes &= is_usual;
      passes |= !rows_.exists(half);
      allowed &= passes;
    }
    if (!all_in_warp(allowed)) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) running_[half].add(sums[half]);
    return true;
  }

  // The same in two steps, for a tile that the rows see whole. The test comes first, so that the
  // exponentials can mingle with the product that follows. It is this thread's alone.
  [[nodiscard]] __device__ __forceinline__ bool is_near_anchors(const Left<T>& raw) const {
    constexpr float kFurthest = 8;  // A weight is then under kLargestSum.
    bool is_near = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peaks[2];
      Left<T>::values_of(peak_of(half, raw), peaks);
      is_near &=
          fmaf(max_or_nan(peaks[0], peaks[1]), problem_.plain_factor, -anchors_[half]) <= kFurthest;
    }
    return is_near;
  }
  __device__ __forceinline__ Left<T> exponentiate_near(const Left<T>& raw) {
    Left<T> weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[Fragment::kSize];
      weigh_by_anchor(half, raw, values);
      weights.set_row(half, values);
      peaks_[half] = larger_word<T>(peaks_[half], peak_of(half, raw));
      running_[half].add(Fragment::sum(values));
    }
    return weights;
  }

  // The keys that both rows see.
  [[nodiscard]] __device__ Span common_keys() const {
    return overlap(rows_[0].visible, rows_[1].visible);
  }

  // The same where a `mask` is added, for options that cannot carry a score past the largest
  // number.
  __device__ __forceinline__ bool try_to_exponentiate(Key first, const Left<T>& raw,
                                                      const Left<T>& mask, bool allowed,
                                                      float (&weights)[2][Fragment::kSize]) {
    const Scorer<float>& scorer = problem_.narrow_scorer;
    allowed &= scorer.scale <= 1 && !scorer.applies_temperature();
    float maxima[2];
    float sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float added[Fragment::kSize];
      float* values = weights[half];
      raw.get_row(half, values);
      mask.get_row(half, added);
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) values[i] = values[i] * scorer.scale + added[i];
      maxima[half] = Fragment::max(values);
      Fragment::exp(values, anchors_[half], values);
      sums[half] = Fragment::sum(values);
      bool passes = sums[half] <= kLargestSum;
      passes &= rows_.sees_all(half, first);
      passes |= !rows_.exists(half);
      allowed &= passes;
    }
    if (!all_in_warp(allowed)) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      running_[half].max = max_or_nan(running_[half].max, maxima[half]);
      running_[half].add(sums[half]);
    }
    return true;
  }

  // Turns a row's raw values into weights, and returns the rescale factor of its accumulator.
  __device__ __forceinline__ Real exponentiate(int half, Key first, Real* values,
                                               const Real* added = nullptr) {
    // Beyond this, a score's rounding would set it apart from try_to_exponentiate()'s unrounded
    // one.
    constexpr float kLargestAnchor = 4096;
    RunningState<Real>& running = running_[half];
    rows_.score(half, first, values, nullptr, added);
    const Real rescale = running.update_max(LaneScope(kQuad).max(Fragment::max(values)));
    Fragment::exp(values, running.shift(), values);
    running.add(Fragment::sum(values));
    if constexpr (kPlain) {
      const bool serves = fabsf(running.reference) < kLargestAnchor && problem_.plain_factor > 0;
      anchors_[half] = serves ? running.reference : kNaN<float>;
    } else if (problem_.dropout.active) {
      drop_unscaled(problem_.dropout_of(rows_[half].index), rows_.fragment(half, first), values);
    }
    return rescale;
  }

  // The weights of a tile whose raw values `read(stage)` gives, by either of those ways.
  template <class Read, class Acc>
  __device__ __forceinline__ Left<T> weigh_tile(Key first, int stage, const Read& read, Acc& acc) {
    Left<T> weights;
    if constexpr (kPlain) {
      const auto take = [&](int half, const Real* values) { weights.set_row(half, values); };
      if (try_to_exponentiate(first, read(stage), true, take)) [[likely]]
        return weights;
    }
    // Read again, so that it takes no registers on the way.
    weights = read(kPlain ? opaque(stage) : stage);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real values[kRowSlots<T>];
      weights.get_row(half, values);
      const Real rescale = exponentiate(half, first, values);
      if (!all_in_warp(rescale == 1)) acc.scale_row(half, rescale);
      weights.set_row(half, values);
    }
    return weights;
  }

  [[nodiscard]] __device__ int64_t index(int half) const { return rows_[half].index; }

  __device__ __forceinline__ Real add_sink(int half, Real score) {
    return running_[half].add_sink(score, place_in_quad() == 0);
  }

  __device__ __forceinline__ void check_mask(int64_t matrix, int64_t warps_first, Key first) {
    rows_.check_mask(matrix, warps_first, first);
  }
  __device__ __forceinline__ void prefetch_mask(Key first) const { rows_.prefetch_mask(first); }

  // `problem` is the same one, with its own type.
  template <bool kInterleaved = false, class Problem, int kColumns>
  __device__ __forceinline__ void finish(const Problem& problem, const MatmulWorkTile& work_tile,
                                         int first, Accumulator<Real, kColumns>& acc,
                                         std::byte* spare) {
    const MatrixView target =
        problem.template target<Real>(work_tile).cut({first, first + kWarpRows}, {0, kColumns});
    finish_rows(
        problem, work_tile, target, first, acc,
        [&](int half, bool leads) {
          RunningState<Real> whole = whole_row(0);
          if (const RunningState<Real> second = whole_row(1); half == 1) whole = second;
          return problem.finish(work_tile, work_tile.rows.first + first + row_in_warp(half), whole,
                                leads);
        },
        [&] { store_accumulator<T, kInterleaved>(target, acc, spare); });
  }

 private:
  // Far inside float16's range; and under 2^24, so that a lone heavy entry gets the weight 1.
  static constexpr float kLargestSum = 4096;

  __device__ __forceinline__ void weigh_by_anchor(int half, const Left<T>& raw,
                                                  float (&values)[Fragment::kSize]) const {
    raw.get_row(half, values);
#pragma unroll
    for (float& value : values)
      value = exp_below(fmaf(value, problem_.plain_factor, -anchors_[half]), 0.0F);
  }

  __device__ __forceinline__ static auto peak_of(int half, const Left<T>& raw) {
    auto peak = raw.words[half][0];
#pragma unroll
    for (int i = 1; i < Left<T>::kWords; ++i) peak = larger_word<T>(peak, raw.words[half][i]);
    return peak;
  }

  [[nodiscard]] __device__ __forceinline__ RunningState<Real> whole_row(int half) const {
    RunningState<Real> whole = running_[half];
    if constexpr (kPlain) {
      float peaks[2] = {-kInfinity<float>, -kInfinity<float>};
      Left<T>::values_of(peaks_[half], peaks);
      const Scorer<float>& scorer = problem_.narrow_scorer;
      whole.max =
          max_or_nan(whole.max, scorer.with_temperature(scorer.scaled(fmaxf(peaks[0], peaks[1]))));
    }
    whole.max = LaneScope(kQuad).max(whole.max);
    whole.sum = LaneScope(kQuad).sum(whole.sum);
    return whole;
  }

  const MatmulProblem& problem_;
  Rows rows_;
  RunningState<Real> running_[2];
  float anchors_[2] = {kNaN<float>,
                       kNaN<float>};  // The references, where try_to_exponentiate() can use them.
  typename Left<T>::Word peaks_[2];   // The largest raw values that it has taken.
};

}  // namespace softfuse::cuda
