// Shares the items of a task among threads.
#include "core/array_tasks.h"
#include "core/attention/attention.h"
#include "core/linear/loss.h"
#include "core/matmul/output_tasks.h"
#include "core/softmax/mask_gradient.h"
#include "core/softmax/state_tasks.h"
#include "core/sums.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/simd/sizes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/tasks.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/run-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Task>
void solve_items(const Task& task, int64_t first, int64_t last) {
  for (int64_t item = first; item < last; ++item) task.template solve<Run>(item);
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

TaskShape task_shape(int /*threads*/) { return {.run_size = kRunSize, .items = 128}; }

template <class Task>
void run_task(int threads, const Task& task) {
  auto* solve = SOFTFUSE_DISPATCH(solve_items<Task>);
  parallel_for(task.count(), useful_threads(threads, task.count() * task.cost()),
               [&](int64_t first, int64_t last, int /*thread*/) { solve(task, first, last); });
}

#define SOFTFUSE_INSTANTIATE(Task) template void run_task(int, const Task&);
SOFTFUSE_FOR_EACH_TASK(SOFTFUSE_INSTANTIATE)

}  // namespace softfuse::cpu
#endif
