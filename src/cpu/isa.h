// Run-time choice of the instruction set.
#pragma once

#include <cstdint>
#include <type_traits>

namespace softfuse::cpu {

// The last two run the code for AVX-512, with other engines for its products.
enum class Isa : std::uint8_t { kBaseline, kAvx2, kAvx512, kAvx512Bf16, kAmx };

// The best that this CPU has and the cap allows.
Isa current_isa();

// Asks Linux, once, to let the process use AMX. That enlarges its signal frames, so it waits for
// the first product that would gain.
bool request_amx();

// Picks among one function's versions; those that the build lacks are null.
template <class Function>
Function* for_current_isa(Function* baseline, std::type_identity_t<Function>* avx2,
                          std::type_identity_t<Function>* avx512) {
  const Isa isa = current_isa();
  if (isa >= Isa::kAvx512 && avx512 != nullptr) return avx512;
  return isa >= Isa::kAvx2 && avx2 != nullptr ? avx2 : baseline;
}

}  // namespace softfuse::cpu

// For a function that Highway's foreach_target.h has compiled once per instruction set. Highway's
// own dispatcher would need its library at run time, and its cap would bind every other user of
// Highway in the process.
#define SOFTFUSE_DISPATCH(function)                                                           \
  ::softfuse::cpu::for_current_isa(&HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), \
                                   HWY_CHOOSE_AVX3(function))
