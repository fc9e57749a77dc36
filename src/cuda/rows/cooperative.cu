// A row that fits the shared memory of the whole chip: still read once and written once. The launch
// is cooperative, so all blocks are resident and may wait for one another's leaves, which travel
// through L2. Blocks take slices in turn and hold three: one is arriving, one has been reduced and
// its leaves are on their way, and one is being written. So memory stays busy through the exchange.
#include <cuda/atomic>

#include "cuda/primitives/launch.cuh"
#include "cuda/rows/kernels.h"
#include "cuda/rows/slice.cuh"

namespace softfuse::cuda {
namespace {

// A leaf is one 64-bit word, so it needs no flag beside it. All ones marks one that has not
// arrived: that is a NaN, but not the one that the GPU's arithmetic makes.
using Word = std::uint64_t;
using Mailbox = ::cuda::atomic_ref<Word, ::cuda::thread_scope_device>;
constexpr Word kPending = ~Word{0};

__device__ void send(Word& mailbox, State<float> leaf) {
  const Word word = Word{__float_as_uint(leaf.sum)} << 32U | __float_as_uint(leaf.max);
  Mailbox(mailbox).store(word, ::cuda::memory_order_relaxed);
}

// A warp waits for a row's leaves, and merges them by way of `room`.
__device__ State<float> receive(Word* mailboxes, int count, State<float>* room) {
  constexpr int kPerLane = kFanIn / kWarpSize;
  constexpr unsigned kPatienceNanoseconds = 300;
  Word words[kPerLane];
  for (;; __nanosleep(kPatienceNanoseconds)) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int leaf = lane_index() + i * kWarpSize;
      words[i] = leaf < count ? Mailbox(mailboxes[leaf]).load(::cuda::memory_order_relaxed) : 0;
    }
    bool pending = false;
#pragma unroll
    for (const Word word : words) pending |= word == kPending;
    if (__any_sync(~0U, static_cast<int>(pending)) == 0) break;
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (const int leaf = lane_index() + i * kWarpSize; leaf < count) {
      room[leaf] = {.max = __uint_as_float(words[i]), .sum = __uint_as_float(words[i] >> 32U)};
    }
  }
  return merge_in_warp(room, count);
}

// The last warp is the block's messenger, so that the others never wait on L2. A row has no more
// slices than there are blocks; hence a block sends each leaf after waiting for earlier rows only,
// and none waits for ever.
template <class T, bool kPlain>
__global__ __maxnreg__(96) void cooperative_rows_kernel(const __grid_constant__ RowProblem problem,
                                                        const __grid_constant__ SlicePlan plan,
                                                        Word* mailboxes) {
  const auto turns =
      static_cast<int>(ceil_div(problem.rows.count * plan.slices - blockIdx.x, gridDim.x));
  const auto slice_of = [&](int turn) {
    return Slice<T, kPlain>::at(problem, plan, int64_t{turn} * gridDim.x + blockIdx.x,
                                turn % kCooperativeStages);
  };
  const auto is_turn = [&](int turn) { return turn >= 0 && turn < turns; };
  const bool is_messenger = warp_index() == plan.warps;

  auto writing = slice_of(0);
  auto reducing = writing;
  State<float>* row_states = writing.leaves() + plan.leaves;  // For even and odd turns.
#pragma unroll 1
  for (int turn = 1 - kCooperativeStages; turn < turns; ++turn) {
    const auto arriving = slice_of(min(turn + 2, turns - 1));
    if (!is_messenger) {
      __syncwarp();
      if (is_turn(turn + 2)) arriving.fetch();
      if (is_turn(turn + 1)) reducing.reduce_segments(is_turn(turn + 2) ? arriving.groups() : 0);
    } else if (is_turn(turn)) {
      const State<float> state =
          receive(mailboxes + writing.row() * plan.leaves, plan.leaves, writing.leaves());
      if (lane_index() == 0) row_states[turn & 1] = state;
    }
    __syncthreads();
    if (!is_messenger) {
      if (is_turn(turn)) writing.normalise(row_states[turn & 1]);
    } else if (is_turn(turn + 1)) {
      Word* row_mailboxes = mailboxes + reducing.row() * plan.leaves;
      reducing.publish_leaves(
          [&](int leaf, State<float> state) { send(row_mailboxes[leaf], state); });
    }
    writing = reducing;
    reducing = arriving;
  }
}

template <class Function>
bool try_launch(Function* kernel, const RowLaunch& call) {
  const SlicePlan& slice = call.plan.slice;
  const int64_t rows = call.problem.rows.count;
  Grid grid = grid_of(call.plan);
  allow_shared_bytes(kernel, call.queue, grid.shared_bytes);
  int per_multiprocessor = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kernel, grid.threads,
                                                      grid.shared_bytes),
        "size a cooperative launch");
  const int64_t resident = int64_t{per_multiprocessor} * call.queue.limits().multiprocessors;
  if (resident < slice.slices) return false;
  const int64_t blocks = std::min(grid.blocks, resident);

  check(cudaMemsetAsync(call.workspace, 0xff, rows * slice.leaves * sizeof(Word),
                        static_cast<cudaStream_t>(call.queue.stream())),
        "clear the workspace");
  grid.cooperative = true;
  const cudaError_t status =
      cudaLaunchKernelEx(LaunchConfig(call.queue, grid).with_blocks(blocks), kernel, call.problem,
                         slice, reinterpret_cast<Word*>(call.workspace));
  // A context may own fewer multiprocessors than its device reports.
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check(status, "launch a cooperative kernel");
  return true;
}

}  // namespace

bool try_launch_cooperative(const RowLaunch& call) {
  return visit_form(call.problem, call.plan, [&](auto element, auto plain) {
    return try_launch(cooperative_rows_kernel<decltype(element), decltype(plain)::value>, call);
  });
}

}  // namespace softfuse::cuda
