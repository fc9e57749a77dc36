// The one way that fused products multiply: each operand is loaded into the form that the engine
// takes, and the result is a tile of the arithmetic type.
#if defined(SOFTFUSE_CPU_SIMD_OPERANDS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_OPERANDS_INL_H_
#undef SOFTFUSE_CPU_SIMD_OPERANDS_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_OPERANDS_INL_H_
#endif

#include "cpu/simd/engine.h"
#include "cpu/simd/gemm-inl.h"
#include "cpu/simd/pairs.h"
#include "cpu/simd/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Elsewhere, the engine is always kFma.
template <class Real>
inline constexpr bool kHasPairs = HWY_TARGET == HWY_AVX3 && std::is_same_v<Real, float>;

template <class Real>
class LeftTile {
 public:
  // Takes left_bytes() from the front of `scratch`.
  LeftTile(std::byte*& scratch, Engine engine, int64_t rows, int64_t depth)
      : memory_(reinterpret_cast<Real*>(scratch)), engine_(engine) {
    scratch += left_bytes(engine, rows, depth, sizeof(Real));
  }

  // A tile that is in the engine's form already, with whole tile registers' rows. Subnormals in
  // its pairs count as 0.
  LeftTile(const Tile<Real>& ready, Engine engine)
      : memory_(ready.data), view_(Left<Real>::of(ready)), engine_(engine) {}

  HWY_NOINLINE void load(const MatrixView& source) {
    if constexpr (kHasPairs<Real>) {
      if (engine_ != Engine::kFma) {
        Pairs pairs{memory_, Tile<Real>::pitch_for(pairs_in(engine_, source.columns))};
        pack_left(engine_, source, pairs);
        resume(source.columns, pairs.is_irregular);
        return;
      }
    }
    view_ = Left<Real>::of(copy_of(source));
  }

  // In place of load(), where the memory still has those pairs.
  void resume(int64_t depth, bool is_irregular) {
    view_ = {memory_, Tile<Real>::pitch_for(pairs_in(engine_, depth)), 1};
    is_irregular_ = is_irregular;
  }

  // Quicker for a transposed source, but leaves no tile().
  void load_in_order(const MatrixView& source) {
    if (engine_ != Engine::kFma || !source.is_transposed()) {
      load(source);
      return;
    }
    view_ = Left<Real>::transposed(copy_of(source.transposed()));
  }

  // Reads a matrix of the arithmetic type where it lies, if the engine can.
  void borrow(const MatrixView& source) {
    if (engine_ != Engine::kFma) {
      load(source);
      return;
    }
    view_ = {reinterpret_cast<const Real*>(source.data), source.row_step, source.column_step};
  }

  // From multiples of kAmxRows and kPairStep, unless the engine is kFma.
  [[nodiscard]] LeftTile from(int64_t row, int64_t depth = 0) const {
    LeftTile part = *this;
    part.view_.data += row * view_.row_step + (engine_ == Engine::kFma ? depth * view_.depth_step
                                                                       : pairs_in(engine_, depth));
    return part;
  }

  [[nodiscard]] Engine engine() const { return engine_; }
  [[nodiscard]] bool is_irregular() const { return is_irregular_; }
  [[nodiscard]] Left<Real> view() const { return view_; }
  // What load() copied.
  [[nodiscard]] Tile<Real> tile() const {
    return {memory_ + (view_.data - memory_), view_.row_step};
  }

 private:
  [[nodiscard]] Tile<Real> copy_of(const MatrixView& source) const {
    const Tile<Real> copy(memory_, Tile<Real>::pitch_for(source.columns));
    copy.load(source);
    return copy;
  }

  Real* memory_;
  Left<Real> view_{};
  Engine engine_;
  bool is_irregular_ = false;
};

template <class Real>
class RightTile {
 public:
  // Takes right_bytes() from the front of `scratch`.
  RightTile(std::byte*& scratch, Engine engine, int64_t depth, int64_t columns)
      : tile_(reinterpret_cast<Real*>(scratch), Tile<Real>::pitch_for(columns)),
        spare_(tile_[depth], Tile<Real>::pitch_for(depth)),
        engine_(engine) {
    scratch += right_bytes(engine, depth, columns, sizeof(Real));
  }

  HWY_NOINLINE void load(const MatrixView& source) {
    if constexpr (kHasPairs<Real>) {
      if (engine_ != Engine::kFma) {
        Pairs pairs{tile_.data, tile_.pitch};
        pack_right(engine_, source.transposed(), pairs);
        is_irregular_ = pairs.is_irregular;
        return;
      }
    }
    if (source.is_transposed()) {
      load_transposed(tile_, source.transposed(), spare_);
    } else if (source.column_step == 1 && source.columns == kStripColumns<Real>) {
      with_element<Real>(source.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
        load_rows(reinterpret_cast<const T*>(source.data), source.row_step, source.rows);
      });
    } else {
      tile_.load(source);
    }
  }

  // In place of load(), where the memory still has the operand.
  void resume(bool is_irregular) { is_irregular_ = is_irregular; }

  // Not for kSplit.
  void clear_row(int64_t row, int64_t columns) const {
    if (engine_ == Engine::kFma) {
      std::fill_n(tile_[row], columns, Real{0});
      return;
    }
    auto* halves = reinterpret_cast<std::byte*>(tile_[row / 2]) + row % 2 * sizeof(BFloat16);
    for (int64_t i = 0; i < columns; ++i)
      std::memset(halves + i * sizeof(Real), 0, sizeof(BFloat16));
  }

  // What from() may skip is a multiple of this.
  [[nodiscard]] int step() const { return engine_ == Engine::kFma ? kLanes<Real> : kPairStep; }

  [[nodiscard]] RightTile from(int64_t row, int64_t column) const {
    RightTile part = *this;
    part.tile_ = tile_.from(engine_ == Engine::kFma ? row : pairs_in(engine_, row), column);
    return part;
  }

  [[nodiscard]] bool is_irregular() const { return is_irregular_; }
  [[nodiscard]] const Tile<Real>& tile() const { return tile_; }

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

  Tile<Real> tile_;
  Tile<Real> spare_;  // A row for each lane of a vector.
  Engine engine_;
  bool is_irregular_ = false;
};

struct GemmOptions {
  bool adds = true;  // To the result, which it otherwise replaces.
  // How many terms kFma adds up at a time.
  int64_t chain = std::numeric_limits<int>::max();
  Fetcher fetcher{};
};

// result += left * right, as far as a whole vector past `columns`. With pairs, `depth` counts up to
// a whole step, so the left operand must end there, and the right one should be finite that far.
template <class Real>
HWY_NOINLINE void multiply(const Tile<Real>& result, const LeftTile<Real>& left,
                           const RightTile<Real>& right, int64_t rows, int64_t columns,
                           int64_t depth, GemmOptions options = {}) {
  if constexpr (kHasPairs<Real>) {
    if (left.engine() != Engine::kFma) {
      multiply_pairs(left.engine(),
                     {result.data,
                      result.pitch,
                      {left.tile().data, left.tile().pitch, left.is_irregular()},
                      {right.tile().data, right.tile().pitch, right.is_irregular()},
                      rows,
                      columns,
                      depth,
                      options.adds},
                     options.fetcher);
      return;
    }
  }
  options.fetcher.spread_over(turns_in<Real>(rows, columns, depth));
  Left<Real> factors = left.view();
  for (int64_t done = 0; done == 0 || done < depth; done += options.chain) {
    factors.data = left.view().data + done * factors.depth_step;
    (options.adds || done > 0
         ? multiply_tiles<true, Fma, Real>
         : multiply_tiles<false, Fma, Real>)(result, factors, right.tile().from(done, 0), rows,
                                             columns, std::min(depth - done, options.chain),
                                             options.fetcher);
  }
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
