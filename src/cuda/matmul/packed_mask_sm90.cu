// Finds the flags of a mask's blocks, and turns a boolean mask into bits: see PackedMask.
#include "cuda/common/launch.cuh"
#include "cuda/matmul/kernels.h"
#include "cuda/matmul/tile_bits_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kStrip = 4;  // Neighbouring blocks, which share their setup and their wait.

// A warpgroup takes a strip of blocks, with the rows that a consumer's threads have.
__global__ __launch_bounds__(kWarpgroup) void pack_mask_kernel(
    int64_t first_block, const __grid_constant__ BlockMaskMap map, std::uint32_t* bits) {
  constexpr int kKeys = TileBits::kKeys;
  const int warp = warp_index();
  int64_t matrix = first_block + blockIdx.x;
  const int64_t across = take_digit(matrix, ceil_div(map.columns(), kStrip)) * kStrip;
  const int64_t first_index = matrix * map.columns() + across;
  const Span rows = tile_span(take_digit(matrix, map.rows()), kBox);
  MatrixView strip = map.mask.first;
  strip.dtype = DType::kBool;
  strip = strip.moved(offset_of(map.matrices, map.mask.strides, matrix))
              .cut(rows, tile_span(across / kStrip, kStrip * kBox));
  const auto columns = static_cast<int>(strip.columns);

  // Past the strip's edges, the edges are read again. That leaves the flags as they are.
  const auto entry_at = [&](int half, int key) {
    const int row = min(warp * kWarpRows + row_in_warp(half), static_cast<int>(strip.rows) - 1);
    return in_global_memory(reinterpret_cast<const std::uint8_t*>(strip.data)) +
           (row * strip.row_step + key * strip.column_step);
  };
  const auto write = [&](int block, TileBits shown) {
    bits[(first_index + block) * kWarpgroup + threadIdx.x] = shown.word;
    const bool shows = __syncthreads_or(static_cast<int>(shown.word)) != 0;
    const bool changes = __syncthreads_or(static_cast<int>(~shown.word)) != 0;
    if (threadIdx.x != 0) return;
    map.flags[first_index + block] =
        (shows ? BlockMask::kShows : 0) | (changes ? BlockMask::kChanges : 0);
  };
  const int own = kKeys * place_in_quad();
  if (strip.column_step != 1 || (phase_of(strip.data) | strip.row_step | columns) % kKeys != 0) {
#pragma unroll 1
    for (int block = 0; block * kBox < columns; ++block) {
      write(block, TileBits::deal([&](int half, int key) {
              return *entry_at(half, min(block * kBox + own + key, columns - 1)) != 0;
            }));
    }
    return;
  }
  using Vector = Packed<Keep, kKeys>;
  Vector vectors[kStrip][2];
#pragma unroll
  for (int i = 0; i < 2 * kStrip; ++i) {
    vectors[i / 2][i % 2] = *reinterpret_cast<const Vector*>(
        entry_at(i % 2, 0) + min(i / 2 * kBox + own, columns - kKeys));
  }
#pragma unroll
  for (int block = 0; block < kStrip; ++block) {
    if (block * kBox >= columns) break;
    write(block, TileBits::deal([&](int half, int key) {
            return (vectors[block][half].words[key / 4] & 0xffU << key % 4 * 8) != 0;
          }));
  }
}

}  // namespace

void launch_pack(const Queue& queue, const PackedMask& mask) {
  if (mask.map.mask.first.dtype != DType::kBool) {
    run_map(queue, mask.map);
    return;
  }
  const BlockMaskMap& map = mask.map;
  const Grid grid{.blocks = map.matrices.count * map.rows() * ceil_div(map.columns(), kStrip),
                  .threads = kWarpgroup};
  launch(pack_mask_kernel, queue, grid, map, mask.bits);
}

}  // namespace softfuse::cuda::sm90
