// Transposes tiles, a few columns at a time.
#if defined(SOFTFUSE_CPU_SIMD_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_TRANSPOSE_INL_H_
#undef SOFTFUSE_CPU_SIMD_TRANSPOSE_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_TRANSPOSE_INL_H_
#endif

#include "cpu/simd/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
inline constexpr int kBlockLanes = 16 / sizeof(Real);

// Each 16-byte block of the vector comes from `step` elements after the one before.
template <class D, class Real>
HWY_INLINE hn::Vec<D> load_blocks(D d, const Real* first, std::ptrdiff_t step) {
  if constexpr (hn::MaxLanes(D()) == kBlockLanes<Real>) {
    return hn::LoadU(d, first);
  } else {
    const hn::Half<D> half;
    constexpr int kBlocks = hn::MaxLanes(half) / kBlockLanes<Real>;
    return hn::Combine(d, load_blocks(half, first + kBlocks * step, step),
                       load_blocks(half, first, step));
  }
}

// kBlockLanes columns of a vector's worth of rows become as many vectors. The loads do the part
// that would cross blocks, where shuffles are slow.
template <class Real>
HWY_INLINE void transpose_block(const Real* source, std::ptrdiff_t step, Real* target,
                                std::ptrdiff_t pitch) {
  const hn::ScalableTag<Real> d;
  const auto row = [&](int i) HWY_ATTR {
    return load_blocks(d, source + i * step, kBlockLanes<Real> * step);
  };
  const auto interleave = [&](Vector<Real> a, Vector<Real> b, int column) HWY_ATTR {
    hn::StoreU(hn::InterleaveLower(d, a, b), d, target + column * pitch);
    hn::StoreU(hn::InterleaveUpper(d, a, b), d, target + (column + 1) * pitch);
  };
  if constexpr (kBlockLanes<Real> == 2) {
    interleave(row(0), row(1), 0);
  } else {
    const Vector<Real> rows[] = {row(0), row(1), row(2), row(3)};
    interleave(hn::InterleaveLower(d, rows[0], rows[2]), hn::InterleaveLower(d, rows[1], rows[3]),
               0);
    interleave(hn::InterleaveUpper(d, rows[0], rows[2]), hn::InterleaveUpper(d, rows[1], rows[3]),
               2);
  }
}

// The rows of `lines` are contiguous, and become columns. `spare` has a row for each lane.
template <class Real>
HWY_NOINLINE void load_transposed(const Tile<Real>& target, const MatrixView& lines,
                                  const Tile<Real>& spare) {
  const int64_t length = lines.columns;
  for (int64_t first = 0; first < lines.rows; first += kLanes<Real>) {
    const MatrixView some = lines.cut({first, first + kLanes<Real>}, {0, length});
    const auto* source = reinterpret_cast<const Real*>(some.data);
    std::ptrdiff_t step = some.row_step;
    if (some.dtype != dtype_of<Real>() || some.rows < kLanes<Real>) {
      spare.load(some);
      spare.from(some.rows, 0).clear(kLanes<Real> - some.rows);
      source = spare.data;
      step = spare.pitch;
    }
    const Tile<Real> tile = target.from(0, first);
    int64_t row = 0;
    for (; row + kBlockLanes<Real> <= length; row += kBlockLanes<Real>) {
      transpose_block(source + row, step, tile[row], tile.pitch);
    }
    for (; row < length; ++row) {
      for (int i = 0; i < kLanes<Real>; ++i) tile[row][i] = source[i * step + row];
    }
  }
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
