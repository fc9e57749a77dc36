// What all of Hopper's attention kernels share.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <numbers>

#include "cuda/attention/kernels.h"
#include "cuda/matmul/grid_sm90.cuh"
#include "cuda/matmul/score_tile.cuh"
#include "cuda/sm90/box_tile.cuh"

namespace softfuse::cuda::sm90 {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
// Up to here, a weight may take a single multiply-add before its exp: the rounding of that one's
// operands moves it by under 2^-14.
inline constexpr float kModerateScore = 256;

__device__ inline float two_to_the(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// One matrix of k or v, whose tiles a warp feeds to a pipeline.
template <class T, class Tile>
class KeyStream {
 public:
  __device__ __forceinline__ KeyStream(const CUtensorMap& map, const BatchedView& batched,
                                       const Extent& batch, int64_t matrix)
      : boxes_(map, batched, batch, matrix),
        batched_(batched),
        batch_(batch),
        matrix_(static_cast<int>(matrix)) {}

  // With `only_before`, later keys arrive as zeros.
  __device__ __forceinline__ void feed(Pipeline& pipeline, std::byte* stages, int key,
                                       int only_before = 0) const {
    const Tile tile = Tile::in(stages, pipeline.stage());
    pipeline.await_empty();
    if (only_before > 0) {
      const MatrixView keys =
          operand<T>(batched_, batch_, matrix_).rows_from(key, only_before - key);
      tile.copy_only(keys, [](int /*row*/) { return true; });
      if (lane_index() == 0) pipeline.expect(0);
    } else if (lane_index() == 0) {
      tile.copy(boxes_, key, pipeline.expect(Tile::kBytes));
    }
    __syncwarp();
    pipeline.advance();
  }

 private:
  BoxSource boxes_;
  const BatchedView& batched_;
  const Extent& batch_;
  int matrix_;
};

// For KeyStream::feed(): keys past every row's length may be anything.
__device__ inline int end_within(const MatmulSource& problem, int tile_end, int last) {
  return tile_end > last && problem.masking.lengths.present() ? last : 0;
}

// The keys that a thread's two rows see. A row past the end of its matrix is the last one.
class SeenKeys {
 public:
  __device__ __forceinline__ SeenKeys(const MatmulSource& problem, int64_t matrix,
                                      int64_t warps_first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Span visible = problem.visible(row_index(problem, matrix, warps_first, half));
      first_[half] = static_cast<int>(visible.first);
      last_[half] = static_cast<int>(visible.last);
    }
    common_first_ = __reduce_max_sync(~0U, max(first_[0], first_[1]));
    common_last_ = __reduce_min_sync(~0U, min(last_[0], last_[1]));
  }

  __device__ static int64_t row_index(const MatmulSource& problem, int64_t matrix,
                                      int64_t warps_first, int half) {
    const int64_t row = clamped(warps_first + row_in_warp(half), 0, problem.height() - 1);
    return matrix * problem.height() + row;
  }

  // The same for the whole warp.
  [[nodiscard]] __device__ bool has_all(int first, int count) const {
    return first >= common_first_ && first + count <= common_last_;
  }

  template <int kKeys>
  __device__ __forceinline__ void hide_others(Accumulator<float, kKeys>& values, int first,
                                              float with) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int begin = first_[half] - first - column_of(0);
      const auto count = static_cast<unsigned>(last_[half] - first_[half]);
#pragma unroll
      for (int i = 0; i < kKeys / kQuad; ++i) {
        const unsigned place = i / 2 * 8 + i % 2 - begin;  // Wraps around before the span.
        values.at(half, i) = place < count ? values.at(half, i) : with;
      }
    }
  }

 private:
  int first_[2];
  int last_[2];
  int common_first_;
  int common_last_;
};

// `kernel_for(T{}, size)` gives the kernel, for a size of 64 or 128 or else kLargestSize.
template <int kLargestSize, class Maps, class Problem, class KernelFor>
void launch_sized(const Queue& queue, const Maps& maps, const Problem& problem,
                  const MatmulPlan& plan, const KernelFor& kernel_for) {
  const auto of_type = [&](auto element) {
    const int size = plan.tiling.columns;
    if (size == kBox) return kernel_for(element, std::integral_constant<int, kBox>());
    if (size == 2 * kBox) return kernel_for(element, std::integral_constant<int, 2 * kBox>());
    return kernel_for(element, std::integral_constant<int, kLargestSize>());
  };
  launch(plan.operands == DType::kFloat16 ? of_type(Float16{}) : of_type(BFloat16{}), queue,
         swizzled_grid(plan, problem.work_tiles()), maps, problem, plan);
}

}  // namespace softfuse::cuda::sm90
