// Where and how a call runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "softfuse/export.h"
#include "softfuse/view.h"

namespace softfuse {

struct Context {
  void* stream = nullptr;  // A cudaStream_t. Calls are ordered on it and never wait for it.
  int threads = 0;         // CPU threads; 0 means get_num_threads().
  // Scratch memory on the arrays' device, of at least workspace_size() bytes and aligned to 16. A
  // call that is given it allocates nothing; left empty, the call finds its own.
  std::span<std::byte> workspace{};
  // Where a call without a workspace gets one, at most once; by default new or cudaMallocAsync. The
  // memory is aligned like a workspace, and lasts until the call's work on the stream is done.
  std::function<void*(std::size_t bytes)> allocate{};
  // If set, the call checks its arguments, raises this to the size of its workspace, and stops
  // without touching any array.
  std::size_t* workspace_query = nullptr;
};

// The bytes of Context::workspace that the operations in `calls(context)` need; often 0. On the CPU
// the size depends on the thread count. A view's data may be null here, and then counts as aligned.
template <class Calls>
std::size_t workspace_size(const Calls& calls, Context context = {}) {
  std::size_t bytes = 0;
  context.workspace_query = &bytes;
  calls(context);
  return bytes;
}

// The default thread count of CPU calls; it starts as OpenMP's. Results do not depend on it.
SOFTFUSE_API void set_num_threads(int threads);
SOFTFUSE_API int get_num_threads();

SOFTFUSE_API std::string_view version();

// The instruction sets that this build and this CPU share, best last, and the one in use.
SOFTFUSE_API std::vector<std::string> cpu_instruction_sets();
SOFTFUSE_API std::string cpu_instruction_set();

// Caps for the whole process, so that one machine can test every path. They start from the
// environment variables SOFTFUSE_CPU_ISA ("baseline", "avx2", "avx512", "avx512bf16", "amx") and
// SOFTFUSE_CUDA_PATH ("portable", "hopper"). An empty name lifts the cap.
SOFTFUSE_API void cap_cpu_instruction_set(std::string_view name);
SOFTFUSE_API void cap_cuda_path(std::string_view name);

struct CudaDevice {
  std::string name;
  int compute_capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  std::string path;  // "hopper", "portable", or "unsupported" below compute capability 8.0.
};

SOFTFUSE_API bool built_with_cuda();
// Empty without a GPU, a driver, or CUDA in the build.
SOFTFUSE_API std::vector<CudaDevice> cuda_devices();

// The name of the kernel that softmax gives to a dense `rows` × `length` matrix. For people:
// the names may change with any release.
SOFTFUSE_API std::string softmax_kernel_name(DType dtype, std::int64_t rows, std::int64_t length,
                                             Device device);

}  // namespace softfuse
