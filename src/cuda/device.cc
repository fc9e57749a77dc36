// Finds the devices and what each can do.
#include <cuda_runtime_api.h>

#include <mutex>

#include "cuda/backend.h"
#include "cuda/caps.h"
#include "cuda/common/status.h"
#include "cuda/sm90/occupancy.h"
#include "cuda/softmax/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kHopperCapability = 90;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

struct Machine {
  struct Gpu {
    int capability = 0;
    std::once_flag measured;
    DeviceLimits limits{};
  };

  Machine() {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
      cudaGetLastError();
      failure = cudaGetErrorString(status);
      return;
    }
    gpus = std::vector<Gpu>(count);
    for (int device = 0; device < count; ++device) {
      gpus[device].capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                                attribute(cudaDevAttrComputeCapabilityMinor, device);
    }
  }

  std::vector<Gpu> gpus;
  std::string failure;
};

Machine& machine() {
  static Machine machine;
  return machine;
}

// `device` is current.
DeviceLimits limits_of(int device) {
  Machine::Gpu& gpu = machine().gpus[device];
  std::call_once(gpu.measured, [&] {
    int cluster = 1;
    if constexpr (kWithHopper) {
      if (gpu.capability == kHopperCapability) cluster = sm90::largest_cluster();
    }
    gpu.limits = {
        .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
        .shared_per_multiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
        .shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        .largest_cluster = cluster,
        .dependent_launch = cluster > 1,
        .cooperative_launch = attribute(cudaDevAttrCooperativeLaunch, device) != 0};
    if constexpr (kWithHopper) {
      if (cluster > 1) sm90::count_clusters(gpu.limits);
    }
  });
  return capped(gpu.limits);
}

}  // namespace

std::vector<CudaDevice> devices() {
  const bool has_hopper_path = allows_hopper_path() && kWithHopper;
  std::vector<CudaDevice> result;
  for (const Machine::Gpu& gpu : machine().gpus) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, static_cast<int>(result.size())),
          "query the device");
    const char* path =
        has_hopper_path && gpu.capability == kHopperCapability ? "hopper" : "portable";
    result.push_back({.name = properties.name,
                      .compute_capability = gpu.capability,
                      .multiprocessors = properties.multiProcessorCount,
                      .path = gpu.capability < kOldestCapability ? "unsupported" : path});
  }
  return result;
}

std::optional<std::string> why_unusable(int device) {
  const Machine& found = machine();
  if (!found.failure.empty()) return "CUDA does not start: " + found.failure;
  if (device < 0 || device >= std::ssize(found.gpus)) {
    return "the number of CUDA devices is " + std::to_string(found.gpus.size());
  }
  if (const int capability = found.gpus[device].capability; capability < kOldestCapability) {
    return "its compute capability is " + std::to_string(capability / 10) + "." +
           std::to_string(capability % 10) + "; expected 8.0 or later";
  }
  return std::nullopt;
}

Queue::Queue(int device, void* stream) : device_(device), stream_(stream), limits_() {
  check(cudaGetDevice(&previous_device_), "find the current device");
  if (device_ != previous_device_) check(cudaSetDevice(device_), "select the device");
  try {
    limits_ = limits_of(device);
  } catch (...) {
    cudaSetDevice(previous_device_);
    throw;
  }
}

Queue::~Queue() {
  if (memory_ != nullptr) cudaFreeAsync(memory_, static_cast<cudaStream_t>(stream_));
  if (device_ != previous_device_) cudaSetDevice(previous_device_);
}

std::byte* Queue::allocate(std::size_t bytes) {
  check(cudaMallocAsync(&memory_, bytes, static_cast<cudaStream_t>(stream_)),
        "allocate the workspace");
  return static_cast<std::byte*>(memory_);
}

}  // namespace softfuse::cuda
