// Memory of an exact size on either device, so that a sanitizer sees any access past its end.
#pragma once

#if SOFTFUSE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <cstddef>
#include <cstring>
#include <new>
#include <span>
#include <stdexcept>
#include <vector>

#include "softfuse/view.h"

namespace softfuse::testing {

class Buffer {
 public:
  Buffer(std::span<const std::byte> contents, Device device) : Buffer(contents.size(), device) {
    copy(data_, contents.data());
  }

  Buffer(std::size_t size, Device device) : size_(size), on_cpu_(device == Device::cpu()) {
    if (on_cpu_) {
      data_ = ::operator new(size);
      return;
    }
#if SOFTFUSE_WITH_CUDA
    if (cudaMalloc(&data_, size) != cudaSuccess) throw std::bad_alloc();
#endif
  }

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  ~Buffer() {
    if (on_cpu_) ::operator delete(data_);
#if SOFTFUSE_WITH_CUDA
    if (!on_cpu_) cudaFree(data_);
#endif
  }

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(data_), size_};
  }

  [[nodiscard]] std::vector<std::byte> download() const {
    std::vector<std::byte> contents(size_);
    copy(contents.data(), data_);
    return contents;
  }

 private:
  void copy(void* target, const void* source) const {
    if (on_cpu_) std::memcpy(target, source, size_);
#if SOFTFUSE_WITH_CUDA
    if (on_cpu_) return;
    if (const cudaError_t status = cudaMemcpy(target, source, size_, cudaMemcpyDefault);
        status != cudaSuccess) {
      throw std::runtime_error(cudaGetErrorString(status));
    }
#endif
  }

  void* data_ = nullptr;
  std::size_t size_;
  bool on_cpu_;
};

}  // namespace softfuse::testing
