#include "ops/common/backend.h"

#include <algorithm>
#include <cstdint>

namespace softfuse {

Backend::Backend(const Checks& checks, const Context& context)
    : checks_(checks),
      context_(context),
      threads_(context.threads == 0 ? cpu::default_threads() : context.threads) {
  if (!only_asks()) checks.require_data();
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

std::optional<std::byte*> Backend::reserve(std::size_t bytes) {
  if (only_asks()) {
    *context_.workspace_query = std::max(*context_.workspace_query, bytes);
    return std::nullopt;
  }
  if (bytes == 0) return nullptr;
  if (!context_.workspace.empty()) {
    std::byte* memory = context_.workspace.data();
    if (context_.workspace.size() < bytes) {
      checks_.fail("workspace has ", context_.workspace.size(), " bytes; expected at least ",
                   bytes);
    }
    if (reinterpret_cast<std::uintptr_t>(memory) % Arena::kAlignment != 0) {
      checks_.fail("workspace is at address ", static_cast<void*>(memory),
                   "; expected a multiple of ", Arena::kAlignment);
    }
    return memory;
  }
  if (context_.allocate) {
    void* memory = context_.allocate(bytes);
    if (memory == nullptr) throw std::bad_alloc();
    return static_cast<std::byte*>(memory);
  }
#if SOFTFUSE_WITH_CUDA
  if (queue_) return queue_->allocate(bytes);
#endif
  host_memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
  return host_memory_.get();
}

}  // namespace softfuse
