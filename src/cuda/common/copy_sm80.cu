// The copy of one contiguous array to another. As a task, it would have too few loads in flight.
#include "cuda/common/copy.h"

#include "cuda/common/launch.cuh"
#include "cuda/common/transpose.h"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRunsInFlight = 4;  // For each thread.
constexpr int kBlockLength = kThreads * kRunsInFlight * kRunSize;

template <class In, class Out>
__global__ __launch_bounds__(kThreads) void copy_kernel(int64_t first_block,
                                                        const __grid_constant__ CopyTask task) {
  const int64_t first = (first_block + blockIdx.x) * kBlockLength + threadIdx.x * kRunSize;
  const In* source = in_global_memory(reinterpret_cast<const In*>(task.source.data)) + first;
  Out* target = in_global_memory(reinterpret_cast<Out*>(task.target.data)) + first;
  const auto for_each_run = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kRunsInFlight; ++i) {
      if (const int at = i * kThreads * kRunSize; first + at < task.kept.count) visit(i, at);
    }
  };
  await_previous_kernel();

  Packed<In, kRunSize> runs[kRunsInFlight];
  for_each_run([&](int i, int at) {
    runs[i] = *reinterpret_cast<const Packed<In, kRunSize>*>(source + at);
  });
  const float factor = task.blend.factor != nullptr ? task.blend.factor->narrow : 1;
  for_each_run([&](int i, int at) {
    float values[kRunSize];
    runs[i].unpack(values);
#pragma unroll
    for (float& value : values) value = weighted(factor, task.filtered(value));
    store_packed(target + at, Packed<Out, kRunSize>::pack(values));
  });
}

bool has_vectors(const Matrix& array) {
  return array.dtype != DType::kFloat64 && array.strides.step[0] == 1 &&
         reinterpret_cast<std::uintptr_t>(array.data) % kVectorBytes == 0;
}

}  // namespace

bool try_launch_copy(const Queue& queue, const CopyTask& task) {
  if (task.summed.count != 1 || task.blend.adds) return false;
  const auto transposition = Transposition::of(task.kept, task.source, task.target);
  if (transposition && task.blend.factor == nullptr && !task.only_finite) {
    launch_transposition(queue, *transposition);
    return true;
  }
  if (task.kept.rank != 1 || task.kept.count % kRunSize != 0 || !has_vectors(task.source) ||
      !has_vectors(task.target)) {
    return false;
  }
  const auto kernel = visit_narrow_dtype(task.source.dtype, [&]<class In>(In /*element*/) {
    return visit_narrow_dtype(task.target.dtype,
                              []<class Out>(Out /*element*/) { return copy_kernel<In, Out>; });
  });
  launch(
      kernel, queue,
      {.blocks = ceil_div(task.kept.count, kBlockLength), .threads = kThreads, .dependent = true},
      task);
  return true;
}

}  // namespace softfuse::cuda
