// float32 attention on Hopper has the portable mainloops, over panels of pieces. A block is one
// warpgroup, and its tile of scores is kBox x kFloatBox. All products are exact, even where TF32
// would do.
#pragma once

#include "cuda/attention/panels.cuh"
#include "cuda/sm90/piece_tile.cuh"

namespace softfuse::cuda {

template <int kTileColumns>
struct PanelShape<sm90::PieceTile<kTileColumns>> {
  using Element = float;
  using Panel = sm90::PieceTile<kTileColumns>;
  template <int kRows, bool kInterleaves>
  using Fetched = sm90::FetchedRows<kRows, kInterleaves, kTileColumns>;
  using Square = sm90::PieceTile<sm90::kFloatBox>;
  static constexpr int kColumns = kTileColumns;
  static constexpr bool kIsPerWarp = false;
  static constexpr int kGradientRows = sm90::kBox;
  static constexpr int kProductColumns = sm90::kBox;
  static constexpr int kSmallBlocks = 3;
  static constexpr bool kMayBeHalf = kColumns == kPanel<float>;
  static constexpr int kAddedAtOnce = 4;

  template <int kThreads, int kRows, bool kInterleaves>
  __device__ __forceinline__ static auto fetch(Panel tile, const MatrixView& matrix,
                                               int64_t first_row, int panel) {
    static_assert(kThreads == sm90::kWarpgroup);
    return Fetched<kRows, kInterleaves>(
        tile, matrix.cut({first_row, first_row + kRows}, tile_span(panel, kPanel<float>)));
  }

  __device__ static void show() {
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }
};

namespace sm90 {

template <int kColumns>
__device__ __forceinline__ void add_dots(Accumulator<float, kFloatBox>& acc,
                                         PieceTile<kColumns> rows, PieceTile<kColumns> keys,
                                         int columns, bool /*tf32*/) {
#pragma unroll
  for (int first = 0; first < kColumns; first += kBox) {
    if (first > 0 && first >= columns) break;
    if (first + kBox == kColumns && columns <= kColumns - kFloatBox) {
      add_shared_product<gmma::Major::K, 1>(acc, 0, rows.from(0, first), keys.from(0, first));
    } else {
      add_shared_product<gmma::Major::K>(acc, 0, rows.from(0, first), keys.from(0, first));
    }
  }
}

__device__ __forceinline__ void write_slots(PieceTile<kFloatBox> square, int row, int first_key,
                                            const float* values) {
  square.write<kFragmentSize>(row, first_key + kFragmentSize * place_in_quad(), values);
}

template <int kColumns>
__device__ __forceinline__ void clear_row(PieceTile<kColumns> panel, int row) {
  constexpr float kZeros[kFragmentSize] = {};
#pragma unroll
  for (int first = 0; first < kColumns; first += kQuad * kFragmentSize)
    panel.template write<kFragmentSize>(row, first + kFragmentSize * place_in_quad(), kZeros);
}

// The keys are too few for wgmma's rows, so `acc` has the transpose, kBox columns at a time.
template <int kColumns>
__device__ __forceinline__ void add_to_keys(Accumulator<float, kColumns>& acc,
                                            PieceTile<kFloatBox> square, PieceTile<kColumns> panel,
                                            int columns, bool /*tf32*/) {
#pragma unroll
  for (int first = 0; first < kColumns; first += kBox) {
    if (first > 0 && first >= columns) break;
    add_shared_product<gmma::Major::MN>(acc, first / 2, panel.from(0, first), square);
  }
}

template <int kColumns>
__device__ __forceinline__ void store_keys(const MatrixView& target,
                                           Accumulator<float, kColumns>& acc,
                                           PieceTile<kColumns> spare) {
#pragma unroll
  for (int first = 0; first < kColumns; first += kBox) {
    Accumulator<float, kFloatBox> part;
    memcpy(part.values, acc.values + first / 4, sizeof part);
    const Span own{first + warps_first_row(), first + warps_first_row() + kWarpRows};
    const MatrixView transposed = target.transposed().cut(own, {0, kFloatBox});
    if (transposed.dtype != DType::kFloat32) {
      store_elements<false>(transposed, part, spare.end(warps_first_row()));
      continue;
    }
    float* start = in_global_memory(reinterpret_cast<float*>(transposed.data));
    part.map([&](int half, int slot, float sum) {
      if (row_in_warp(half) < transposed.rows && column_of(slot) < transposed.columns)
        start[row_in_warp(half) * transposed.row_step + column_of(slot) * transposed.column_step] =
            sum;
      return sum;
    });
  }
}

// The form of a kernel that the plan names. `kernel_for(is_plain, panel)` gives each.
template <class KernelFor>
auto float_form_of(const MatmulPlan& plan, const KernelFor& kernel_for) {
  const auto with = [&](auto panel) {
    return plan.plain ? kernel_for(std::true_type(), panel) : kernel_for(std::false_type(), panel);
  };
  return plan.tiling.columns == kBox ? with(PieceTile<kBox>{}) : with(PieceTile<2 * kBox>{});
}

}  // namespace sm90
}  // namespace softfuse::cuda
