#include "cuda/common/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "cuda/common/status.h"

namespace softfuse::cuda {
namespace {

void* open_version(int major, int flags) {
  return dlopen(("libcublasLt.so." + std::to_string(major)).c_str(), RTLD_NOW | flags);
}

// The process may have one already, such as PyTorch's, and what we call is the same in both major
// versions. Otherwise only the build's own is known to be recent enough for its GPUs.
void* library() {
  static void* const loaded = [] {
    for (const int major : {CUBLAS_VER_MAJOR, 13, 12}) {
      if (void* present = open_version(major, RTLD_NOLOAD)) return present;
    }
    return open_version(CUBLAS_VER_MAJOR, 0);
  }();
  return loaded;
}

template <class Function, class... Arguments>
void call(const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<Function*>(dlsym(library(), name));
  const cublasStatus_t status = function ? function(arguments...) : CUBLAS_STATUS_NOT_SUPPORTED;
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("softfuse: ") + name + " failed with status " +
                           std::to_string(status));
}

#define SOFTFUSE_BLAS(name, ...) call<decltype(name)>(#name, __VA_ARGS__)

// The current device's. Making one is no part of a graph that may be being captured.
cublasLtHandle_t handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& own = handles[device];
  if (own == nullptr) {
    struct Relaxed {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      Relaxed() { cudaThreadExchangeStreamCaptureMode(&mode); }
      ~Relaxed() { cudaThreadExchangeStreamCaptureMode(&mode); }
    } const relaxed;
    SOFTFUSE_BLAS(cublasLtCreate, &own);
  }
  return own;
}

// cuBLAS's matrices have contiguous columns, so it sees the transpose of one with contiguous rows.
bool has_contiguous_rows(const EvenBatchedView& batched) { return batched.first.column_step == 1; }

cudaDataType_t type_of(DType dtype) {
  if (dtype == DType::kFloat32) return CUDA_R_32F;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

cublasLtMatrixLayoutOpaque_t layout_of(const EvenBatchedView& batched, int count) {
  const MatrixView seen = has_contiguous_rows(batched) ? batched.first.transposed() : batched.first;
  cublasLtMatrixLayoutOpaque_t layout;
  SOFTFUSE_BLAS(cublasLtMatrixLayoutInit_internal, &layout, sizeof layout, type_of(seen.dtype),
                seen.rows, seen.columns, seen.column_step);
  SOFTFUSE_BLAS(cublasLtMatrixLayoutSetAttribute, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                &count, sizeof count);
  const int64_t step = count > 1 ? batched.step : 0;
  SOFTFUSE_BLAS(cublasLtMatrixLayoutSetAttribute, &layout,
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step);
  return layout;
}

cublasLtMatmulPreferenceOpaque_t preference(std::uint64_t workspace_bytes, bool in_order) {
  cublasLtMatmulPreferenceOpaque_t result;
  SOFTFUSE_BLAS(cublasLtMatmulPreferenceInit_internal, &result, sizeof result);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    SOFTFUSE_BLAS(cublasLtMatmulPreferenceSetAttribute, &result, name, &value, sizeof value);
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // Any other way to split a sum rounds its parts to 16 bits, or adds them in no fixed order.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{in_order ? CUBLASLT_REDUCTION_SCHEME_NONE
                             : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto name :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(name, std::uint32_t{kVectorBytes});
  }
  return result;
}

}  // namespace

bool has_blas() { return library() != nullptr; }

void multiply(const Queue& queue, const EvenBatchedView& left, const EvenBatchedView& right,
              const EvenBatchedView& result, int count, std::span<std::byte> workspace,
              const Blend& blend, bool in_order) {
  // The result's transpose is that of `right` times that of `left`.
  cublasLtMatmulDescOpaque_t product;
  SOFTFUSE_BLAS(cublasLtMatmulDescInit_internal, &product, sizeof product, CUBLAS_COMPUTE_32F,
                CUDA_R_32F);
  for (const auto& [name, operand] : {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, &right),
                                      std::pair(CUBLASLT_MATMUL_DESC_TRANSB, &left)}) {
    const cublasOperation_t operation = has_contiguous_rows(*operand) ? CUBLAS_OP_N : CUBLAS_OP_T;
    SOFTFUSE_BLAS(cublasLtMatmulDescSetAttribute, &product, name, &operation, sizeof operation);
  }
  const Factor unit = Factor::of(1);
  const Factor* factor = blend.factor != nullptr ? blend.factor : &unit;
  const cublasLtPointerMode_t mode =
      factor == &unit ? CUBLASLT_POINTER_MODE_HOST : CUBLASLT_POINTER_MODE_DEVICE;
  SOFTFUSE_BLAS(cublasLtMatmulDescSetAttribute, &product, CUBLASLT_MATMUL_DESC_POINTER_MODE, &mode,
                sizeof mode);
  auto first = layout_of(right, count);
  auto second = layout_of(left, count);
  auto target = layout_of(result, count);
  workspace = workspace.subspan(-reinterpret_cast<std::uintptr_t>(workspace.data()) % kKiB,
                                workspace.size() - kKiB);
  auto wishes = preference(workspace.size(), in_order);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  SOFTFUSE_BLAS(cublasLtMatmulAlgoGetHeuristic, handle(), &product, &first, &second, &target,
                &target, &wishes, 1, &best, &found);

  const float* of_old = blend.adds ? &factor->one : &factor->zero;
  SOFTFUSE_BLAS(cublasLtMatmul, handle(), &product, &factor->narrow, right.first.data, &first,
                left.first.data, &second, of_old, result.first.data, &target, result.first.data,
                &target, found > 0 ? &best.algo : nullptr, workspace.data(), workspace.size(),
                static_cast<cudaStream_t>(queue.stream()));
}

}  // namespace softfuse::cuda
