// The gradient of a loss for a row's logits, but for a softcap and a mask: GradientProblem's sum,
// with the scores' slope taken into its coefficients.
#pragma once

#include "core/linear/loss.h"

namespace softfuse::cuda {

// max - score, as a factor of its weight. That is 0 well before this limit, and 0 * inf is NaN.
__device__ inline float finite_gap(float log_weight) { return fminf(-log_weight, 128); }

class PlainGradient {
 public:
  __device__ __forceinline__ PlainGradient(const GradientProblem& problem, int64_t place)
      : with_(problem.kept<float>(place)) {
    const int64_t row = problem.temperature.present() ? problem.targets.order.row_at(place) : 0;
    const float slope = problem.scorer<float>(row).linear_slope();
    with_.weight *= with_.inverse_sum * slope;
    with_.gap *= with_.inverse_sum * slope;
    with_.uniform *= slope;
    with_.hit *= slope;
    with_.top *= slope;
  }

  [[nodiscard]] __device__ bool is_silent() const { return with_.silent; }
  [[nodiscard]] __device__ int target() const { return static_cast<int>(with_.target); }
  [[nodiscard]] __device__ float weight_of(float score) const {
    return exp_below(score, with_.max);
  }

  // Without an entropy.
  [[nodiscard]] __device__ float from_weight(float weight) const {
    return fmaf(weight, with_.weight, with_.uniform);
  }
  [[nodiscard]] __device__ float from_score(float score) const {
    return of_probability(score) + with_.uniform;
  }
  [[nodiscard]] __device__ float at_target(float score) const {
    return with_.at_target(score, of_probability(score)) + with_.uniform;
  }

 private:
  [[nodiscard]] __device__ float of_probability(float score) const {
    return weight_of(score) * fmaf(with_.gap, finite_gap(score - with_.max), with_.weight);
  }

  Coefficients<float> with_;
};

}  // namespace softfuse::cuda
