// A row that fits the shared memory of the whole chip: still read once and written once. The launch
// is cooperative, so all blocks are resident and may wait for one another. They form teams, one
// block per slice; a team takes a row at a time, and its blocks exchange leaves through L2.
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
  while ((word = Mailbox(mailbox).load(::cuda::memory_order_relaxed)) == kPending) __nanosleep(100);
  return {.max = __uint_as_float(word), .sum = __uint_as_float(word >> 32U)};
}

template <class T, bool kPlain>
__global__ __maxnreg__(80) void cooperative_rows_kernel(const __grid_constant__ RowProblem problem,
                                                        const __grid_constant__ SlicePlan plan,
                                                        Word* mailboxes) {
  const int teams = static_cast<int>(gridDim.x) / plan.slices;
  const int team = static_cast<int>(blockIdx.x) / plan.slices;
  const int index = static_cast<int>(blockIdx.x) - team * plan.slices;
  Slice<T, kPlain>(problem, plan, team, index).fetch();

  for (int64_t row = team; row < problem.rows.count; row += teams) {
    const Slice<T, kPlain> slice(problem, plan, row, index);
    Word* leaves = mailboxes + row * plan.leaves;
    slice.reduce_to_leaves([&](int leaf, State<float> state) { send(leaves[leaf], state); });
    __syncthreads();
    for (int leaf = static_cast<int>(threadIdx.x); leaf < plan.leaves; leaf += blockDim.x) {
      slice.states()[leaf] = receive(leaves[leaf]);
    }
    __syncthreads();
    const State<float> state = merge_in_warp(slice.states(), plan.leaves);
    __syncthreads();

    // The next row streams in behind this one, segment by segment.
    const bool more = row + teams < problem.rows.count;
    const Slice<T, kPlain> next(problem, plan, more ? row + teams : row, index);
    slice.normalise(state, [&](int segment) {
      __syncwarp();
      if (more) next.fetch(segment);
    });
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
  const int64_t teams = per_multiprocessor * call.queue.limits().multiprocessors / slice.slices;
  if (teams == 0) return false;
  grid.blocks = std::min(teams, rows) * slice.slices;

  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeCooperative;
  attribute.val.cooperative = 1;
  const cudaLaunchConfig_t config = config_of(call.queue, grid, &attribute);
  check(cudaMemsetAsync(call.workspace, 0xff, rows * slice.leaves * sizeof(Word), config.stream),
        "clear the workspace");
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, call.problem, slice,
                                                reinterpret_cast<Word*>(call.workspace));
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
