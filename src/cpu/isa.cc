#include "cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>

#include "core/cap.h"
#include "cpu/backend.h"

namespace softfuse::cpu {
namespace {

constexpr std::array<std::string_view, 5> kNames{"baseline", "avx2", "avx512", "avx512bf16", "amx"};
constinit Cap cap("SOFTFUSE_CPU_ISA", kNames);

#ifdef __x86_64__
// For arch_prctl. Headers from before Linux 5.16 lack them.
constexpr int kGetSupportedStates = 0x1021;
constexpr int kRequestState = 0x1023;
constexpr unsigned kTileData = 18;

bool has_amx() {
  constexpr unsigned kTilesAndBFloat16 = 1U << 24U | 1U << 22U;
  unsigned unused = 0;
  unsigned features = 0;
  std::uint64_t states = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kGetSupportedStates, &states) == 0 &&
         (states >> kTileData & 1U) != 0;
}
#endif

Isa detect() {
#ifdef __x86_64__
  // These checks include the operating system's support for the wider registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return Isa::kBaseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (!avx512) return Isa::kAvx2;
  if (!__builtin_cpu_supports("avx512bf16")) return Isa::kAvx512;
  return has_amx() ? Isa::kAmx : Isa::kAvx512Bf16;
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

bool request_amx() {
#ifdef __x86_64__
  static const bool is_granted = syscall(SYS_arch_prctl, kRequestState, kTileData) == 0;
  return is_granted;
#else
  return false;
#endif
}

std::vector<std::string> instruction_sets() {
  return {kNames.begin(), kNames.begin() + static_cast<int>(best_isa()) + 1};
}

std::string_view instruction_set() { return kNames.at(static_cast<std::size_t>(current_isa())); }

void cap_instruction_set(std::string_view name) { cap.set(name); }

}  // namespace softfuse::cpu
