#include "cuda/sm90/tma.h"

#include <array>

#include "cuda/common/status.h"

namespace softfuse::cuda::sm90 {
namespace {

// From the driver at first use, so that the library loads without one.
decltype(&cuTensorMapEncodeTiled) encoder() {
  static void* const function = [] {
    constexpr unsigned kFirstVersion = 12000;
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, kFirstVersion,
                                           cudaEnableDefault),
          "find the driver's tensor maps");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap tensor_map_of(const BatchedView& batched, const Extent& batch, int box_rows) {
  constexpr int kRank = 2 + kMostBatchAxes;
  const MatrixView& matrix = batched.first;
  const cuuint32_t bytes = size_of(matrix.dtype);
  const auto type = bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  std::array<cuuint64_t, kRank> sizes{static_cast<cuuint64_t>(matrix.columns)};
  std::array<cuuint64_t, kRank - 1> byte_steps{};
  const auto describe = [&](int axis, int64_t size, int64_t step) {
    const bool moves = size > 1 && step != 0;
    sizes[axis] = moves ? size : 1;
    byte_steps[axis - 1] = moves ? bytes * step : kVectorBytes;
  };
  describe(1, matrix.rows, matrix.row_step);
  for (int axis = 0; axis < kMostBatchAxes; ++axis) {
    describe(2 + axis, axis < batch.rank ? batch.size[axis] : 1, batched.strides.step[axis]);
  }
  const std::array<cuuint32_t, kRank> box{kBoxRowBytes / bytes, static_cast<cuuint32_t>(box_rows),
                                          1, 1, 1};
  const std::array<cuuint32_t, kRank> every_element{1, 1, 1, 1, 1};

  CUtensorMap map;
  const auto encode = [&] {
    return encoder()(&map, type, kRank, matrix.data, sizes.data(), byte_steps.data(), box.data(),
                     every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // The runtime gives a new thread its context only when a call of its own needs one.
    int device = 0;
    check(cudaGetDevice(&device), "find the current device");
    check(cudaSetDevice(device), "select the device");
    status = encode();
  }
  check(static_cast<cudaError_t>(status), "describe an array to the copy engine");
  return map;
}

}  // namespace softfuse::cuda::sm90
