// A softcap by the hardware's tanh, for caps of at most kLargestFastCap.
#pragma once

#include "core/scores.h"

namespace softfuse::cuda {

// The capped score of a raw value, over the cap. -inf stays.
__device__ __forceinline__ float fast_tanh(const Scorer<float>& scorer, float raw) {
  float tanh = raw * (scorer.scale * scorer.inverse_softcap);
  asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
  return raw == -kInfinity<float> ? raw : tanh;
}

// Its derivative, from its value.
__device__ __forceinline__ float tanh_slope(float tanh) { return fmaxf(fmaf(-tanh, tanh, 1), 0); }

}  // namespace softfuse::cuda
