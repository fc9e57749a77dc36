// Sends a problem to the backend of its device, with the scratch memory that it needs.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "core/problems.h"
#include "cuda/backend.h"
#include "ops/checks.h"
#include "softfuse/runtime.h"

namespace softfuse {

class Backend {
 public:
  Backend(const Checks& checks, const Context& context);

  [[nodiscard]] std::size_t workspace_size(const RowProblem& problem) const;
  [[nodiscard]] std::string_view kernel_name(const RowProblem& problem) const;

  // Takes the caller's workspace, or allocates one that lives as long as this object.
  std::byte* reserve(std::size_t bytes);

  void run(const RowProblem& problem) const;
  void run(const MergeProblem& problem) const;

 private:
  const Checks& checks_;
  const Context& context_;
  int threads_;
  std::byte* workspace_ = nullptr;
  std::unique_ptr<std::byte[]> host_memory_;
#if SOFTFUSE_WITH_CUDA
  std::optional<cuda::Queue> queue_;
#endif
};

}  // namespace softfuse
