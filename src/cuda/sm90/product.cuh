// A warpgroup's product of 64 rows in registers and swizzled boxes in shared memory. Each warp's
// operand and sums are laid out as in primitives/product.cuh.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/primitives/product.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr int kBoxBytes = kBox * kBoxRowBytes;

// A warp's 16 rows of a box, in which vector v of row r lies at place v ^ r % 8.
template <class T>
__device__ __forceinline__ Left<T> load_swizzled(const std::byte* rows) {
  Left<T> left;
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < Left<T>::kWords; i += 2) {
    load_matrices<false>(rows + lane % 16 * kBoxRowBytes + ((i + lane / 16) ^ lane % 8) * kVectorBytes,
                         left.words[0][i], left.words[1][i], left.words[0][i + 1],
                         left.words[1][i + 1]);
  }
  return left;
}

template <class T, int kColumns>
constexpr __device__ auto instruction_for() {
  namespace gmma = cute::SM90::GMMA;
  constexpr gmma::Major kLeft = gmma::Major::K;
  constexpr gmma::Major kRight = gmma::Major::MN;
  constexpr bool kIsHalf = std::is_same_v<T, Float16>;
  if constexpr (kColumns == 64) {
    return std::conditional_t<kIsHalf, gmma::MMA_64x64x16_F32F16F16_RS<kLeft, kRight>,
                              gmma::MMA_64x64x16_F32BF16BF16_RS<kLeft, kRight>>{};
  } else if constexpr (kColumns == 128) {
    return std::conditional_t<kIsHalf, gmma::MMA_64x128x16_F32F16F16_RS<kLeft, kRight>,
                              gmma::MMA_64x128x16_F32BF16BF16_RS<kLeft, kRight>>{};
  } else {
    static_assert(kColumns == 256);
    return std::conditional_t<kIsHalf, gmma::MMA_64x256x16_F32F16F16_RS<kLeft, kRight>,
                              gmma::MMA_64x256x16_F32BF16BF16_RS<kLeft, kRight>>{};
  }
}

// Keeps the compiler from moving its work on these values past the start or end of a product.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(values[i]);
}

template <class Mma, class T, std::size_t... kSums>
__device__ __forceinline__ void issue(float* sums, const Left<T>& left, int at, std::uint64_t right,
                                      std::index_sequence<kSums...> /*all*/) {
  Mma::fma(left.words[0][at], left.words[1][at], left.words[0][at + 1], left.words[1][at + 1], right,
           sums[kSums]...);
}

// Starts sums += left * right, where right is a box for each kBox columns.
template <class T, int kColumns>
__device__ __forceinline__ void start_product(Sums<float, kColumns>& sums, const Left<T>& left,
                                              const std::byte* right) {
  // A descriptor counts in vectors.
  cute::GmmaDescriptor layout;
  layout.bitfield.leading_byte_offset_ = kBoxBytes / kVectorBytes;
  layout.bitfield.stride_byte_offset_ = kSwizzleBytes / kVectorBytes;
  layout.bitfield.layout_type_ = static_cast<std::uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  constexpr unsigned kOwnBlock = 0x3ffff;  // Higher bits name a block of the cluster.
  const unsigned start = (cute::cast_smem_ptr_to_uint(right) & kOwnBlock) / kVectorBytes;

  pin(sums.values);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < Left<T>::kWords; i += 2) {
    issue<decltype(instruction_for<T, kColumns>())>(
        sums.values, left, i, layout.desc_ | (start + i * kSwizzleBytes / kVectorBytes),
        std::make_index_sequence<kColumns / 2>());
  }
  cute::warpgroup_commit_batch();
}

template <int kColumns>
__device__ __forceinline__ void await_product(Sums<float, kColumns>& sums) {
  cute::warpgroup_wait<0>();
  pin(sums.values);
}

}  // namespace softfuse::cuda::sm90
