// The GEMM of two tiles that are in cache, in vector registers.
#if defined(SOFTFUSE_CPU_SIMD_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_GEMM_INL_H_
#undef SOFTFUSE_CPU_SIMD_GEMM_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_GEMM_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "core/product.h"
#include "cpu/simd/fetcher.h"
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

  static std::ptrdiff_t pitch_for(int64_t columns) {
    return tile_row_bytes(columns, sizeof(Real)) / int64_t{sizeof(Real)};
  }

  Tile(Real* first, std::ptrdiff_t row_pitch) : data(first), pitch(row_pitch) {}

  // Takes its memory from the front of `scratch`.
  Tile(std::byte*& scratch, int64_t rows, int64_t columns)
      : Tile(reinterpret_cast<Real*>(scratch), pitch_for(columns)) {
    scratch += rows * pitch * sizeof(Real);
  }

  Real* operator[](int64_t row) const { return data + row * pitch; }

  [[nodiscard]] Tile from(int64_t row, int64_t column) const {
    return {(*this)[row] + column, pitch};
  }

  [[nodiscard]] MatrixView view(int64_t rows, int64_t columns) const {
    return MatrixView::dense(data, rows, columns, pitch);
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
// A *strip* is that much of a right operand's width.
template <class Real>
inline constexpr int kStripColumns = kBlockVectors * kLanes<Real>;

// A fetcher's turn comes after this much depth. In longer bursts it would stall the arithmetic.
inline constexpr int kTurnDepth = 16;

struct Fma {
  template <class V>
  static HWY_INLINE V add(V left, V right, V sum) {
    return hn::MulAdd(left, right, sum);
  }
};

// Sums start from 0 and join the result once, which keeps the chains of additions short.
template <bool kAdds, class Term, int kRows, int kVectors, class Real>
HWY_NOINLINE void multiply_block(Real* result, std::ptrdiff_t result_pitch, Left<Real> left,
                                 const Real* right, std::ptrdiff_t right_pitch, int64_t depth,
                                 Fetcher& fetcher) {
  const hn::ScalableTag<Real> d;
  Vector<Real> acc[kRows * kVectors];
  HWY_UNROLL(32)
  for (int i = 0; i < kRows * kVectors; ++i) acc[i] = hn::Zero(d);
  const auto add_step = [&]() HWY_ATTR __attribute__((always_inline)) {
    Vector<Real> values[kVectors];
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) values[i] = hn::LoadU(d, right + i * kLanes<Real>);
    HWY_UNROLL(16)
    for (int row = 0; row < kRows; ++row) {
      const Vector<Real> factor = splat(left.data[row * left.row_step]);
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) {
        acc[row * kVectors + i] = Term::add(factor, values[i], acc[row * kVectors + i]);
      }
    }
    left.data += left.depth_step;
    right += right_pitch;
  };
  for (; depth >= kTurnDepth; depth -= kTurnDepth) {
    for (int row = 0; row < kRows; row += kBlockRows) fetcher.take_turn();
    HWY_UNROLL(2)
    for (int step = 0; step < kTurnDepth; ++step) add_step();
  }
  for (; depth > 0; --depth) add_step();
  HWY_UNROLL(32)
  for (int i = 0; i < kRows * kVectors; ++i) {
    Real* at = result + i / kVectors * result_pitch + i % kVectors * kLanes<Real>;
    hn::StoreU(kAdds ? hn::Add(hn::LoadU(d, at), acc[i]) : acc[i], d, at);
  }
}

// A strip of the right operand stays in the first-level cache while the rows pass by.
template <bool kAdds, class Term, int kVectors, class Real>
HWY_INLINE void multiply_strip(const Tile<Real>& result, Left<Real> left, const Tile<Real>& right,
                               int64_t rows, int64_t column, int64_t depth, Fetcher& fetcher) {
  int64_t row = 0;
  const auto take = [&]<int kRows>(std::integral_constant<int, kRows>) HWY_ATTR {
    for (; row + kRows <= rows; row += kRows, left.data += kRows * left.row_step) {
      multiply_block<kAdds, Term, kRows, kVectors>(result[row] + column, result.pitch, left,
                                                   right.data + column, right.pitch, depth,
                                                   fetcher);
    }
  };
  // So few sums would wait for each other.
  if constexpr (kVectors == 1 && !std::is_same_v<Term, Fma>)
    take(std::integral_constant<int, 2 * kBlockRows>());
  take(std::integral_constant<int, kBlockRows>());
  take(std::integral_constant<int, 2>());
  take(std::integral_constant<int, 1>());
}

// About the turns that multiply_tiles() gives a fetcher.
template <class Real>
int64_t turns_in(int64_t rows, int64_t columns, int64_t depth) {
  return ceil_div(rows, kBlockRows) * ceil_div(columns, kStripColumns<Real>) * (depth / kTurnDepth);
}

// Adds left * right to the result, or replaces that, as far as a whole vector past `columns`.
template <bool kAdds, class Term, class Real>
HWY_NOINLINE void multiply_tiles(const Tile<Real>& result, Left<Real> left, const Tile<Real>& right,
                                 int64_t rows, int64_t columns, int64_t depth, Fetcher& fetcher) {
  int64_t column = 0;
  for (; column + kStripColumns<Real> - kLanes<Real> < columns; column += kStripColumns<Real>) {
    multiply_strip<kAdds, Term, kBlockVectors>(result, left, right, rows, column, depth, fetcher);
  }
  if constexpr (kBlockVectors > 2) {
    if (column + kLanes<Real> < columns) {
      multiply_strip<kAdds, Term, 2>(result, left, right, rows, column, depth, fetcher);
      column += 2 * kLanes<Real>;
    }
  }
  for (; column < columns; column += kLanes<Real>) {
    multiply_strip<kAdds, Term, 1>(result, left, right, rows, column, depth, fetcher);
  }
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
