// A thread's two rows in Hopper's forward kernel: raw scores become weights where they lie.
#pragma once

#include "cuda/matmul/running_rows.cuh"
#include "cuda/sm90/attention/mask_bits.cuh"

namespace softfuse::cuda::sm90 {

// Without kPlain, there may be a softcap and a boolean mask.
template <int kKeys, bool kPlain>
class WeighedRows {
 public:
  __device__ __forceinline__ WeighedRows(const AttentionProblem& problem, int64_t matrix,
                                         int64_t warps_first)
      : problem_(problem),
        seen_(problem, matrix, warps_first),
        mask_(problem, matrix, warps_first) {}

  // What can be done while the tile's product runs.
  __device__ __forceinline__ void prepare(int first) {
    if (has_mask()) mask_.read(first);
  }

  // Also gives the decay of each row's sums.
  __device__ __forceinline__ void weigh(Sums<float, kKeys>& values, int first, float* decays) {
    float factor = score(values, first);
    float shifts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row[kSlots];
      values.get_row(half, row);
      decays[half] = running_[half].admit(LaneScope(kQuad).max(largest_of(row)) * factor);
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
  }

  // Writes the warp's rows, which begin `first` into the item's.
  template <class T, int kSize>
  __device__ __forceinline__ void finish(const MatmulItem& item, int first,
                                         Sums<float, kSize>& sums, std::byte* spare) {
    if (problem_.ends_with_sink(item)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row =
            SeenKeys::row_index(problem_, item.matrix, item.rows.first + first, half);
        const auto sink = problem_.sink<float>(row);
        sums.scale_row(half, running_[half].admit_sink(sink, place_in_quad() == 0));
      }
    }
    finish_rows<T>(problem_, item, first, sums, spare, [&](int half) {
      RunningState<float> whole = running_[half];
      whole.sum = LaneScope(kQuad).sum(whole.sum);
      return whole;
    });
  }

 private:
  static constexpr int kSlots = kKeys / kQuad;
  static constexpr int kChains = 2;

  [[nodiscard]] __device__ bool has_mask() const {
    return !kPlain && problem_.masking.mask.present();
  }

  // Leaves values that are the scores but for a positive factor, and returns that.
  __device__ __forceinline__ float score(Sums<float, kKeys>& values, int first) const {
    const Scorer<float>& scorer = problem_.narrow_scorer;
    const bool caps = !kPlain && scorer.caps();
    if (caps) {
      values.map([&](int /*half*/, int /*slot*/, float raw) {
        float tanh = raw * (scorer.scale * scorer.inverse_softcap);
        asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
        return raw == -kInfinity<float> ? raw : tanh;
      });
    }
    if (has_mask()) mask_.hide(values);
    if (!seen_.has_all(first, kKeys)) seen_.hide_others(values, first, -kInfinity<float>);
    return caps ? scorer.softcap : scorer.scale;
  }

  __device__ __forceinline__ static float largest_of(float* row) {
#pragma unroll
    for (int i = kChains; i < kSlots; ++i) row[i % kChains] = max_or_nan(row[i % kChains], row[i]);
    return max_or_nan(row[0], row[1]);
  }

  const AttentionProblem& problem_;
  SeenKeys seen_;
  MaskBits<kKeys> mask_;
  RunningState<float> running_[2];
};

}  // namespace softfuse::cuda::sm90
