// The GEMM of two tiles that are in cache, for every fused product.
#if defined(SOFTFUSE_CPU_SIMD_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_GEMM_INL_H_
#undef SOFTFUSE_CPU_SIMD_GEMM_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_GEMM_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "core/product.h"
#include "cpu/simd/memory-inl.h"
#include "cpu/simd/sizes.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// A matrix of the arithmetic type in a thread's scratch memory. Its rows are whole cache lines, and
// an odd number of them, so that a column does not fall into a few of the cache's sets.
template <class Real>
struct Tile {
  Real* data;
  std::ptrdiff_t pitch;

  // Takes its memory from the front of `scratch`.
  Tile(std::byte*& scratch, int64_t rows, int64_t columns)
      : data(reinterpret_cast<Real*>(scratch)),
        pitch(tile_row_bytes(columns, sizeof(Real)) / sizeof(Real)) {
    scratch += rows * pitch * sizeof(Real);
  }

  Real* operator[](int64_t row) const { return data + row * pitch; }

  [[nodiscard]] Tile from(int64_t row, int64_t column) const {
    Tile result = *this;
    result.data = (*this)[row] + column;
    return result;
  }

  void clear(int64_t rows) const { std::fill_n(data, rows * pitch, Real{0}); }

  void scale_row(int64_t row, int64_t columns, Real factor) const {
    Real* values = (*this)[row];
    for (int64_t i = 0; i < columns; ++i) values[i] *= factor;
  }

  // The lanes past the last column are zeroed, since subnormal leftovers would slow a product.
  HWY_NOINLINE void load(const MatrixView& source) const {
    const auto columns = static_cast<int>(source.columns);
    for (int64_t row = 0; row < source.rows; ++row) {
      gather(line_of(source, row), (*this)[row], columns);
      std::fill((*this)[row] + columns, (*this)[row] + round_up(columns, kLanes<Real>), Real{0});
    }
  }

  HWY_NOINLINE void store(const MatrixView& target) const {
    for (int64_t row = 0; row < target.rows; ++row) {
      const Line line = line_of(target, row);
      if (std::is_same_v<Real, double> || target.dtype != DType::kFloat64) {
        scatter((*this)[row], line, static_cast<int>(target.columns));
        continue;
      }
      for (int64_t i = 0; i < target.columns; ++i) {
        reinterpret_cast<double*>(line.data)[i * line.step] = (*this)[row][i];
      }
    }
  }

 private:
  static Line line_of(const MatrixView& matrix_view, int64_t row) {
    return {matrix_view.moved(row * matrix_view.row_step).data, matrix_view.dtype,
            matrix_view.column_step};
  }
};

// The left operand of a product: a tile, or its transpose.
template <class Real>
struct Left {
  const Real* data;
  std::ptrdiff_t row_step;
  std::ptrdiff_t depth_step;

  static Left of(const Tile<Real>& tile) { return {tile.data, tile.pitch, 1}; }
  static Left transposed(const Tile<Real>& tile) { return {tile.data, 1, tile.pitch}; }
};

// The sums that registers hold: 12 of AVX2's 16, and 24 of AVX-512's 32.
inline constexpr int kBlockRows = 6;
inline constexpr int kBlockVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;

// Sums start from 0 and join the result once, which keeps the chains of additions short.
template <bool kAdds, int kRows, int kVectors, class Real>
HWY_NOINLINE void multiply_block(Real* result, std::ptrdiff_t result_pitch, Left<Real> left,
                                 const Real* right, std::ptrdiff_t right_pitch, int64_t depth) {
  const hn::ScalableTag<Real> d;
  Vector<Real> acc[kRows * kVectors];
  HWY_UNROLL(32)
  for (int i = 0; i < kRows * kVectors; ++i) acc[i] = hn::Zero(d);
  HWY_UNROLL(4)
  for (int64_t step = 0; step < depth; ++step) {
    Vector<Real> values[kVectors];
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) values[i] = hn::LoadU(d, right + i * kLanes<Real>);
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      const Vector<Real> factor = splat(left.data[row * left.row_step]);
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) {
        acc[row * kVectors + i] = hn::MulAdd(factor, values[i], acc[row * kVectors + i]);
      }
    }
    left.data += left.depth_step;
    right += right_pitch;
  }
  HWY_UNROLL(32)
  for (int i = 0; i < kRows * kVectors; ++i) {
    Real* at = result + i / kVectors * result_pitch + i % kVectors * kLanes<Real>;
    hn::StoreU(kAdds ? hn::Add(hn::LoadU(d, at), acc[i]) : acc[i], d, at);
  }
}

// A strip of the right operand stays in the first-level cache while the rows pass by.
template <bool kAdds, int kVectors, class Real>
HWY_INLINE void multiply_strip(const Tile<Real>& result, Left<Real> left, const Tile<Real>& right,
                               int64_t rows, int64_t column, int64_t depth) {
  int64_t row = 0;
  const auto take = [&]<int kRows>(std::integral_constant<int, kRows>) HWY_ATTR {
    for (; row + kRows <= rows; row += kRows, left.data += kRows * left.row_step) {
      multiply_block<kAdds, kRows, kVectors>(result[row] + column, result.pitch, left,
                                             right.data + column, right.pitch, depth);
    }
  };
  take(std::integral_constant<int, kBlockRows>());
  take(std::integral_constant<int, 2>());
  take(std::integral_constant<int, 1>());
}

// result += left * right, as far as a whole vector past `columns`.
template <bool kAdds = true, class Real>
HWY_NOINLINE void multiply_add(const Tile<Real>& result, Left<Real> left, const Tile<Real>& right,
                               int64_t rows, int64_t columns, int64_t depth) {
  int64_t column = 0;
  for (; column + (kBlockVectors - 1) * kLanes<Real> < columns;
       column += kBlockVectors * kLanes<Real>) {
    multiply_strip<kAdds, kBlockVectors>(result, left, right, rows, column, depth);
  }
  for (; column < columns; column += kLanes<Real>) {
    multiply_strip<kAdds, 1>(result, left, right, rows, column, depth);
  }
}

// result = left * right, likewise.
template <class Real>
HWY_INLINE void multiply(const Tile<Real>& result, Left<Real> left, const Tile<Real>& right,
                         int64_t rows, int64_t columns, int64_t depth) {
  multiply_add<false>(result, left, right, rows, columns, depth);
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
