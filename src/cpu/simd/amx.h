// AMX's instructions. GCC 12's intrinsics do not tell the compiler which memory they touch.
#pragma once

#ifdef __x86_64__
#include <array>
#include <cstdint>

#include "cpu/simd/engine.h"

namespace softfuse::cpu::amx {

// Every register gets its largest shape.
inline void configure() {
  struct alignas(kCacheLine) Configuration {
    std::array<std::uint8_t, 16> palette;
    std::array<std::uint16_t, 16> row_bytes;
    std::array<std::uint8_t, 16> rows;
  };
  static constexpr Configuration kWhole = [] {
    Configuration whole{.palette = {1}, .row_bytes = {}, .rows = {}};
    std::fill_n(whole.row_bytes.begin(), 8, kCacheLine);
    std::fill_n(whole.rows.begin(), 8, kAmxRows);
    return whole;
  }();
  asm volatile("ldtilecfg %0" : : "m"(kWhole));
}

inline void release() { asm volatile("tilerelease"); }

template <int kTile>
[[gnu::always_inline]] inline void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

// Pitches count in floats.
template <int kTile>
[[gnu::always_inline]] inline void load(const float* source, std::ptrdiff_t pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(pitch), "i"(kTile) : "memory");
}

// With a hint that it need not stay in the first-level cache.
template <int kTile>
[[gnu::always_inline]] inline void load_once(const float* source, std::ptrdiff_t pitch) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2"
               :
               : "r"(source), "r"(pitch), "i"(kTile)
               : "memory");
}

template <int kTile>
// NOLINTNEXTLINE(readability-non-const-parameter)
[[gnu::always_inline]] inline void store(float* target, std::ptrdiff_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(target), "r"(pitch), "i"(kTile) : "memory");
}

template <int kSum, int kLeft, int kRight>
[[gnu::always_inline]] inline void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
}

}  // namespace softfuse::cpu::amx
#endif
