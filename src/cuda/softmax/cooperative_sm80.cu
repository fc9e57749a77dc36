// A row that fits the shared memory of the whole chip: still read once and written once. The launch
// is cooperative, so all blocks are resident and may wait for one another's chunks, which travel
// through L2. Blocks take slices in turn, and write each one `stages` - 1 turns after reducing it,
// so memory stays busy through the exchange.
#include "cuda/common/launch.cuh"
#include "cuda/softmax/exchange.cuh"
#include "cuda/softmax/grid.cuh"
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/slices.cuh"

namespace softfuse::cuda {
namespace {

// The last warp is the block's messenger, so that the others never wait on L2. A row's slices lie
// within that many turns of one another, and a turn's chunks are sent before it waits; hence the
// earliest unfinished row always gets all of its chunks, and no block waits for ever.
template <class Form>
__global__ __maxnreg__(std::max(Form::kRegisters, 80)) void cooperative_rows_kernel(
    const __grid_constant__ RowProblem problem, const __grid_constant__ SlicePlan plan,
    ExchangeSlot* exchange) {
  const auto turns =
      static_cast<int>(ceil_div(problem.rows.count * plan.slices - blockIdx.x, gridDim.x));
  const auto is_turn = [&](int turn) { return turn >= 0 && turn < turns; };
  const auto slice_of = [&](int turn, int stage) {
    return Form::at(problem, plan, int64_t{turn} * gridDim.x + blockIdx.x,
                    stage < plan.stages ? stage : stage - plan.stages);
  };
  const int warp = warp_index();
  const bool is_messenger = warp == plan.warps;
  State<float>* chunks = slice_of(0, 0).chunks();
  State<float>* row_states = chunks + plan.chunks;  // One for each stage.

  int stage = 1;  // Of the slice to write.
#pragma unroll 1
  for (int turn = 1 - plan.stages; turn < turns; ++turn) {
    if (is_messenger) {
      if (is_turn(turn)) {
        const State<float> state = receive(exchange + slice_of(turn, 0).row() * plan.chunks,
                                           plan.chunks, plan.patience, chunks);
        if (lane_index() == 0) row_states[stage] = state;
      }
    } else {
      __syncwarp();
      if (const int lag = plan.stages - 1; is_turn(turn + lag)) {
        const auto reducing = slice_of(turn + lag, stage + lag);
        reducing.fetch_all();
        reducing.reduce_segments();
        sync_first_warps(plan.warps);
        if (warp == 0) {
          ExchangeSlot* own = exchange + reducing.row() * plan.chunks;
          reducing.publish_chunks([&](int chunk, State<float> state) { send(own[chunk], state); });
        }
      }
    }
    __syncthreads();
    if (!is_messenger) {
      if (is_turn(turn)) slice_of(turn, stage).normalise(row_states[stage]);
    } else if (is_turn(turn + plan.stages)) {
      // The next slice has no stage until this one is written, but L2 can take it meanwhile.
      slice_of(turn + plan.stages, 0).prefetch();
    }
    if (++stage == plan.stages) stage = 0;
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
  const DeviceLimits& limits = call.queue.limits();  // They may be another GPU's.
  const int64_t resident = int64_t{limits.multiprocessors} *
                           std::min(per_multiprocessor, limits.blocks_that_fit(grid.shared_bytes));
  if (resident * (slice.stages - 1) < slice.slices) return false;
  const int64_t blocks = std::min(grid.blocks, resident);

  check(cudaMemsetAsync(call.workspace, 0xff, rows * slice.chunks * sizeof(ExchangeSlot),
                        static_cast<cudaStream_t>(call.queue.stream())),
        "clear the workspace");
  grid.cooperative = true;
  const cudaError_t status =
      cudaLaunchKernelEx(LaunchConfig(call.queue, grid).with_blocks(blocks), kernel, call.problem,
                         slice, reinterpret_cast<ExchangeSlot*>(call.workspace));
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
  return visit_slice(call.problem, call.plan, [&]<class Form>(std::type_identity<Form>) {
    return try_launch(cooperative_rows_kernel<Form>, call);
  });
}

}  // namespace softfuse::cuda
