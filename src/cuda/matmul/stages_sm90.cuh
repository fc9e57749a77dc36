// Hopper's softmax_matmul: a block's work tiles, its stages, and the producer warpgroup.
#pragma once

#include "cuda/matmul/score_tile.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace softfuse::cuda::sm90 {

struct Maps {
  CUtensorMap a;
  CUtensorMap v;
};

// A stage has a tile of a, and then the boxes of v.
struct Block {
  const MatmulProblem& problem;
  const MatmulPlan& plan;
  int64_t index;
  std::byte* memory;

  [[nodiscard]] __device__ int rank() const { return static_cast<int>(index) & (plan.cluster - 1); }
  [[nodiscard]] __device__ int rows() const { return (plan.threads / kWarpgroup - 1) * kBox; }
  [[nodiscard]] __device__ std::byte* scores(int stage) const {
    return memory + stage * plan.stage_bytes;
  }
  [[nodiscard]] __device__ std::byte* values(int stage) const {
    return scores(stage) + plan.score_bytes;
  }

  // Calls `visit(work_tile, first, last)` with the keys of each of its work tiles. Every other wave
  // runs backward, so that a block that had a long work tile gets a short one.
  template <int kKeys, class Visit>
  __device__ __forceinline__ void for_each_work_tile(const Visit& visit) const {
    const int64_t wave = plan.persistent ? plan.tiling.slots : problem.work_tiles();
    int64_t place = index >> (plan.cluster - 1);
#pragma unroll 1
    for (int64_t done = 0; done + place < problem.work_tiles();
         done += wave, place = wave - 1 - place) {
      const MatmulWorkTile work_tile = problem.work_tile(done + place);
      const Span keys = problem.keys_for(
          work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows), kKeys);
      visit(work_tile, same_in_warp(static_cast<int>(keys.first)),
            same_in_warp(static_cast<int>(keys.last)));
    }
  }
};

// TMA cannot start a row at just any address. So the warpgroup copies such rows of a
// from the vector in which they start, and each keeps its phase.
template <class T>
__device__ __forceinline__ void copy_shifted(std::byte* tile, const MatrixView& rows, int key,
                                             int last, const std::byte* array_end) {
  const auto copy = [&](int first_row, int count, int vector) {
    const T* start = reinterpret_cast<const T*>(rows.data) +
                     (first_row * rows.row_step + key + vector * kVector<T>);
    const int skipped = phase_of(start) / int{sizeof(T)};
    if (key + vector * kVector<T> - skipped >= last) return;
    const T* from = start - skipped;
    constexpr int kRowsAtOnce = kWarpgroup / kLineVectors;
#pragma unroll
    for (int row = first_row, i = 0; i < count;
         ++i, row += kRowsAtOnce, from += kRowsAtOnce * rows.row_step) {
      if (row < static_cast<int>(rows.rows)) {
        copy_vector_before(
            array_end, reinterpret_cast<T*>(tile + row * kShiftedRowBytes) + vector * kVector<T>,
            from);
      }
    }
  };
  const auto thread = static_cast<int>(threadIdx.x % kWarpgroup);
  copy(thread / kLineVectors, kLineVectors, thread % kLineVectors);
  copy(thread, 1, kLineVectors);
}

// A warp's 16 rows of such a tile, as SwizzledRows gives them.
template <class T>
class ShiftedRows {
 public:
  __device__ ShiftedRows(const MatrixView& rows, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + row_in_warp(half);
      starts_[half] = row * kShiftedRowBytes + 4 * place_in_quad() +
                      phase_of(reinterpret_cast<const T*>(rows.data) + row * rows.row_step);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Left<T> read(const std::byte* tile) const {
    Left<T> left;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* words = reinterpret_cast<const std::uint32_t*>(tile + (starts_[half] & ~3));
#pragma unroll
      for (int i = 0; i < Left<T>::kWords; ++i) {
        left.words[half][i] =
            __funnelshift_r(words[kQuad * i], words[kQuad * i + 1], 8 * starts_[half]);
      }
    }
    return left;
  }

 private:
  int starts_[2];
};

// In a cluster, each block fetches half of v for both: half of its keys, or one of float's terms.
template <class T, int kColumns>
__device__ __forceinline__ void copy_values(const Block& block, const BoxSource& v, int stage,
                                            int key, int column, std::uint64_t* barrier) {
  const int cluster = block.plan.cluster;
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll 1
    for (int term = block.rank(); term < 2; term += cluster) {
      v.copy(block.values(stage) + term * kColumns * kBoxRowBytes,
             term * static_cast<int>(block.problem.width()) + column, key, barrier, cluster);
    }
  } else {
    const int own = block.rank() * kBox / 2;
#pragma unroll
    for (int box = 0; box < kColumns / kBox; ++box) {
      v.copy(block.values(stage) + box * kBoxBytes + own * kBoxRowBytes, key + own,
             column + box * kBox, barrier, cluster);
    }
  }
}

// For the whole warpgroup if kShifted, and otherwise for its first warp.
template <class T, int kColumns, bool kShifted>
__device__ __forceinline__ void produce(const Block& block, const Maps& maps, Pipeline& pipeline) {
  const MatmulProblem& problem = block.problem;
  const bool leads = threadIdx.x % kWarpgroup == 0;
  const int bytes = block.plan.stage_bytes - block.plan.score_bytes +
                    (kShifted ? 0 : block.plan.box_rows * kBoxRowBytes);
  block.for_each_work_tile<kDepth<T>>([&](const MatmulWorkTile& work_tile, int first, int last) {
    const BoxSource a(maps.a, problem.a, problem.batch, work_tile.matrix);
    const BoxSource v(maps.v, problem.v, problem.batch, work_tile.matrix);
    const int row = static_cast<int>(work_tile.rows.first) + block.rank() * block.rows();
    const MatrixView rows = operand<T>(problem.a, problem.batch, work_tile.matrix)
                                .cut({row, row + block.rows()}, {0, last});
#pragma unroll 1
    for (int key = first; key < last; key += kDepth<T>, pipeline.advance()) {
      pipeline.await_empty();
      if constexpr (kShifted) {
        copy_shifted<T>(block.scores(pipeline.stage()), rows, key, last, problem.x.end);
        pipeline.count_own_copies();
      }
      if (leads) {
        std::uint64_t* barrier = pipeline.expect(bytes);
        if constexpr (!kShifted)
          a.copy(block.scores(pipeline.stage()), row, key, barrier, 1, block.plan.evicts_scores);
        copy_values<T, kColumns>(block, v, pipeline.stage(), key,
                                 static_cast<int>(work_tile.columns.first), barrier);
      }
      __syncwarp();
    }
  });
  pipeline.close();
}

// Values past every row's length may be NaN, which a weight of 0 would not silence.
template <class T>
__device__ void zero_values_from(const Block& block, std::byte* values, int key) {
  const int threads = block.plan.threads - kWarpgroup;
  const int bytes = block.plan.stage_bytes - block.plan.score_bytes;
#pragma unroll 1
  for (int at = threadIdx.x * 4; at < bytes; at += threads * 4) {
    const int row = at / kBoxRowBytes;
    const int unswizzled = at % kBoxRowBytes ^ row % 8 * kVectorBytes;
    if ((sizeof(T) == 2 ? row % kBox : unswizzled / 4) >= key)
      *reinterpret_cast<int*>(values + at) = 0;
  }
  cutlass::arch::fence_view_async_shared();
  sync_first_warps(threads / kWarpSize);
}

}  // namespace softfuse::cuda::sm90
