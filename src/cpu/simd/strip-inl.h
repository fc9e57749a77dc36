// A *strip* is a few vectors' width of a product's right operand, copied so that it stays in the
// first-level cache while the rows of the left one pass by.
#if defined(SOFTFUSE_CPU_SIMD_STRIP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_STRIP_INL_H_
#undef SOFTFUSE_CPU_SIMD_STRIP_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_STRIP_INL_H_
#endif

#include "cpu/simd/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
inline constexpr int kStripColumns = kBlockVectors * kLanes<Real>;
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

template <class Real>
class Strip {
 public:
  Strip(std::byte*& scratch, int64_t depth, int64_t columns = kStripColumns<Real>)
      : tile_(scratch, depth, columns), spare_(scratch, kLanes<Real>, depth) {}

  [[nodiscard]] const Tile<Real>& tile() const { return tile_; }

  HWY_NOINLINE void load(const MatrixView& source) const {
    if (source.is_transposed()) {
      for (int column = 0; column < source.columns; column += kLanes<Real>) {
        load_columns(source.transposed().cut({column, column + kLanes<Real>}, {0, source.rows}),
                     column);
      }
    } else if (source.column_step == 1 && source.columns == kStripColumns<Real>) {
      with_element<Real>(source.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
        load_rows(reinterpret_cast<const T*>(source.data), source.row_step, source.rows);
      });
    } else {
      tile_.load(source);
    }
  }

 private:
  template <class T>
  HWY_INLINE void load_rows(const T* source, std::ptrdiff_t step, int64_t depth) const {
    const Tile<Real> tile = tile_;
    for (int64_t row = 0; row < depth; ++row) {
      for (int at = 0; at < kStripColumns<Real>; at += kLanes<Real>) {
        store<Real>(HWY_NAMESPACE::load<Real>(source + row * step + at), tile[row] + at);
      }
    }
  }

  // The rows of `lines` are contiguous, and become the columns from `first`.
  HWY_INLINE void load_columns(const MatrixView& lines, int first) const {
    const auto* source = reinterpret_cast<const Real*>(lines.data);
    std::ptrdiff_t step = lines.row_step;
    if (lines.dtype != dtype_of<Real>() || lines.rows < kLanes<Real>) {
      spare_.load(lines);
      spare_.from(lines.rows, 0).clear(kLanes<Real> - lines.rows);
      source = spare_.data;
      step = spare_.pitch;
    }
    const Tile<Real> tile = tile_.from(0, first);
    const int64_t depth = lines.columns;
    int64_t row = 0;
    for (; row + kBlockLanes<Real> <= depth; row += kBlockLanes<Real>) {
      transpose_block(source + row, step, tile[row], tile.pitch);
    }
    for (; row < depth; ++row) {
      for (int i = 0; i < kLanes<Real>; ++i) tile[row][i] = source[i * step + row];
    }
  }

  Tile<Real> tile_;
  Tile<Real> spare_;
};

// Fetches a coming strip in some `turns`, between which a product runs.
class StripFetcher {
 public:
  StripFetcher(const MatrixView& strip, int64_t turns) {
    const MatrixView lines = strip.is_transposed() ? strip.transposed() : strip;
    if (lines.column_step != 1 || lines.columns == 0) return;
    next_ = reinterpret_cast<std::uintptr_t>(lines.data);
    step_ = lines.row_step * size_of(lines.dtype);
    bytes_ = lines.columns * size_of(lines.dtype);
    left_ = lines.rows;
    per_turn_ = ceil_div(left_, turns);
  }

  HWY_INLINE void take_turn() {
    for (int64_t i = 0; i < per_turn_ && left_ > 0; ++i, --left_, next_ += step_) {
      for (std::uintptr_t at = next_ & -kCacheLine; at < next_ + bytes_; at += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
      }
    }
  }

 private:
  std::uintptr_t next_ = 0;
  int64_t step_ = 0;
  int64_t bytes_ = 0;
  int64_t left_ = 0;
  int64_t per_turn_ = 0;
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
