// float32 products on wgmma. A float is exactly the sum of three bfloat16 *pieces*, each 2^-8 of
// the one before, and six of the nine products of pieces are as exact as float32.
#pragma once

#include "cuda/sm90/wgmma.cuh"

namespace softfuse::cuda::sm90 {

enum FloatPiece : std::uint8_t { kHigh, kMiddle, kLow };

// Two neighbours, as a word of each piece. In place of TF32, two pieces do.
//
// Only the last piece can be infinite, and that meets only the other operand's high one, which has
// its sign. So an infinity's products are right.
template <bool kExact>
__device__ __forceinline__ void split_pair(float first, float second, std::uint32_t* words,
                                           int pitch) {
  constexpr int kLast = kExact ? kLow : kMiddle;
#pragma unroll
  for (int piece = 0; piece < kLast; ++piece) {
    std::uint32_t word;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    first -= __uint_as_float(word << 16U);
    second -= __uint_as_float(word & 0xffff0000U);
    words[piece * pitch] = word;
  }
  const float rests[] = {first, second};
  words[kLast * pitch] = Left<BFloat16>::word_of(rests);
}

// Starts a product that overwrites `acc`. `issue(left piece, right piece, step, keeps)` adds 16
// terms.
//
// The tensor cores round each sum toward zero. So the small products come first, and the caller
// adds up the results of few steps for itself.
template <bool kExact, int kSteps, int kColumns, class Issue>
__device__ __forceinline__ void start_pieces(Accumulator<float, kColumns>& acc,
                                             const Issue& issue) {
  constexpr FloatPiece kOrder[][2] = {{kLow, kHigh},    {kHigh, kLow},    {kMiddle, kMiddle},
                                      {kMiddle, kHigh}, {kHigh, kMiddle}, {kHigh, kHigh}};
  constexpr int kFirst = kExact ? 0 : 3;
  forget(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = kFirst * kSteps; i < 6 * kSteps; ++i) {
    issue(kOrder[i / kSteps][0], kOrder[i / kSteps][1], i % kSteps,
          i == kFirst * kSteps ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }
  cute::warpgroup_commit_batch();
}

// A left operand in registers: a warp's 16 x kTerms.
template <bool kExact, int kTerms>
class LeftPieces {
 public:
  // `value_at(half, slot)` gives each of the thread's.
  template <class ValueAt>
  __device__ __forceinline__ explicit LeftPieces(const ValueAt& value_at) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      split_pair<kExact>(value_at(i % 2, i / 2 * 2), value_at(i % 2, i / 2 * 2 + 1), words_ + i,
                         kWords);
  }

  // The splitting is done by now.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < (kExact ? kPieces : kPieces - 1) * kWords; ++i)
      cute::warpgroup_fence_operand(words_[i]);
  }

  // Starts acc = these times the operand whose descriptors are `right_at(piece, step)`.
  template <gmma::Major kRight, int kColumns, class RightAt>
  __device__ __forceinline__ void start_product(Accumulator<float, kColumns>& acc,
                                                const RightAt& right_at) {
    using Mma = decltype(instruction_for<BFloat16, kColumns, kRight>());
    pin();
    start_pieces<kExact, kTerms / 16>(
        acc, [&](FloatPiece left, FloatPiece right, int step, gmma::ScaleOut keeps) {
          const std::uint32_t* own = words_ + left * kWords + 4 * step;
          [&]<std::size_t... kSums>(std::index_sequence<kSums...> /*all*/) {
            Mma::fma(own[0], own[1], own[2], own[3], right_at(right, step), acc.values[kSums]...,
                     keeps);
          }(std::make_index_sequence<kColumns / 2>());
        });
  }

 private:
  static constexpr int kWords = kTerms / 4;

  std::uint32_t words_[kPieces * kWords];
};

// Waits for the product in `part`, and adds it to the kColumns of `sum` that begin at `first`.
template <int kColumns, int kAll>
__device__ __forceinline__ void await_and_add(Accumulator<float, kAll>& sum,
                                              Accumulator<float, kColumns>& part, int first = 0) {
  cute::warpgroup_wait<0>();
  pin(part);
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) sum.values[first / 2 + i] += part.values[i];
}

}  // namespace softfuse::cuda::sm90
