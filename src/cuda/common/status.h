#pragma once

#include <cuda_runtime_api.h>

#include <new>
#include <stdexcept>
#include <string>

namespace softfuse::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so that it does not surface again in the caller's own code.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(std::string("softfuse: CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace softfuse::cuda
