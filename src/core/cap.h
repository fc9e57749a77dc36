// A process-wide cap on which code path runs, first read from the environment.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace softfuse {

class Cap {
 public:
  // `levels` are names in rising order, and outlive the cap.
  constexpr Cap(const char* variable, std::span<const std::string_view> levels) noexcept
      : variable_(variable), levels_(levels) {}

  [[nodiscard]] int level() {
    int level = level_.load(std::memory_order_relaxed);
    if (level == kUnread) {
      const char* name = std::getenv(variable_);
      level = parse(name == nullptr ? "" : name);
      level_.store(level, std::memory_order_relaxed);
    }
    return level;
  }

  void set(std::string_view name) { level_.store(parse(name), std::memory_order_relaxed); }
  // The environment counts again.
  void reset() { level_.store(kUnread, std::memory_order_relaxed); }

 private:
  static constexpr int kUnread = -1;

  [[nodiscard]] int parse(std::string_view name) const {
    const auto found = name.empty() ? levels_.end() - 1 : std::ranges::find(levels_, name);
    if (found != levels_.end()) return static_cast<int>(found - levels_.begin());
    std::string message =
        std::string(variable_) + " is '" + std::string(name) + "'; expected one of";
    for (const std::string_view level : levels_) message.append(" ").append(level);
    throw std::invalid_argument(message);
  }

  const char* variable_;
  std::span<const std::string_view> levels_;
  std::atomic<int> level_ = kUnread;
};

}  // namespace softfuse
