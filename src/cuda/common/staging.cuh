// Copies stretches between global and shared memory. A staged stretch keeps its phase, the distance
// from a 16-byte boundary, so that every access to global memory is a whole aligned vector.
#pragma once

#include "cuda/common/threads.cuh"
#include "cuda/common/vectors.cuh"

namespace softfuse::cuda {

__device__ inline std::byte* dynamic_shared_memory() {
  alignas(kVectorBytes) extern __shared__ std::byte memory[];
  return memory;
}

// Where a stretch's first element lies when it is staged in `room`, which is aligned.
template <class T>
__device__ T* staged_at(std::byte* room, const T* fragment) {
  return reinterpret_cast<T*>(room + phase_of(fragment));
}

__device__ inline void copy_vector(unsigned shared_target, const std::byte* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_target), "l"(source));
}
__device__ inline void copy_vector(const void* shared_target, const void* source) {
  copy_vector(static_cast<unsigned>(__cvta_generic_to_shared(shared_target)),
              static_cast<const std::byte*>(source));
}

__device__ inline void prefetch_to_l1(const void* line) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(line)));
}
__device__ inline void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(line)));
}

// `warps` warps start the copy, each kSteps vectors per lane at a time. The first and last vectors
// take in the stretch's neighbours. Allocations start aligned, so only their end needs care: a
// vector that would pass `array_end` is copied element by element instead.
template <int kSteps, class T>
__device__ __forceinline__ void stage_in(std::byte* room, const T* fragment, int count,
                                         const std::byte* array_end, int warp, int warps) {
  constexpr int kStepBytes = kWarpSize * kVectorBytes;
  const std::byte* source = reinterpret_cast<const std::byte*>(fragment) - phase_of(fragment);
  int bytes = (phase_of(fragment) + count * int{sizeof(T)} + kVectorBytes - 1) & -kVectorBytes;
  if (source + bytes > array_end) {
    bytes -= kVectorBytes;
    const int entry = count - 1 - lane_index();
    if (warp == 0 && entry >= 0 && phase_of(fragment) + entry * int{sizeof(T)} >= bytes) {
      staged_at(room, fragment)[entry] = fragment[entry];
    }
  }
  const auto target = static_cast<unsigned>(__cvta_generic_to_shared(room));
#pragma unroll 1
  for (int piece = warp * kSteps * kStepBytes; piece < bytes;
       piece += warps * kSteps * kStepBytes) {
    const int own = piece + lane_index() * kVectorBytes;
    const std::byte* own_source = source + own;
#pragma unroll
    for (int at = 0; at < kSteps * kStepBytes; at += kStepBytes) {
      if (at >= bytes - own) continue;
      copy_vector(target + own + at, own_source + at);
    }
  }
}

// A warp starts to copy a whole, aligned segment.
__device__ __forceinline__ void stage_in_whole(std::byte* room, const std::byte* fragment,
                                               int bytes) {
  constexpr int kStepBytes = kWarpSize * kVectorBytes;
  const auto target =
      static_cast<unsigned>(__cvta_generic_to_shared(room)) + lane_index() * kVectorBytes;
  const std::byte* source = fragment + lane_index() * kVectorBytes;
#pragma unroll
  for (int at = 0; at < kSegment * int{sizeof(float)}; at += kStepBytes) {
    if (at / kKiB * kKiB < bytes) copy_vector(target + at, source + at);
  }
}

// Closes a group: the copies that this thread has started since the last one.
__device__ inline void commit_staged() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's groups but, at most, the `newest`.
__device__ inline void await_staged(int newest = 0) {
  if (newest >= 3) {
    asm volatile("cp.async.wait_group 3;" ::: "memory");
  } else if (newest == 2) {
    asm volatile("cp.async.wait_group 2;" ::: "memory");
  } else if (newest == 1) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
}

// The block writes a stretch that was staged in `room`.
template <int kSteps, class T>
__device__ void stage_out(T* fragment, std::byte* room, int count, int warp) {
  const T* staged = staged_at(room, fragment);
  const AlignedSplit split(fragment, count);
#pragma unroll 1
  for (int own = warp * kSteps * kWarpSize + lane_index(); own < split.vectors;
       own += kSteps * blockDim.x) {
    auto* target = reinterpret_cast<uint4*>(in_global_memory(fragment) + split.head) + own;
    const auto* source = reinterpret_cast<const uint4*>(staged + split.head) + own;
#pragma unroll
    for (int at = 0; at < kSteps * kWarpSize; at += kWarpSize) {
      if (at < split.vectors - own) target[at] = source[at];
    }
  }
  if (const int edge = split.edge(threadIdx.x); edge < count) fragment[edge] = staged[edge];
}

}  // namespace softfuse::cuda
