// Hands out parts of a workspace. Without one, it only adds up their sizes.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/numbers.h"

namespace softfuse {

class Arena {
 public:
  static constexpr std::size_t kAlignment = 16;

  // What is taken while this lives is free again afterwards, for later steps.
  class Loan {
   public:
    explicit Loan(Arena& arena) : arena_(arena), used_(arena.used_) {}
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() { arena_.used_ = used_; }

   private:
    Arena& arena_;
    std::size_t used_;
  };

  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  // An `alignment` counts from the start of the workspace.
  template <class T>
  T* take(int64_t count, std::size_t alignment = kAlignment) {
    used_ = round_up(used_, alignment);
    std::byte* part = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    peak_ = std::max(peak_, used_);
    return reinterpret_cast<T*>(part);
  }

  [[nodiscard]] std::size_t used() const { return peak_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace softfuse
