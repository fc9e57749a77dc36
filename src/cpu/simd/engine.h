// Which instructions multiply two tiles, and the memory that their operands take.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/simd/sizes.h"

namespace softfuse::cpu {

// All but kFma take their operands as pairs of bfloat16 (see pairs.h), and add in float32.
enum class Engine : std::uint8_t {
  kFma,   // In the arithmetic type.
  kDot,   // AVX-512 BF16.
  kAmx,   // AMX-BF16.
  kSplit  // AMX on float32, each number of which is the sum of three bfloat16.
};

// The fastest that this CPU has and the cap allows, for operands of one type and arithmetic that is
// not `wide`. Splitting pays only for operands that are used many times.
Engine engine_for(DType operands, bool wide, bool may_split = false);

inline constexpr int kAmxRows = 16;             // Of a tile register, each a cache line.
inline constexpr int kAmxBlock = 2 * kAmxRows;  // The side of the sums that registers hold.
inline constexpr int kPairStep = 32;            // The depth that a cache line holds.

constexpr bool has_pairs_of_bfloat16(Engine engine) {
  return engine == Engine::kDot || engine == Engine::kAmx;
}
constexpr int planes_of(Engine engine) { return engine == Engine::kSplit ? 3 : 1; }

// The pairs along an operand's depth.
inline int64_t pairs_in(Engine engine, int64_t depth) {
  return planes_of(engine) * round_up(depth, kPairStep) / 2;
}

// Of a LeftTile and a RightTile. They also leave room for kFma, whose elements have `size` bytes.
inline int64_t left_bytes(Engine engine, int64_t rows, int64_t depth, int64_t size) {
  const int64_t plain =
      std::max(rows * tile_row_bytes(depth, size), depth * tile_row_bytes(rows, size));
  if (engine == Engine::kFma) return plain;
  return std::max(plain, round_up(rows, kAmxRows) * tile_row_bytes(pairs_in(engine, depth), size));
}

inline int64_t right_bytes(Engine engine, int64_t depth, int64_t columns, int64_t size) {
  const int64_t spare = kCacheLine / size * tile_row_bytes(depth, size);
  const int64_t rows = engine == Engine::kFma ? depth : std::max(depth, pairs_in(engine, depth));
  return rows * tile_row_bytes(columns, size) + spare;
}

// Sets up this thread's tile registers while it lives, if the engine has any. Other libraries on
// the same threads set them up their own way.
class EngineScope {
 public:
  explicit EngineScope(Engine engine);
  EngineScope(const EngineScope&) = delete;
  EngineScope& operator=(const EngineScope&) = delete;
  ~EngineScope();

 private:
  bool has_tiles_;
};

}  // namespace softfuse::cpu
