// Strided arrays after their axes have been simplified.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numbers.h"

namespace softfuse {

// Axes that a kernel can step along, once neighbours that step evenly have been joined.
inline constexpr int kMaxAxes = 8;

// Axes are stored innermost first, and there is always at least one.
struct Extent {
  int rank = 1;
  int64_t count = 1;
  int64_t size[kMaxAxes] = {1};
  // 2^64 / size, rounded up, which divides any index under 2^32 exactly. 0 where it is not known.
  std::uint64_t inverse[kMaxAxes] = {};

  void find_inverses() {
    if (rank == 1 || count >= int64_t{1} << 32) return;
    for (int axis = 0; axis < rank; ++axis) {
      if (size[axis] > 1) inverse[axis] = ~std::uint64_t{0} / size[axis] + 1;
    }
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t divide(int64_t index, int axis) const {
    if (inverse[axis] == 0) return index / size[axis];
    const std::uint64_t narrow = static_cast<std::uint32_t>(index);
    const std::uint64_t carry = (inverse[axis] & 0xffffffffU) * narrow >> 32U;
    return static_cast<int64_t>(((inverse[axis] >> 32U) * narrow + carry) >> 32U);
  }
};

struct Strides {
  int64_t step[kMaxAxes] = {};
};

// The offset, in elements, of the position that is `index`th when the innermost axis runs fastest.
SOFTFUSE_INLINE int64_t offset_of(const Extent& extent, const Strides& strides, int64_t index) {
  if (extent.rank == 1) return index * strides.step[0];
  if (extent.rank == 2 && extent.inverse[0] != 0) {
    const int64_t outer = extent.divide(index, 0);
    return (index - outer * extent.size[0]) * strides.step[0] + outer * strides.step[1];
  }
  int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int axis = 0; axis < extent.rank - 1; ++axis) {
    const int64_t outer = extent.divide(index, axis);
    offset += (index - outer * extent.size[axis]) * strides.step[axis];
    index = outer;
  }
  return offset + index * strides.step[extent.rank - 1];
}

inline Strides dense_strides(const Extent& extent) {
  Strides strides{{1}};
  for (int axis = 1; axis < extent.rank; ++axis) {
    strides.step[axis] = strides.step[axis - 1] * extent.size[axis - 1];
  }
  return strides;
}

// An array with one position per row; absent if `data` is null.
struct Operand {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Strides strides{};

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] SOFTFUSE_INLINE T* at(const Extent& rows, int64_t row) const {
    return reinterpret_cast<T*>(data) + offset_of(rows, strides, row);
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t offset(const Extent& rows, int64_t row) const {
    return offset_of(rows, strides, row);
  }

  [[nodiscard]] SOFTFUSE_INLINE double read(const Extent& rows, int64_t row) const {
    return number_at(offset(rows, row));
  }

  [[nodiscard]] SOFTFUSE_INLINE double number_at(int64_t offset) const {
    return visit_dtype<double>(dtype, [&](auto element) -> double {
      return widen(reinterpret_cast<const decltype(element)*>(data)[offset]);
    });
  }

  // For int32 and int64 arrays.
  [[nodiscard]] SOFTFUSE_INLINE int64_t integer_at(int64_t offset) const {
    return dtype == DType::kInt64 ? reinterpret_cast<const int64_t*>(data)[offset]
                                  : reinterpret_cast<const std::int32_t*>(data)[offset];
  }

  // For float32 and float64 arrays.
  template <class Real>
  SOFTFUSE_INLINE void write(const Extent& rows, int64_t row, Real value) const {
    if (sizeof(Real) == sizeof(double) && dtype == DType::kFloat64) {
      *at<double>(rows, row) = value;
    } else {
      *at<float>(rows, row) = static_cast<float>(value);
    }
  }
};

// An array with a position for each entry of each row.
struct Matrix : Operand {
  Strides entries{};
  const std::byte* end = nullptr;  // Past its last byte; wide loads stop short of it.
};

// The entries [first, last) of a row.
struct Span {
  int64_t first;
  int64_t last;

  [[nodiscard]] SOFTFUSE_INLINE int64_t size() const { return last - first; }
};

SOFTFUSE_INLINE Span overlap(Span a, Span b) {
  const int64_t first = clamped(b.first, a.first, a.last);
  return {.first = first, .last = clamped(b.last, first, a.last)};
}

}  // namespace softfuse
