// The sizes and addresses that all vector kernels share.
#pragma once

#include <cstdint>

#include "core/layout.h"

namespace softfuse::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kFragmentSize = 512;
inline constexpr int kRowChunk = 2048;

// Of a product's tile: an odd number of cache lines.
inline int64_t tile_row_bytes(int64_t columns, int64_t element_bytes) {
  return (ceil_div(columns * element_bytes, kCacheLine) | 1) * kCacheLine;
}

// For a prefetch: an address and not a pointer, since it may lie past the array.
inline std::uintptr_t address_of(const Operand& array, int64_t offset) {
  return reinterpret_cast<std::uintptr_t>(array.data) + offset * size_of(array.dtype);
}

}  // namespace softfuse::cpu
