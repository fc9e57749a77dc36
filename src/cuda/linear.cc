// The linear operations have no CUDA kernels, and say so before anything is written.
#include <stdexcept>

#include "cuda/backend.h"

namespace softfuse::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::invalid_argument("softfuse: the linear operations run on the CPU only");
}

}  // namespace

bool prefers_copy(const Queue& /*queue*/, const Patch& /*factor*/, int64_t /*uses*/) { refuse(); }
Tiling tiling(const Queue& /*queue*/, const LinearProblem& /*problem*/) { refuse(); }
std::size_t workspace_size(const Queue& /*queue*/, const LinearProblem& /*problem*/) { refuse(); }
void run(const Queue& /*queue*/, const LinearProblem& /*problem*/, std::byte* /*workspace*/) {
  refuse();
}
Tiling tiling(const Queue& /*queue*/, const LinearTopKProblem& /*problem*/) { refuse(); }
std::size_t workspace_size(const Queue& /*queue*/, const LinearTopKProblem& /*problem*/) {
  refuse();
}
void run(const Queue& /*queue*/, const LinearTopKProblem& /*problem*/, std::byte* /*workspace*/) {
  refuse();
}
Tiling tiling(const Queue& /*queue*/, const ProductProblem& /*problem*/) { refuse(); }
std::size_t workspace_size(const Queue& /*queue*/, const ProductProblem& /*problem*/) { refuse(); }
void run(const Queue& /*queue*/, const ProductProblem& /*problem*/, std::byte* /*workspace*/) {
  refuse();
}

}  // namespace softfuse::cuda
