// Reads the offsets and lengths, and lists the work of the kernels that follow. One block lists
// tiles of rows for the sequences with many queries, and one lists parts of keys for those with
// few.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/attention/decode_work.cuh"
#include "cuda/attention/kernels.h"
#include "cuda/common/launch.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 256;

// A scan over values that come a block's worth at a time.
template <class Operation>
struct RunningScan {
  int64_t total = 0;

  // For all threads. Returns the result of the values before this one.
  __device__ int64_t before(int64_t value) {
    using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    int64_t earlier = 0;
    int64_t all = 0;
    Scan(storage).ExclusiveScan(value, earlier, total, Operation(), all);
    __syncthreads();
    total = Operation()(total, all);
    return earlier;
  }
};

// CUDA 12.6 has no cuda::maximum.
struct Larger {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a < b ? b : a; }
};

using RunningSum = RunningScan<::cuda::std::plus<>>;

struct Sequence {
  int64_t index;
  Span queries;
};

// Calls `visit(sequence)` in all threads at once. The sequences past the last have no rows.
template <class Visit>
__device__ void for_each_sequence(const PagedProblem& problem, const Visit& visit) {
  const Packing& packing = problem.packing;
  const int64_t count = problem.sequences() + (packing.present() ? 2 : 0);
  // With their running max, even bad offsets give each token to one sequence.
  RunningScan<Larger> ends;
#pragma unroll 1
  for (int64_t done = 0; done < count; done += kThreads) {
    const int64_t i = done + threadIdx.x;
    Sequence own{i, {}};
    if (packing.present()) {
      const int64_t offset = i < count - 1 ? packing.queries[i] : problem.queries;
      const int64_t end = packing.queries.has(offset) ? offset : 0;
      const int64_t first = ends.before(end);
      own = {packing.nearest_sequence(i - 1), {first, max(first, end)}};
    } else if (i < count) {
      own.queries.last = problem.queries;
    }
    visit(own);
  }
}

// About how many the decoding kernel reads for a sequence. It finds the very keys for itself.
__device__ int key_tiles_of(const PagedProblem& problem, const DecodePlan& plan,
                            const Sequence& own) {
  if (own.queries.size() == 0 || !plan.takes(own.queries.size())) return 0;
  const auto keys_of = [&](int64_t query) {
    return sight_of(problem, plan, {static_cast<int>(own.index), 0, static_cast<int>(query)}).keys;
  };
  Span keys = keys_of(own.queries.first);
  if (own.queries.size() > 1) keys = hull(keys, keys_of(own.queries.last - 1));
  return ceil_div(static_cast<int>(keys.size()), kDecodeKeys);
}

// Of the decoding kernel.
struct Reads {
  int64_t tiles = 0;
  int64_t row_tiles = 0;
  int longest = 0;

  __device__ Reads operator+(const Reads& other) const {
    return {tiles + other.tiles, row_tiles + other.row_tiles, max(longest, other.longest)};
  }
};

__device__ KeySplit split_for(const PagedProblem& problem, const DecodePlan& plan) {
  Reads own;
  for_each_sequence(problem, [&](const Sequence& sequence) {
    if (!plan.takes(sequence.queries.size())) return;
    const int key_tiles = key_tiles_of(problem, plan, sequence);
    const int64_t row_tiles = plan.row_tiles(sequence.queries.size()) * int64_t{plan.key_heads};
    own = own + Reads{key_tiles * row_tiles, row_tiles, key_tiles};
  });
  using Reduce = cub::BlockReduce<Reads, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ KeySplit split;
  const Reads all = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) {
    const bool are_even = 4 * all.row_tiles * all.longest <= 5 * all.tiles;
    split = are_even ? plan.even_split(all.row_tiles, all.longest) : plan.uneven_split(all.tiles);
  }
  __syncthreads();
  return split;
}

__device__ void list_decode_tiles(const PagedProblem& problem, const DecodePlan& plan) {
  const KeySplit split = plan.is_invariant ? KeySplit{} : split_for(problem, plan);
  RunningSum tiles;
  RunningSum slots;
  for_each_sequence(problem, [&](const Sequence& own) {
    const int queries = plan.takes(own.queries.size()) ? static_cast<int>(own.queries.size()) : 0;
    const int parts = plan.parts(queries, key_tiles_of(problem, plan, own), split);
    const int row_tiles = plan.row_tiles(queries);
    const int first_query = static_cast<int>(own.queries.first);
    DecodeTile* next = plan.list + tiles.before(parts * row_tiles);
    const int64_t first_slot = slots.before(parts > 1 ? parts * queries * problem.heads() : 0);
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
#pragma unroll 1
      for (int tile = 0; tile < row_tiles; ++tile) {
        *next++ = {static_cast<int>(own.index),
                   first_query,
                   queries,
                   tile * kWarpRows,
                   part,
                   parts,
                   first_slot};
      }
    }
  });
  for (int64_t i = tiles.total + threadIdx.x; i < plan.tiles; i += kThreads) plan.list[i] = {};
}

__device__ void list_row_tiles(const PagedProblem& problem, const DecodePlan& plan) {
  RunningSum tiles;
  for_each_sequence(problem, [&](const Sequence& own) {
    const Span tokens = plan.takes(own.queries.size()) ? Span{} : own.queries;
    const int64_t first = tiles.before(ceil_div(tokens.size(), problem.tiling.rows));
    problem.list_tiles(own.index, tokens, problem.listed_tiles + first);
  });
  for (int64_t i = tiles.total + threadIdx.x; i < problem.row_tiles; i += kThreads)
    problem.listed_tiles[i] = {};
}

__global__ __launch_bounds__(kThreads) void tile_lists_kernel(
    int64_t /*first_block*/, const __grid_constant__ PagedProblem problem,
    const __grid_constant__ DecodePlan plan) {
  let_next_kernel_start();
  await_previous_kernel();
  if (blockIdx.x == 0 && plan.is_listed) list_decode_tiles(problem, plan);
  if (blockIdx.x == 1 && problem.listed_tiles != nullptr) list_row_tiles(problem, plan);
}

}  // namespace

void launch_tile_lists(const Queue& queue, const PagedProblem& problem, const DecodePlan& plan) {
  launch(tile_lists_kernel, queue, {.blocks = 2, .threads = kThreads, .dependent = true}, problem,
         plan);
}

}  // namespace softfuse::cuda
