#include "cpu/isa.h"

#include <algorithm>
#include <array>

#include "core/cap.h"
#include "cpu/backend.h"

namespace softfuse::cpu {
namespace {

constexpr std::array<std::string_view, 3> kNames{"baseline", "avx2", "avx512"};
constinit Cap cap("SOFTFUSE_CPU_ISA", kNames);

Isa detect() {
#ifdef __x86_64__
  // These checks include the operating system's support for the wider registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return Isa::kBaseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

Isa best_isa() {
  static const Isa best = detect();
  return best;
}

}  // namespace

Isa current_isa() { return std::min(best_isa(), static_cast<Isa>(cap.level())); }

std::vector<std::string> instruction_sets() {
  return {kNames.begin(), kNames.begin() + static_cast<int>(best_isa()) + 1};
}

std::string_view instruction_set() { return kNames.at(static_cast<std::size_t>(current_isa())); }

void cap_instruction_set(std::string_view name) { cap.set(name); }

}  // namespace softfuse::cpu
