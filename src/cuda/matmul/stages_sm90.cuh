// Hopper's softmax_matmul: a block's work tiles, its stages, and the producer warpgroup.
#pragma once

#include "cuda/matmul/masked_tiles_sm90.cuh"
#include "cuda/matmul/score_tile.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace softfuse::cuda::sm90 {

struct Maps {
  CUtensorMap a;
  CUtensorMap v;
  const std::uint32_t* mask_bits;
};

// As MaskedTiles, without a mask.
template <int kKeys>
struct EveryTile {
  [[nodiscard]] __device__ static KeyTile from(int key) { return {key}; }
};

template <int kKeys>
__device__ KeyTile next_tile(EveryTile<kKeys> /*tiles*/, KeyTile tile) {
  return {tile.key + kKeys};
}

// The next tile is mostly shown too, which is quicker to test than to search for.
template <int kKeys>
__device__ __forceinline__ KeyTile next_tile(const MaskedTiles<kKeys>& tiles, KeyTile tile) {
  if ((tile.later_shown & 1U) == 0) [[unlikely]]
    return tiles.after(tile);
  return {tile.key + kKeys, tile.later_shown >> 1U, tile.changed >> 1U};
}

// A stage has a tile of a, one of any mask or its bits, and then the boxes of v. After the
// stages come the consumer warps' spare memory, and each warp's list of masked tiles.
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
  [[nodiscard]] __device__ std::byte* added(int stage) const {
    return values(stage) - rows() * kShiftedRowBytes;
  }
  [[nodiscard]] __device__ std::uint32_t* mask_bits(int stage) const {
    return reinterpret_cast<std::uint32_t*>(values(stage) - kMaskBitsBytes);
  }
  [[nodiscard]] __device__ std::byte* spare(int warp) const {
    return scores(plan.stages) + warp * kSpareBytes;
  }

  template <Options kOptions>
  [[nodiscard]] __device__ bool adds() const {
    return kOptions == Options::kAny && problem.masking.adds();
  }

  // Whether a tile's stage has the bits of a boolean mask.
  template <Options kOptions>
  [[nodiscard]] __device__ bool has_bits(KeyTile tile) const {
    if (kOptions != Options::kAny) return kOptions == Options::kBooleanMask;
    return tile.is_partial() && problem.masking.mask.dtype == DType::kBool &&
           problem.masking.mask.present();
  }

  // The block's rows of a mask that is added.
  [[nodiscard]] __device__ MatrixView added_rows(const MatmulWorkTile& work_tile) const {
    const Matrix& mask = problem.masking.mask;
    const MatrixView first{mask.data,        mask.dtype,           problem.height(),
                           problem.length(), mask.strides.step[0], 1};
    return first.moved(mask.offset(problem.rows, work_tile.matrix * problem.height()))
        .cut(work_tile.rows, {0, problem.length()});
  }

  // Calls `visit(work_tile, tiles, first, last)` with the keys of each of its work tiles. Every
  // other wave runs backward, so that a block that had a long work tile gets a short one.
  template <int kKeys, Options kOptions, class Visit>
  __device__ __forceinline__ void for_each_work_tile(const Visit& visit) const {
    const int64_t wave = plan.persistent ? plan.tiling.slots : problem.work_tiles();
    int64_t place = index >> (plan.cluster - 1);
#pragma unroll 1
    for (int64_t done = 0; done + place < problem.work_tiles();
         done += wave, place = wave - 1 - place) {
      const MatmulWorkTile work_tile = problem.work_tile(done + place);
      const Span keys = problem.keys_for(
          work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows), kKeys);
      const int first = same_in_warp(static_cast<int>(keys.first));
      const int last = same_in_warp(static_cast<int>(keys.last));
      if constexpr (kOptions == Options::kNone) {
        visit(work_tile, EveryTile<kKeys>(), first, last);
      } else {
        static_assert(sizeof(MaskedTiles<kKeys>) == kTileListBytes);
        auto& tiles =
            reinterpret_cast<MaskedTiles<kKeys>*>(spare(rows() / kWarpRows))[warp_index()];
        tiles.find(problem.block_mask.at(work_tile.matrix), work_tile.rows, {first, last});
        __syncwarp();
        visit(work_tile, tiles, first, last);
      }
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

// The bits of a boolean mask for a block's rows: see PackedMask. A consumer's own load would wait
// behind all the stages that are on their way.
class MaskBits {
 public:
  __device__ MaskBits(const Block& block, const std::uint32_t* bits,
                      const MatmulWorkTile& work_tile) {
    const BlockMask& blocks = block.problem.block_mask;
    const int64_t first = blocks.at(work_tile.matrix).flags - blocks.flags;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t down = min(work_tile.rows.first / kBox + i, blocks.rows - 1);
      firsts_[i] = bits + (first + down * blocks.columns) * kWarpgroup;
    }
  }

  __device__ __forceinline__ void copy(std::uint32_t* target, int key,
                                       std::uint64_t* barrier) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      cute::SM90_BULK_COPY_G2S::copy(firsts_[i] + int64_t{key / kBox} * kWarpgroup, barrier,
                                     target + i * kWarpgroup, kMaskBitsBytes / 2);
    }
  }

 private:
  const std::uint32_t* firsts_[2];  // For each consumer.
};

// For the whole warpgroup if that has shifted rows to copy, and otherwise for its first warp.
template <class T, int kColumns, bool kShifted, Options kOptions>
__device__ __forceinline__ void produce(const Block& block, const Maps& maps, Pipeline& pipeline) {
  const MatmulProblem& problem = block.problem;
  const bool leads = threadIdx.x % kWarpgroup == 0;
  const int bytes = block.plan.stage_bytes - block.plan.score_bytes +
                    (kShifted ? 0 : block.plan.box_rows * kBoxRowBytes);
  const bool adds = block.adds<kOptions>();
  block.for_each_work_tile<kDepth<T>, kOptions>([&](const MatmulWorkTile& work_tile,
                                                    const auto& tiles, int first, int last) {
    const BoxSource a(maps.a, problem.a, problem.batch, work_tile.matrix);
    const BoxSource v(maps.v, problem.v, problem.batch, work_tile.matrix);
    const int row = static_cast<int>(work_tile.rows.first) + block.rank() * block.rows();
    const MatrixView rows = operand<T>(problem.a, problem.batch, work_tile.matrix)
                                .cut({row, row + block.rows()}, {0, last});
    const MatrixView added = adds ? block.added_rows(work_tile) : MatrixView{};
    const MaskBits mask_bits(block, maps.mask_bits, work_tile);
#pragma unroll 1
    for (KeyTile tile = tiles.from(first); tile.key < last;
         tile = next_tile(tiles, tile), pipeline.advance()) {
      const int key = tile.key;
      pipeline.await_empty();
      if constexpr (kShifted)
        copy_shifted<T>(block.scores(pipeline.stage()), rows, key, last, problem.x.end);
      if (adds && tile.is_partial())
        copy_shifted<T>(block.added(pipeline.stage()), added, key, last, problem.masking.mask.end);
      if (kShifted || adds) pipeline.count_own_copies();
      if (leads) {
        const bool hides = block.has_bits<kOptions>(tile);
        std::uint64_t* barrier = pipeline.expect(bytes + (hides ? kMaskBitsBytes : 0));
        if (hides) mask_bits.copy(block.mask_bits(pipeline.stage()), key, barrier);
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
