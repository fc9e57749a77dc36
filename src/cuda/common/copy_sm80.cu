// The copy of one contiguous array, or of contiguous rows, to another. As a map, it would have too
// few loads in flight.
#include "cuda/common/copy.h"

#include "core/product.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/transpose.h"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kFragmentsInFlight = 4;  // For each thread.
constexpr int kBlockLength = kThreads * kFragmentsInFlight * kFragmentSize;
constexpr int kWarpLength = 8 * kWarpSize;  // Of a row.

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

// For rows that start anywhere, as an operand's do on its way to aligned ones. `Bits` has an
// element's size.
template <class Bits>
__global__ __launch_bounds__(kThreads) void copy_rows_kernel(int64_t first_block,
                                                             const __grid_constant__ CopyMap map) {
  constexpr int kInFlight = kWarpLength / kWarpSize;
  const int64_t length = map.kept.size[0];
  int64_t row = (first_block + blockIdx.x) * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int64_t first =
      take_digit(row, ceil_div(length, kWarpLength)) * kWarpLength + threadIdx.x % kWarpSize;
  const int64_t left = row < map.kept.size[1] ? length - first : 0;
  const auto start_in = [&](const Matrix& array) {
    return in_global_memory(reinterpret_cast<Bits*>(array.data)) +
           (row * array.strides.step[1] + first);
  };
  await_previous_kernel();
  let_next_kernel_start();
  Bits elements[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i)
    elements[i] = i * kWarpSize < left ? start_in(map.source)[i * kWarpSize] : 0;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (i * kWarpSize < left) start_in(map.target)[i * kWarpSize] = elements[i];
  }
}

bool try_launch_rows(const Queue& queue, const CopyMap& map) {
  const int bytes = size_of(map.source.dtype);
  if (map.kept.rank != 2 || map.kept.size[0] < kWarpSize || map.source.dtype != map.target.dtype ||
      (bytes != 2 && bytes != 4) || map.source.strides.step[0] != 1 ||
      map.target.strides.step[0] != 1 || map.blend.factor != nullptr || map.only_finite) {
    return false;
  }
  const int64_t warps = map.kept.size[1] * ceil_div(map.kept.size[0], kWarpLength);
  launch(bytes == 2 ? copy_rows_kernel<std::uint16_t> : copy_rows_kernel<std::uint32_t>, queue,
         {.blocks = ceil_div(warps, kThreads / kWarpSize), .threads = kThreads, .dependent = true},
         map);
  return true;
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
    return try_launch_rows(queue, map);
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
