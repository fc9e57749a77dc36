// Strided arrays after their axes have been simplified.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numbers.h"

namespace softfuse {

// Axes that a kernel can walk, once neighbours that step evenly have been joined.
inline constexpr int kMaxAxes = 8;

// Axes are stored innermost first, and there is always at least one.
struct Extent {
  int rank = 1;
  int64_t count = 1;
  int64_t size[kMaxAxes] = {1};
};

struct Strides {
  int64_t step[kMaxAxes] = {};
};

// The offset, in elements, of the position that is `index`th when the innermost axis runs fastest.
SOFTFUSE_INLINE int64_t offset_of(const Extent& extent, const Strides& strides, int64_t index) {
  if (extent.rank == 1) return index * strides.step[0];
  int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int axis = 0; axis < extent.rank - 1; ++axis) {
    const int64_t outer = index / extent.size[axis];
    offset += (index - outer * extent.size[axis]) * strides.step[axis];
    index = outer;
  }
  return offset + index * strides.step[extent.rank - 1];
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

  [[nodiscard]] SOFTFUSE_INLINE double read(const Extent& rows, int64_t row) const {
    const int64_t offset = offset_of(rows, strides, row);
    return visit_dtype<double>(dtype, [&](auto element) -> double {
      return widen(reinterpret_cast<const decltype(element)*>(data)[offset]);
    });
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

}  // namespace softfuse
