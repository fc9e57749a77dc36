// Element types and scalar arithmetic, for host and device code alike.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>

#include "softfuse/view.h"

#ifdef __CUDACC__
#define SOFTFUSE_INLINE __host__ __device__ __forceinline__
#else
#define SOFTFUSE_INLINE [[gnu::always_inline]] inline
#endif

// On the device, an array stays in registers only while every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define SOFTFUSE_UNROLL _Pragma("unroll")
#define SOFTFUSE_ROLLED _Pragma("unroll 1")
#else
#define SOFTFUSE_UNROLL
#define SOFTFUSE_ROLLED
#endif

// Before a template that host or device code may give types of its own.
#ifdef __CUDACC__
#define SOFTFUSE_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define SOFTFUSE_EITHER_SIDE
#endif

namespace softfuse {

using std::int64_t;

template <class Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
template <class Real>
inline constexpr Real kNaN = std::numeric_limits<Real>::quiet_NaN();
template <class Real>
inline constexpr Real kLargest = std::numeric_limits<Real>::max();

// std::bit_cast, which device code lacks.
template <class To, class From>
SOFTFUSE_INLINE To with_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

template <class Int>
SOFTFUSE_INLINE constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
SOFTFUSE_INLINE constexpr Int round_up(Int value, std::type_identity_t<Int> multiple) {
  return ceil_div(value, multiple) * multiple;
}

SOFTFUSE_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype <= DType::kBFloat16 ? 2 : 1;
}

SOFTFUSE_INLINE constexpr bool is_float(DType dtype) { return dtype <= DType::kFloat64; }
SOFTFUSE_INLINE constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

// An element of a boolean mask. Any byte but 0 keeps its entry.
struct Keep {
  std::uint8_t byte;
};

template <class T>
SOFTFUSE_INLINE constexpr T clamped(T value, std::type_identity_t<T> low,
                                    std::type_identity_t<T> high) {
  if (value < low) return low;
  return value > high ? high : value;
}

// By value, since device code cannot refer to a constant.
template <class T>
SOFTFUSE_INLINE constexpr T smaller(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}
template <class T>
SOFTFUSE_INLINE constexpr T larger(T a, std::type_identity_t<T> b) {
  return b > a ? b : a;
}

// Overwrites its kCount terms, a power of two. Its pairs are the same however they are rotated.
template <int kCount, class Real>
SOFTFUSE_INLINE Real pairwise_sum(Real* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    SOFTFUSE_UNROLL
    for (int i = 0; i < kCount / 2; ++i) terms[i] += terms[i + kCount / 2];
    return pairwise_sum<kCount / 2>(terms);
  }
}

// A product in which a weight of 0 silences an infinity.
template <class Real>
SOFTFUSE_INLINE Real weighted(Real weight, Real value) {
  return weight == 0 ? Real{0} : weight * value;
}

// Calls `visit(T{})` with the element type that `dtype` names, among those of at most 32 bits.
SOFTFUSE_EITHER_SIDE
template <class Visit>
SOFTFUSE_INLINE auto visit_narrow_dtype(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  return visit(Float16{});
}

// The same, among the types that arithmetic in `Real` can hold.
SOFTFUSE_EITHER_SIDE
template <class Real, class Visit>
SOFTFUSE_INLINE auto visit_dtype(DType dtype, const Visit& visit) {
  if constexpr (std::is_same_v<Real, double>) {
    if (dtype == DType::kFloat64) return visit(double{});
  }
  return visit_narrow_dtype(dtype, visit);
}

// An element as the narrowest arithmetic type that holds it.
SOFTFUSE_INLINE float widen(float value) { return value; }
SOFTFUSE_INLINE double widen(double value) { return value; }
// As the floating-point mask with the same effect.
SOFTFUSE_INLINE float widen(Keep keep) { return keep.byte != 0 ? 0 : -kInfinity<float>; }

SOFTFUSE_INLINE float widen(BFloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16U;
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

SOFTFUSE_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const int exponent = (value.bits >> 10) & 0x1f;
  const int fraction = value.bits & 0x3ff;
  float magnitude = fraction == 0 ? kInfinity<float> : kNaN<float>;
  if (exponent == 0) {
    magnitude = std::ldexp(static_cast<float>(fraction), -24);
  } else if (exponent < 0x1f) {
    magnitude = std::ldexp(static_cast<float>(fraction + 0x400), exponent - 25);
  }
  return (value.bits & 0x8000) != 0 ? -magnitude : magnitude;
#endif
}

// The larger of the two, or NaN if either is: fmax would hide a NaN.
template <class Real>
SOFTFUSE_INLINE Real max_or_nan(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return (a > b || std::isnan(a)) ? a : b;
}

// exp(score - max). On the device, float's relative error is under eps * (2 + 1.2 |score - max|)
// and subnormal results are 0. The subtraction comes first: folded into the multiplication by
// log2(e), it would lose the difference between two large scores.
template <class Real>
SOFTFUSE_INLINE Real exp_below(Real score, Real max) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    constexpr float kLog2E = std::numbers::log2e_v<float>;
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"((score - max) * kLog2E));
    return result;
  }
#endif
  return std::exp(score - max);
}

// 1 / sum, for a sum that is a normal number; otherwise infinite or NaN.
template <class Real>
SOFTFUSE_INLINE Real reciprocal(Real sum) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    float guess;  // One Newton step costs less than a division's branch for subnormals.
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(sum));
    return fmaf(guess, fmaf(-sum, guess, 1.0F), guess);
  }
#endif
  return Real{1} / sum;
}

}  // namespace softfuse
