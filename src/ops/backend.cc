#include "ops/backend.h"

#include <cstdint>

#include "cpu/backend.h"

namespace softfuse {

Backend::Backend(const Checks& checks, const Context& context)
    : checks_(checks),
      context_(context),
      threads_(context.threads == 0 ? cpu::default_threads() : context.threads) {
  if (context.threads < 0) checks.fail("threads is ", context.threads, "; expected 0 or more");
  if (checks.device().kind == Device::Kind::kCpu) return;
#if SOFTFUSE_WITH_CUDA
  if (const auto reason = cuda::why_unusable(checks.device().index)) {
    checks.fail("the arrays are on ", checks.device(), ", but ", *reason);
  }
  queue_.emplace(checks.device().index, context.stream);
#else
  checks.fail("the arrays are on ", checks.device(),
              ", but softfuse was built without CUDA; build it again with nvcc on PATH");
#endif
}

std::size_t Backend::workspace_size(const RowProblem& problem) const {
#if SOFTFUSE_WITH_CUDA
  if (queue_) return cuda::workspace_size(problem, *queue_);
#endif
  return cpu::workspace_size(problem, threads_);
}

std::string_view Backend::kernel_name(const RowProblem& problem) const {
#if SOFTFUSE_WITH_CUDA
  if (queue_) return cuda::kernel_name(problem, *queue_);
#endif
  return cpu::kernel_name(problem, threads_);
}

std::byte* Backend::reserve(std::size_t bytes) {
  constexpr std::size_t kAlignment = 16;
  if (bytes == 0) return nullptr;
  if (!context_.workspace.empty()) {
    workspace_ = context_.workspace.data();
    if (context_.workspace.size() < bytes) {
      checks_.fail("workspace has ", context_.workspace.size(), " bytes; expected at least ",
                   bytes);
    }
    if (reinterpret_cast<std::uintptr_t>(workspace_) % kAlignment != 0) {
      checks_.fail("workspace is at address ", static_cast<void*>(workspace_),
                   "; expected a multiple of ", kAlignment);
    }
    return workspace_;
  }
  if (context_.allocate) {
    workspace_ = static_cast<std::byte*>(context_.allocate(bytes));
    if (workspace_ == nullptr) throw std::bad_alloc();
    return workspace_;
  }
#if SOFTFUSE_WITH_CUDA
  if (queue_) return workspace_ = queue_->allocate(bytes);
#endif
  host_memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
  return workspace_ = host_memory_.get();
}

void Backend::run(const RowProblem& problem) const {
#if SOFTFUSE_WITH_CUDA
  if (queue_) {
    cuda::run(problem, *queue_, workspace_);
    return;
  }
#endif
  cpu::run(problem, threads_, workspace_);
}

void Backend::run(const MergeProblem& problem) const {
#if SOFTFUSE_WITH_CUDA
  if (queue_) {
    cuda::run(problem, *queue_);
    return;
  }
#endif
  cpu::run(problem, threads_);
}

}  // namespace softfuse
