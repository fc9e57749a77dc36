// Sends a problem to the backend of its device, with the scratch memory that it needs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "core/arena.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/common/checks.h"
#include "softfuse/runtime.h"

namespace softfuse {

class Backend {
 public:
  Backend(const Checks& checks, const Context& context);

  [[nodiscard]] const Checks& checks() const { return checks_; }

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

  // For a call of many steps, which take their memory as they go. `steps(arena)` gets a dry run to
  // size the workspace, and is then carried out unless the call only asks.
  template <class Steps>
  void perform(const Steps& steps) {
    carry_out(dry_run(steps), steps);
  }

  template <class Steps>
  std::size_t dry_run(const Steps& steps) {
    Arena sizes(nowhere());
    is_dry_run_ = true;
    steps(sizes);
    is_dry_run_ = false;
    return sizes.used();
  }

  template <class Steps>
  void carry_out(std::size_t bytes, const Steps& steps) {
    if (const auto memory = reserve(bytes)) {
      Arena arena(*memory != nullptr ? *memory : nowhere());
      steps(arena);
    }
  }

  // On the CPU, each thread has scratch memory of its own.
  [[nodiscard]] int threads() const { return threads_; }
  void set_threads(int threads) { threads_ = threads; }

  template <class Problem>
  void run_in(Arena& arena, const Problem& problem) const {
    const Arena::Loan loan(arena);
    run(problem, arena.take<std::byte>(static_cast<int64_t>(workspace_size(problem))));
  }

  // Each of these is the function of the same name in cpu/backend.h or cuda/backend.h.
#if SOFTFUSE_WITH_CUDA
#define SOFTFUSE_ON_DEVICE(name) \
  (queue_ ? cuda::name(*queue_, arguments...) : cpu::name(threads_, arguments...))
#else
#define SOFTFUSE_ON_DEVICE(name) cpu::name(threads_, arguments...)
#endif
#define SOFTFUSE_QUESTION(name)                    \
  template <class... Arguments>                    \
  auto name(const Arguments&... arguments) const { \
    return SOFTFUSE_ON_DEVICE(name);               \
  }
#define SOFTFUSE_ACTION(name)                      \
  template <class... Arguments>                    \
  void name(const Arguments&... arguments) const { \
    if (!is_dry_run_) SOFTFUSE_ON_DEVICE(name);    \
  }
  SOFTFUSE_QUESTION(workspace_size)
  SOFTFUSE_QUESTION(kernel_name)
  SOFTFUSE_QUESTION(map_shape)
  SOFTFUSE_QUESTION(chunk_length)
  SOFTFUSE_QUESTION(tiling)
  SOFTFUSE_QUESTION(prefers_copy)
  SOFTFUSE_ACTION(run)
  SOFTFUSE_ACTION(run_map)
  SOFTFUSE_ACTION(reduce_rows)
  SOFTFUSE_ACTION(run_on_chunks)
  SOFTFUSE_ACTION(run_on_rows)
#undef SOFTFUSE_ACTION
#undef SOFTFUSE_QUESTION
#undef SOFTFUSE_ON_DEVICE

  [[nodiscard]] bool fuses_loss(const ScoreSource& source, const Targets& targets,
                                const Logits& logits) const {
#if SOFTFUSE_WITH_CUDA
    if (queue_) return cuda::fuses_loss(*queue_, source, targets, logits);
#endif
    return cpu::fuses_loss(source, targets, logits);
  }

  // Only the CPU takes scratch memory for it.
  template <class Problem>
  void run_fused_loss(Arena& arena, Problem& problem) const {
    problem.logits.set_tiling(tiling(problem));
    if (checks_.device().kind != Device::Kind::kCpu) {
      run_fused(problem);
      return;
    }
    const Arena::Loan loan(arena);
    auto* workspace =
        arena.take<std::byte>(static_cast<int64_t>(cpu::workspace_size(threads_, problem)));
    if (!is_dry_run_) cpu::run(threads_, problem, workspace);
  }

  // Only CUDA has these choices. The CPU packs its operands, and its tiles of logits stay in its
  // caches as they are.
#if SOFTFUSE_WITH_CUDA
  [[nodiscard]] bool prefers_rows(const MatrixView& x, int64_t uses) const {
    return queue_ && cuda::prefers_rows(*queue_, x, uses);
  }
  [[nodiscard]] bool reads_transposed_x(const LinearProblem& problem) const {
    return queue_ && cuda::reads_transposed_x(*queue_, problem);
  }
  template <class Problem>
  [[nodiscard]] bool prefers_logits(const Problem& problem) const {
    return queue_ && cuda::prefers_logits(*queue_, problem);
  }
  [[nodiscard]] bool fuses_draw(const LinearSampleProblem& problem) const {
    return queue_ && cuda::fuses_draw(*queue_, problem);
  }
  template <class Problem>
  [[nodiscard]] bool absorbs_map(const Problem& problem) const {
    return queue_ && cuda::absorbs_map(*queue_, problem);
  }
  template <class Problem>
  void tile_fused(Problem& problem) const {
    if (queue_) problem.logits.set_tiling(cuda::tiling(*queue_, problem));
  }
  template <class Problem>
  void run_fused(const Problem& problem) const {
    if (queue_ && !is_dry_run_) cuda::run(*queue_, problem);
  }
#else
  static bool prefers_rows(const auto&... /*arguments*/) { return false; }
  static bool reads_transposed_x(const auto& /*problem*/) { return false; }
  static bool prefers_logits(const auto& /*problem*/) { return false; }
  static bool fuses_draw(const auto& /*problem*/) { return false; }
  static bool absorbs_map(const auto& /*problem*/) { return false; }
  static void tile_fused(const auto& /*problem*/) {}
  static void run_fused(const auto& /*problem*/) {}
#endif

 private:
  const Checks& checks_;
  const Context& context_;
  int threads_;
  bool is_dry_run_ = false;
  std::unique_ptr<std::byte[]> host_memory_;
#if SOFTFUSE_WITH_CUDA
  std::optional<cuda::Queue> queue_;
#endif
};

}  // namespace softfuse
