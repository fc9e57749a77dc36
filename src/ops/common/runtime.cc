#include "softfuse/runtime.h"

#include "core/problems.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/caps.h"
#include "ops/common/backend.h"
#include "ops/common/checks.h"

namespace softfuse {

void set_num_threads(int threads) {
  if (threads < 1) Checks("set_num_threads").fail("n is ", threads, "; expected 1 or more");
  cpu::set_default_threads(threads);
}

int get_num_threads() { return cpu::default_threads(); }

std::string_view version() { return SOFTFUSE_VERSION; }

std::vector<std::string> cpu_instruction_sets() { return cpu::instruction_sets(); }

std::string cpu_instruction_set() { return std::string(cpu::instruction_set()); }

void cap_cpu_instruction_set(std::string_view name) { cpu::cap_instruction_set(name); }

void cap_cuda_path(std::string_view name) { cuda::path_cap().set(name); }

bool built_with_cuda() { return SOFTFUSE_WITH_CUDA != 0; }

std::vector<CudaDevice> cuda_devices() {
#if SOFTFUSE_WITH_CUDA
  return cuda::devices();
#else
  return {};
#endif
}

std::string softmax_kernel_name(DType dtype, int64_t rows, int64_t length, Device device) {
  const Checks checks("softmax_kernel_name", device);
  if (rows < 1 || length < 1)
    checks.fail("the shape is ", Dims{rows, length}, "; expected entries");
  const Context context;
  return std::string(Backend(checks, context).kernel_name(RowProblem::dense(dtype, rows, length)));
}

}  // namespace softfuse
