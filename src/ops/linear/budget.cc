#include "ops/linear/budget.h"

namespace softfuse {

Budget::Budget(Backend& backend, const std::optional<std::size_t>& max_workspace, std::size_t held)
    : backend_(backend),
      is_given_(max_workspace.has_value()),
      total_(max_workspace.value_or(default_max_workspace(backend.checks().device()))),
      held_(held),
      threads_(backend.checks().device().kind == Device::Kind::kCpu ? backend.threads() : 1) {}

std::size_t Budget::need(const Steps& steps, const Attempt& attempt, int threads) const {
  backend_.set_threads(threads);
  return held_ + backend_.dry_run([&](Arena& arena) { steps(arena, attempt); });
}

std::size_t Budget::least_for(const Steps& steps) const {
  return need(steps, {.corners_only = true}, 1);
}

void Budget::require(std::size_t least) const {
  if (total_ >= least) return;
  backend_.checks().fail("max_workspace is ", total_, "; expected at least ", least, " bytes");
}

// Tiles are chosen for one thread, so that no result depends on the team. That then gets what is
// left, which on the CPU is a quarter of the room or more.
bool Budget::try_perform(const Steps& steps) const {
  constexpr double kLeastRoom = 4096;
  const bool is_cpu = backend_.checks().device().kind == Device::Kind::kCpu;
  if (total_ < held_) return false;
  Attempt attempt{.room = static_cast<double>(total_ - held_) * (is_cpu ? 0.75 : 0.98)};
  std::size_t bytes = 0;
  for (;; attempt.room = attempt.room < kLeastRoom ? 0 : attempt.room * 0.875) {
    bytes = need(steps, {.room = attempt.room, .corners_only = true}, 1);
    if (bytes <= total_) bytes = need(steps, attempt, 1);
    if (bytes <= total_) break;
    if (attempt.room == 0) return false;
  }
  int threads = threads_;
  for (; threads > 1; threads = threads * 3 / 4) {
    if (const std::size_t more = need(steps, attempt, threads); more <= total_) {
      bytes = more;
      break;
    }
  }
  backend_.set_threads(threads);
  backend_.carry_out(bytes - held_, [&](Arena& arena) { steps(arena, attempt); });
  return true;
}

void Budget::perform(const Steps& steps) const {
  if (try_perform(steps)) return;
  const std::size_t least = need(steps, {}, 1);
  if (is_given_) require(least);
  // The default refuses nothing: it is then the room beside what the call cannot do without.
  Budget raised = *this;
  raised.total_ += least;
  raised.perform(steps);
}

}  // namespace softfuse
