// The copy of one contiguous array to another. As a map, it would have too few loads in flight.
#include "cuda/common/copy.h"

#include "cuda/common/launch.cuh"
#include "cuda/common/transpose.h"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kFragmentsInFlight = 4;  // For each thread.
constexpr int kBlockLength = kThreads * kFragmentsInFlight * kFragmentSize;

template <class In, class Out>
__global__ __launch_bounds__(kThreads) void copy_kernel(int64_t first_block,
                                                        const __grid_constant__ CopyMap map) {
  const int64_t first = (first_block + blockIdx.x) * kBlockLength + threadIdx.x * kFragmentSize;
  const In* source = in_global_memory(reinterpret_cast<const In*>(map.source.data)) + first;
  Out* target = in_global_memory(reinterpret_cast<Out*>(map.target.data)) + first;
  const auto for_each_fragment = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kFragmentsInFlight; ++i) {
      if (const int at = i * kThreads * kFragmentSize; first + at < map.kept.count) visit(i, at);
    }
  };
  await_previous_kernel();

  Packed<In, kFragmentSize> fragments[kFragmentsInFlight];
  for_each_fragment([&](int i, int at) {
    fragments[i] = *reinterpret_cast<const Packed<In, kFragmentSize>*>(source + at);
  });
  const float factor = map.blend.factor != nullptr ? map.blend.factor->narrow : 1;
  for_each_fragment([&](int i, int at) {
    float values[kFragmentSize];
    fragments[i].unpack(values);
#pragma unroll
    for (float& value : values) value = weighted(factor, map.filtered(value));
    store_packed(target + at, Packed<Out, kFragmentSize>::pack(values));
  });
}

bool has_vectors(const Matrix& array) {
  return array.dtype != DType::kFloat64 && array.strides.step[0] == 1 &&
         reinterpret_cast<std::uintptr_t>(array.data) % kVectorBytes == 0;
}

}  // namespace

bool try_launch_copy(const Queue& queue, const CopyMap& map) {
  if (map.summed.count != 1 || map.blend.adds || map.live.present()) return false;
  const auto transposition = Transposition::of(map.kept, map.source, map.target);
  if (transposition && map.blend.factor == nullptr && !map.only_finite) {
    launch_transposition(queue, *transposition);
    return true;
  }
  if (map.kept.rank != 1 || map.kept.count % kFragmentSize != 0 || !has_vectors(map.source) ||
      !has_vectors(map.target)) {
    return false;
  }
  const auto kernel = visit_narrow_dtype(map.source.dtype, [&]<class In>(In /*element*/) {
    return visit_narrow_dtype(map.target.dtype,
                              []<class Out>(Out /*element*/) { return copy_kernel<In, Out>; });
  });
  launch(kernel, queue,
         {.blocks = ceil_div(map.kept.count, kBlockLength), .threads = kThreads, .dependent = true},
         map);
  return true;
}

}  // namespace softfuse::cuda
