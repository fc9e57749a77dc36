// Attention's operands pass through shared memory in panels of columns, so any head size fits.
#pragma once

#include "cuda/attention/kernels.h"
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {

__device__ inline int warps_first_row() {
  return static_cast<int>(threadIdx.x / kWarpSize) * kWarpRows;
}

// A second form of each kernel has panels of only so many columns.
template <class T>
inline constexpr int kSmallPanel = small_head_panel({sizeof(T), false});

template <class T>
__device__ int panels_of(int64_t columns) {
  return max(static_cast<int>(ceil_div(columns, kPanel<T>)), 1);
}

// What a panel has of so many columns, with zeros up to a whole step of a product.
template <class T>
__device__ int padded_columns(int64_t columns, int panel) {
  const auto own = static_cast<int>(clamped(columns - int64_t{panel} * kPanel<T>, 1, kPanel<T>));
  return round_up(own, kDepth<T>);
}

// The block starts to fill a tile from kRows of a matrix.
template <int kThreads, int kRows, bool kInterleaves, class T, int kColumns>
__device__ __forceinline__ void stage_panel(SharedTile<T, kColumns> tile, const MatrixView& matrix,
                                            int64_t first_row, int panel) {
  stage_tile<kThreads, kRows, kInterleaves>(
      tile, matrix.cut({first_row, first_row + kRows}, tile_span(panel, kPanel<T>)), kRows,
      padded_columns<T>(matrix.columns, panel));
}

// The block waits for all of its copies.
__device__ inline void show_staged() {
  await_staged();
  __syncthreads();
}

// How a head is shared among blocks. Here one has all of it; for two, see half_heads_sm90.cuh.
struct WholeHead {
  static constexpr int kBlocks = 1;

  __device__ static int panel() { return 0; }  // The block's first.
  // What the first block has written there.
  __device__ static unsigned from_first(const unsigned& shared) {
    __syncthreads();
    return shared;
  }
  // Completes tiles of dots with the other blocks' columns.
  template <class... Tiles>
  __device__ static void add_up(Tiles&... /*tiles*/) {}
};

// What the mainloops have to know of a type of panel. To fill one, the block calls fetch(), later
// land() on its result, and then show(). The panel has to be free from the start.
template <class Panel>
struct PanelShape;

template <class T, int kTileColumns>
struct PanelShape<SharedTile<T, kTileColumns>> {
  using Element = T;
  using Square = SharedTile<T, kDepth<T>>;  // Of scores.
  static constexpr int kColumns = kTileColumns;
  static constexpr bool kIsPerWarp = true;  // A product, so a warp without rows can skip it.
  // A warp has 16 rows for one product and 16 keys for the next.
  static constexpr int kGradientRows = kDepth<T>;
  static constexpr int kProductColumns = kDepth<T>;  // That are worth taking at once.
  static constexpr int kSmallBlocks = 5;  // Of a gradient, on a multiprocessor, with small panels.
  static constexpr bool kMayBeHalf = false;  // Of a head that two blocks share.
  static constexpr int kAddedAtOnce = 1;     // By an atomic operation.

  // cp.async lands by itself.
  template <int kRows, bool kInterleaves>
  struct Fetched {
    __device__ static void land(SharedTile<T, kColumns> /*tile*/) {}
  };

  template <int kThreads, int kRows, bool kInterleaves, class Source>
  __device__ __forceinline__ static Fetched<kRows, kInterleaves> fetch(SharedTile<T, kColumns> tile,
                                                                       const Source& source,
                                                                       int64_t first_row,
                                                                       int panel) {
    stage_panel<kThreads, kRows, kInterleaves>(tile, source, first_row, panel);
    commit_staged();
    return {};
  }

  __device__ static void show() { show_staged(); }
};

// fetch() and land() at once.
template <int kThreads, int kRows, bool kInterleaves, class Panel, class Source>
__device__ __forceinline__ void fill_panel(Panel tile, const Source& source, int64_t first_row,
                                           int panel) {
  PanelShape<Panel>::template fetch<kThreads, kRows, kInterleaves>(tile, source, first_row, panel)
      .land(tile);
}

// acc += the warp's rows times the transpose of `keys`. The forward and backward passes must get
// the same bits from it, since the last place of a large score decides its weight.
template <class T, int kColumns>
__device__ __forceinline__ void add_dots(Accumulator<Arithmetic<T>, kDepth<T>>& acc,
                                         SharedTile<T, kColumns> rows, SharedTile<T, kColumns> keys,
                                         int columns, bool tf32) {
#pragma unroll 1
  for (int at = 0; at < columns; at += kDepth<T>) {
    multiply_add<true, Range::kAny>(acc,
                                    Left<T>::template load<false>(rows.from(warps_first_row(), at)),
                                    keys.from(0, at), kDepth<T>, tf32);
  }
}

// A quad clears its row.
template <class T, int kColumns>
__device__ __forceinline__ void clear_row(SharedTile<T, kColumns> panel, int row) {
#pragma unroll 1
  for (int i = place_in_quad(); i < kColumns; i += kQuad) *panel.at(row, i) = {};
}

// acc += the transpose of a square of scores times a panel, for the warp's keys.
template <class T, int kColumns>
__device__ __forceinline__ void add_to_keys(Accumulator<Arithmetic<T>, kColumns>& acc,
                                            SharedTile<T, kDepth<T>> square,
                                            SharedTile<T, kColumns> panel, int columns, bool tf32) {
  multiply_add<false, Range::kAny>(
      acc, Left<T>::template load<true>(square.from(0, warps_first_row())), panel, columns, tf32);
}

// The warp stores its share of a tile of results, through its rows of a `spare` panel.
template <int kColumns, class Real, class Panel>
__device__ __forceinline__ void store_warps_rows(const MatrixView& target,
                                                 Accumulator<Real, kColumns>& acc, Panel spare) {
  const int first = warps_first_row();
  store_accumulator<typename PanelShape<Panel>::Element, false>(
      target.cut({first, first + kWarpRows}, {0, kColumns}), acc, spare.end(first));
}

// The same for what add_to_keys() has made.
template <class T, int kColumns>
__device__ __forceinline__ void store_keys(const MatrixView& target,
                                           Accumulator<Arithmetic<T>, kColumns>& acc,
                                           SharedTile<T, kColumns> spare) {
  store_warps_rows(target, acc, spare);
}

// The form of a kernel that the plan names. `kernel_for(is_plain, panel)` gives each.
template <class KernelFor>
auto portable_form_of(const MatmulPlan& plan, const KernelFor& kernel_for) {
  return form_of(plan, [&]<class T>(T /*element*/, auto is_plain) {
    return plan.tiling.columns < kPanel<T> ? kernel_for(is_plain, SharedTile<T, kSmallPanel<T>>{})
                                           : kernel_for(is_plain, SharedTile<T, kPanel<T>>{});
  });
}

}  // namespace softfuse::cuda
