// A cache may store its keys and values in a narrower type than q's, with scales.
#pragma once

#include "core/product.h"

namespace softfuse {

// Both types are float16's leading bits, e4m3's with a lower exponent and no infinity.
SOFTFUSE_INLINE float widen(Float8E5M2 value) {
  return widen(Float16{static_cast<std::uint16_t>(value.bits << 8U)});
}
SOFTFUSE_INLINE float widen(Float8E4M3 value) {
  const unsigned size = value.bits & 0x7fU;
  const auto bits = static_cast<std::uint16_t>((value.bits & 0x80U) << 8U | size << 7U);
  return size == 0x7f ? kNaN<float> : 256 * widen(Float16{bits});
}

// As visit_dtype(), with the types that only a cache has.
SOFTFUSE_EITHER_SIDE
template <class Real, class Visit>
SOFTFUSE_INLINE auto visit_stored_dtype(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat8E4M3) return visit(Float8E4M3{});
  if (dtype == DType::kFloat8E5M2) return visit(Float8E5M2{});
  return visit_dtype<Real>(dtype, visit);
}

struct CacheScale {
  double number = 1;
  MatrixView array{};  // Sequences by key heads. It takes the number's place if it has any.

  [[nodiscard]] SOFTFUSE_INLINE bool changes() const { return array.rows > 0 || number != 1; }

  [[nodiscard]] SOFTFUSE_INLINE double at(int64_t sequence, int64_t key_head) const {
    if (array.rows == 0) return number;
    return array.as_matrix().number_at(sequence * array.row_step + key_head * array.column_step);
  }
};

}  // namespace softfuse
