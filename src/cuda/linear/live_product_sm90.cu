// The form of Hopper's linear kernel for the gradients of x and the weight, over live rows alone.
#include "cuda/common/lines.cuh"
#include "cuda/linear/mainloop_sm90.cuh"
#include "cuda/linear/split_schedule.h"

namespace softfuse::cuda::sm90 {
namespace {

constexpr int kSide = kWidestLinear;  // Of a cluster's tile.
constexpr int kAddingThreads = 256;
constexpr int kAddingBlocks = kSide * kSide / kFragmentSize / kAddingThreads;  // For a tile.

struct LiveProduct : ProductProblem {
  CUtensorMap out_map{};
  CUtensorMap pieces_map{};
  bool has_out_map = false;  // For aligned floats. Nothing else is added to.
  float* pieces = nullptr;   // A tile's sums for each.
  int64_t most_pieces = 0;
};

// TMA writes or adds a warp's floats, box by box, from buffers that it takes in turn. The last ones
// leave during the next tile's products.
template <int kColumns>
__device__ __forceinline__ void send_floats(const BoxSource& target, int row, int column, bool adds,
                                            Accumulator<float, kColumns>& acc, std::byte* buffers) {
  const bool leads = lane_index() == 0;
  if (leads) cute::tma_store_wait<0>();
#pragma unroll
  for (int first = 0; first < kColumns; first += kFloatBox) {
    std::byte* box = buffers + first / kFloatBox % kLiveBuffers * kLineBytes;
    if (leads) cute::tma_store_wait<kLiveBuffers - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kFloatBox / 2; i += 2) {
      const int own_row = row_in_warp(i / 2 % 2);
      const int byte = column_of(i / 4 * 2) * int{sizeof(float)} ^ own_row % 8 * kVectorBytes;
      store_aligned<2>(reinterpret_cast<float*>(box + own_row * kBoxRowBytes + byte),
                       acc.values + first / 2 + i);
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (!leads) continue;
    if (adds) {
      target.start_adding(box, row, column + first);
    } else {
      target.start_storing(box, row, column + first);
    }
    cute::tma_store_arrive();
  }
}

template <class T, int kColumns>
class LiveEpilogue {
 public:
  using Problem = LiveProduct;
  using TransposesX = std::true_type;

  __device__ static SplitSchedule schedule(const Problem& problem) {
    return {problem, problem.most_pieces};
  }

  // The buffers have to outlast their copies.
  __device__ static void close() { cute::tma_store_wait<0>(); }

  __device__ __forceinline__ LiveEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        factor_(problem.blend.factor != nullptr ? problem.blend.factor->narrow : 1) {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) const {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    const int part = same_in_warp(static_cast<int>(tile_.part));
    const bool is_whole = part == SplitSchedule::kWhole;
    if (is_whole && problem_.blend.factor != nullptr) {
      acc.map([&](int /*half*/, int /*slot*/, float sum) { return weighted(factor_, sum); });
    }
    if (is_whole && !problem_.has_out_map) {
      store_by_lines<T>(tile_.warps_part(as_matrix_view(problem_.out, problem_.logits)), acc,
                        link.scratch());
      return;
    }
    const int row = static_cast<int>(tile_.rows.first) + tile_.warps_first();
    send_floats(BoxSource(is_whole ? problem_.out_map : problem_.pieces_map),
                is_whole ? row : part * kSide + row % kSide,
                is_whole ? static_cast<int>(tile_.classes.first) : 0,
                is_whole && problem_.blend.adds, acc, link.scratch());
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
  float factor_;
};

__global__ __launch_bounds__(kAddingThreads) void add_pieces_kernel(
    int64_t first_block, const __grid_constant__ LiveProduct problem) {
  await_previous_kernel();
  let_next_kernel_start();
  const SplitSchedule schedule(problem, problem.most_pieces);
  const auto block = static_cast<int>(first_block + blockIdx.x);
  if (block / kAddingBlocks >= schedule.split_tiles()) return;
  const LinearWorkTile tile = schedule.piece(block / kAddingBlocks);
  const int at =
      (block % kAddingBlocks * kAddingThreads + static_cast<int>(threadIdx.x)) * kFragmentSize;
  if (at / kSide >= tile.rows.size()) return;

  float sums[kFragmentSize] = {};
#pragma unroll 4
  for (int64_t piece = tile.part; piece < schedule.pieces(); piece += schedule.split_tiles()) {
    float terms[kFragmentSize];
    load_aligned<kFragmentSize>(problem.pieces + piece * kSide * kSide + at, terms);
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) sums[i] += terms[i];
  }
  const ClassFragment<kFragmentSize> fragment(problem.entries, tile.classes.first + at % kSide,
                                              static_cast<int>(tile.classes.size()) - at % kSide);
  problem.write(tile.rows.first + at / kSide, 0, fragment, sums);
}

}  // namespace

void launch_live_product(const Queue& queue, const ProductProblem& whole, const LinearPlan& plan,
                         std::byte* workspace) {
  LiveProduct problem{whole};
  problem.logits.set_tiling(plan.tiling);
  problem.pieces = reinterpret_cast<float*>(workspace);
  problem.most_pieces = plan.most_pieces;
  const MatrixView out = as_matrix_view(problem.out, problem.logits);
  problem.has_out_map = out.dtype == DType::kFloat32 && has_separate_aligned_rows(out);
  if (problem.has_out_map) problem.out_map = tensor_map_of({out}, {}, kWarpRows);
  if (plan.most_pieces > 0) {
    problem.pieces_map = tensor_map_of(
        {MatrixView::dense(problem.pieces, plan.most_pieces * kSide, kSide, kSide)}, {}, kWarpRows);
  }
  launch_form<kWidestLinear, LiveEpilogue>(queue, problem, plan);
  if (plan.most_pieces == 0) return;
  const int64_t tiles = std::min(plan.tiling.slots, problem.logits.work_tiles());
  launch(add_pieces_kernel, queue,
         {.blocks = tiles * kAddingBlocks, .threads = kAddingThreads, .dependent = true}, problem);
}

}  // namespace softfuse::cuda::sm90
