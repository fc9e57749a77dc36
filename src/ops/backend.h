// Sends a problem to the backend of its device, with the scratch memory that it needs.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"
#include "softfuse/runtime.h"

namespace softfuse {

// Hands out parts of a workspace. Without one, it only adds up their sizes.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 16;

  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* part = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(part);
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

class Backend {
 public:
  Backend(const Checks& checks, const Context& context);

  // Whether the call is a query for its workspace's size.
  [[nodiscard]] bool only_asks() const { return context_.workspace_query != nullptr; }

  // Takes the caller's workspace, or allocates one that lives as long as this object. Nothing if
  // the call only asks.
  std::optional<std::byte*> reserve(std::size_t bytes);

  // Calls `share_out(arena)` to size the workspace, and again to place its parts. False if the
  // call only asks.
  template <class ShareOut>
  bool reserve_for(const ShareOut& share_out) {
    Arena sizes;
    share_out(sizes);
    const auto memory = reserve(sizes.used());
    if (!memory) return false;
    Arena arena(*memory);
    share_out(arena);
    return true;
  }

  // Each of these is the function of the same name in cpu/backend.h or cuda/backend.h.
#if SOFTFUSE_WITH_CUDA
#define SOFTFUSE_FORWARD(name)                                                             \
  template <class... Arguments>                                                            \
  auto name(const Arguments&... arguments) const {                                         \
    return queue_ ? cuda::name(*queue_, arguments...) : cpu::name(threads_, arguments...); \
  }
#else
#define SOFTFUSE_FORWARD(name)                     \
  template <class... Arguments>                    \
  auto name(const Arguments&... arguments) const { \
    return cpu::name(threads_, arguments...);      \
  }
#endif
  SOFTFUSE_FORWARD(workspace_size)
  SOFTFUSE_FORWARD(kernel_name)
  SOFTFUSE_FORWARD(run)
  SOFTFUSE_FORWARD(run_task)
  SOFTFUSE_FORWARD(task_shape)
  SOFTFUSE_FORWARD(leaf_length)
  SOFTFUSE_FORWARD(sweep)
  SOFTFUSE_FORWARD(tiling)
#undef SOFTFUSE_FORWARD

 private:
  const Checks& checks_;
  const Context& context_;
  int threads_;
  std::unique_ptr<std::byte[]> host_memory_;
#if SOFTFUSE_WITH_CUDA
  std::optional<cuda::Queue> queue_;
#endif
};

}  // namespace softfuse
