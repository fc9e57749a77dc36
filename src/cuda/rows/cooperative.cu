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

__device__ State<float> receive(Word& mailbox) {
  Word word;
  while ((word = Mailbox(mailbox).load(::cuda::memory_order_relaxed)) == kPending) __nanosleep(300);
  return {.max = __uint_as_float(word), .sum = __uint_as_float(word >> 32U)};
}

// A row has no more slices than there are blocks, so it ends at most one turn after it starts; and
// a block publishes its next turn's leaves before it waits for this turn's. So none waits for ever.
template <class T, bool kPlain>
__global__ __maxnreg__(kPlain ? 64 : 128) void cooperative_rows_kernel(
    const __grid_constant__ RowProblem problem, const __grid_constant__ SlicePlan plan,
    Word* mailboxes) {
  const int64_t slices = problem.rows.count * plan.slices;
  const auto turns = static_cast<int>(ceil_div(slices - blockIdx.x, gridDim.x));
  const auto slice_of = [&](int turn) {
    return Slice<T, kPlain>::at(problem, plan, int64_t{turn} * gridDim.x + blockIdx.x,
                                turn % kCooperativeStages);
  };

#pragma unroll 1
  for (int turn = 1 - kCooperativeStages; turn < turns; ++turn) {
    int newest_groups = 0;
    if (turn + 2 < turns) {
      const auto arriving = slice_of(turn + 2);
      __syncwarp();
      arriving.fetch();
      newest_groups = arriving.groups();
    }
    if (turn + 1 >= 0 && turn + 1 < turns) {
      const auto arrived = slice_of(turn + 1);
      Word* leaves = mailboxes + arrived.row() * plan.leaves;
      arrived.reduce_to_leaves([&](int leaf, State<float> state) { send(leaves[leaf], state); },
                               newest_groups);
    }
    __syncthreads();
    if (turn < 0) continue;

    const auto reduced = slice_of(turn);
    for (int leaf = static_cast<int>(threadIdx.x); leaf < plan.leaves; leaf += blockDim.x) {
      reduced.leaves()[leaf] = receive(mailboxes[reduced.row() * plan.leaves + leaf]);
    }
    __syncthreads();
    reduced.normalise(merge_in_warp(reduced.leaves(), plan.leaves));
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
  // Whole rows per turn leave the exchange a turn of slack; that is worth a few idle blocks.
  const int64_t whole_rows = resident - resident % slice.slices;
  const int64_t blocks =
      std::min(grid.blocks, 100 * whole_rows >= slice.policy * resident ? whole_rows : resident);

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
