#include "cuda/caps.h"

#include <array>

namespace softfuse::cuda {
namespace {

constexpr std::array kImposed{kA100, kRtx3060, kL4, kB200, kRtx5090};
constexpr std::array<std::string_view, kImposed.size() + 1> kArchitectures{
    "sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "none"};

bool imposes_limits() { return limits_cap().level() < std::ssize(kImposed); }

}  // namespace

Cap& path_cap() {
  static constexpr std::array<std::string_view, 2> kPaths{"portable", "hopper"};
  static Cap cap("SOFTFUSE_CUDA_PATH", kPaths);
  return cap;
}

Cap& limits_cap() {
  static Cap cap("SOFTFUSE_CUDA_LIMITS", kArchitectures);
  return cap;
}

bool allows_hopper_path() {
  const bool is_allowed = path_cap().level() > 0;  // Read first, so that a bad name always throws.
  return !imposes_limits() && is_allowed;
}

DeviceLimits capped(const DeviceLimits& own) {
  if (allows_hopper_path()) return own;
  const DeviceLimits& other = imposes_limits() ? kImposed.at(limits_cap().level()) : own;
  // A cooperative launch needs every multiprocessor that its plan counts on.
  return {.multiprocessors = std::min(own.multiprocessors, other.multiprocessors),
          .shared_per_multiprocessor =
              std::min(own.shared_per_multiprocessor, other.shared_per_multiprocessor),
          .shared_per_block = std::min(own.shared_per_block, other.shared_per_block),
          .largest_cluster = 1,
          .dependent_launch = false,
          .cooperative_launch = own.cooperative_launch,
          .clusters = own.clusters};
}

}  // namespace softfuse::cuda
