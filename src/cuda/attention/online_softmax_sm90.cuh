// A thread's two rows in Hopper's forward kernel: raw scores become weights where they lie.
#pragma once

#include "cuda/attention/options_sm90.cuh"
#include "cuda/matmul/online_softmax.cuh"

namespace softfuse::cuda::sm90 {

// The options that a kernel has code and registers for, beside those that hide a range.
enum class Options : std::uint8_t { kNone, kCapAndBooleanMask, kAll };

template <class T, int kKeys, Options kOptions>
class SoftmaxRows {
 public:
  __device__ __forceinline__ SoftmaxRows(const AttentionProblem& problem, int64_t matrix,
                                         int64_t warps_first)
      : problem_(problem),
        seen_(problem, matrix, warps_first),
        mask_(problem, matrix, warps_first) {
    if (drops()) dropout_ = of_row(problem.dropout_of(0), matrix * problem.height() + warps_first);
  }

  // What can be done while the tile's product runs.
  __device__ __forceinline__ void prepare(int first) {
    if (hides()) mask_.read(first, shown_);
  }

  // Also gives the rescale factor of each row's accumulator.
  __device__ __forceinline__ void exponentiate(Accumulator<float, kKeys>& values, int first,
                                               float* rescales) {
    float factor = score(values, first);
    float shifts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row[kSlots];
      values.get_row(half, row);
      rescales[half] = running_[half].update_max(LaneScope(kQuad).max(largest_of(row)) * factor);
      shifts[half] = running_[half].shift();
    }
    if (!all_in_warp(fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) < kModerateScore)) {
      values.map(
          [&](int half, int /*slot*/, float value) { return value * factor - shifts[half]; });
      factor = 1;
      shifts[0] = shifts[1] = 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[kChains];
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        float& value = values.at(half, i);
        value = two_to_the(fmaf(value, factor * kLog2E, shifts[half] * -kLog2E));
        sums[i % kChains] = i < kChains ? value : sums[i % kChains] + value;
      }
      running_[half].add(pairwise_sum<kChains>(sums));
    }
    if (drops()) KeyBits<kKeys>::kept(dropout_, first).replace_others(values, 0);
  }

  // Writes the warp's rows, which begin `first` into the work tile's.
  template <int kSize>
  __device__ __forceinline__ void finish(const MatmulWorkTile& work_tile, int first,
                                         Accumulator<float, kSize>& acc, std::byte* spare) {
    if (problem_.ends_with_sink(work_tile)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row =
            SeenKeys::row_index(problem_, work_tile.matrix, work_tile.rows.first + first, half);
        const auto sink = problem_.sink<float>(row);
        acc.scale_row(half, running_[half].add_sink(sink, place_in_quad() == 0));
      }
    }
    finish_rows<T>(problem_, work_tile, first, acc, spare, [&](int half) {
      RunningState<float> whole = running_[half];
      whole.sum = LaneScope(kQuad).sum(whole.sum);
      return whole;
    });
  }

 private:
  static constexpr int kSlots = kKeys / kQuad;
  static constexpr int kChains = 2;

  [[nodiscard]] __device__ bool hides() const {
    return kOptions != Options::kNone && has_boolean_mask(problem_);
  }
  [[nodiscard]] __device__ bool drops() const {
    return kOptions == Options::kAll && problem_.dropout.active;
  }

  // Leaves values that are the scores but for a positive factor, and returns that.
  __device__ __forceinline__ float score(Accumulator<float, kKeys>& values, int first) const {
    const Scorer<float>& scorer = problem_.narrow_scorer;
    float factor = scorer.scale;
    if (kOptions != Options::kNone && scorer.caps()) {
      values.map([&](int /*half*/, int /*slot*/, float raw) { return tanh_of(raw, scorer); });
      factor = scorer.softcap;
    }
    if (kOptions == Options::kAll && problem_.masking.adds()) {
      add_mask(values, first, factor);
      factor = 1;
    }
    if (hides()) shown_.replace_others(values, -kInfinity<float>);
    if (!seen_.has_all(first, kKeys)) seen_.hide_others(values, first, -kInfinity<float>);
    return factor;
  }

  __device__ __forceinline__ void add_mask(Accumulator<float, kKeys>& values, int first,
                                           float factor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float added[kSlots];
      float row[kSlots];
      mask_.template load<T>(half, first, added);
      values.scale_row(half, factor);
      values.get_row(half, row);
      problem_.narrow_scorer.mask_all(row, added, kSlots);
      values.set_row(half, row);
    }
  }

  __device__ __forceinline__ static float largest_of(float* row) {
#pragma unroll
    for (int i = kChains; i < kSlots; ++i) row[i % kChains] = max_or_nan(row[i % kChains], row[i]);
    return max_or_nan(row[0], row[1]);
  }

  const AttentionProblem& problem_;
  SeenKeys seen_;
  MaskRows<kKeys> mask_;
  KeyBits<kKeys> shown_;
  RowDropout dropout_;  // Of the warp's first row.
  RunningState<float> running_[2];
};

}  // namespace softfuse::cuda::sm90
