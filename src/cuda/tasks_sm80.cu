// Tasks: a thread for each item.
#include "core/array_tasks.h"
#include "core/attention/attention.h"
#include "core/linear/loss.h"
#include "core/matmul/output_tasks.h"
#include "core/softmax/mask_gradient.h"
#include "core/softmax/state_tasks.h"
#include "core/sums.h"
#include "cuda/backend.h"
#include "cuda/common/copy.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/run.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 128;

template <class Task>
__global__ void task_kernel(int64_t first_block, const __grid_constant__ Task task) {
  const int64_t item = (first_block + blockIdx.x) * kThreads + threadIdx.x;
  await_previous_kernel();
  let_next_kernel_start();
  if (item < task.count()) task.template solve<Run>(item);
}

}  // namespace

TaskShape task_shape(const Queue& queue) {
  return {.run_size = Run::kSize, .items = int64_t{queue.limits().multiprocessors} * 4 * kThreads};
}

template <class Task>
void run_task(const Queue& queue, const Task& task) {
  if constexpr (std::is_same_v<Task, CopyTask>) {
    if (try_launch_copy(queue, task)) return;
  }
  const Grid grid{
      .blocks = ceil_div(task.count(), kThreads), .threads = kThreads, .dependent = true};
  launch(task_kernel<Task>, queue, grid, task);
}

#define SOFTFUSE_INSTANTIATE(Task) template void run_task(const Queue&, const Task&);
SOFTFUSE_FOR_EACH_TASK(SOFTFUSE_INSTANTIATE)

}  // namespace softfuse::cuda
