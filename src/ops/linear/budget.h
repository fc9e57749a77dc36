// Fits a call's steps into max_workspace, by dry runs with less and less room.
#pragma once

#include <functional>

#include "ops/linear/loss_loops.h"

namespace softfuse {

class Budget {
 public:
  using Steps = std::function<void(Arena&, const Attempt&)>;

  // `held` bytes of it are taken by arrays of the caller's.
  Budget(Backend& backend, const std::optional<std::size_t>& max_workspace, std::size_t held);

  // The max_workspace that the steps need with no room, and so with their smallest tiles.
  [[nodiscard]] std::size_t least_for(const Steps& steps) const;
  void require(std::size_t least) const;

  // False, with nothing run, if they cannot fit.
  [[nodiscard]] bool try_perform(const Steps& steps) const;
  void perform(const Steps& steps) const;

 private:
  [[nodiscard]] std::size_t need(const Steps& steps, const Attempt& attempt, int threads) const;

  Backend& backend_;
  bool is_given_;
  std::size_t total_;
  std::size_t held_;
  int threads_;
};

}  // namespace softfuse
