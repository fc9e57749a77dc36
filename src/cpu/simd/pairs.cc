// The GEMM of two tiles of pairs, on AVX-512 BF16 and on AMX.
#include "cpu/simd/pairs.h"

#include <bit>

#include "cpu/simd/amx.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/pairs.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/gemm-inl.h"
#include "cpu/simd/pair_terms-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kSide = kAmxRows;

void multiply_by_dots(const PairProduct& product, Fetcher& fetcher) {
  fetcher.spread_over(turns_in<float>(product.rows, product.columns, product.depth / 2));
  (product.adds ? multiply_tiles<true, PairDot, float>
                : multiply_tiles<false, PairDot, float>)({product.result, product.pitch},
                                                         {product.left.data, product.left.pitch, 1},
                                                         {product.right.data, product.right.pitch},
                                                         product.rows, product.columns,
                                                         ceil_div(product.depth, 2), fetcher);
}

// The operand that passes by, and should leave the other in the first-level cache.
enum class Once : std::uint8_t { kNeither, kLeft, kRight };

template <int kTile, bool kOnce>
HWY_INLINE void load_tile(const float* source, std::ptrdiff_t pitch) {
  kOnce ? amx::load_once<kTile>(source, pitch) : amx::load<kTile>(source, pitch);
}

// Up to 2 x 2 tiles of sums in registers 0 to 3, from left tiles in 4 and 5 and right ones in 6
// and 7.
template <bool kTwoRows, bool kTwoColumns>
class AmxBlock {
 public:
  HWY_INLINE AmxBlock(const PairProduct& product, int64_t row, int64_t column)
      : left_(product.left.data + row * product.left.pitch),
        right_(product.right.data + column),
        left_pitch_(product.left.pitch),
        right_pitch_(product.right.pitch) {
    amx::zero<0>();
    if (kTwoColumns) amx::zero<1>();
    if (kTwoRows) amx::zero<2>();
    if (kTwoRows && kTwoColumns) amx::zero<3>();
  }

  template <Once kOnce>
  HWY_INLINE void add_step() {
    add<0, 0, kOnce>();
    advance(1);
  }

  // The three products that are left out are below float32's last place. This order changes one
  // operand at a time.
  HWY_INLINE void add_split_step() {
    add<2, 0>();
    add<1, kKept>();
    add<kKept, 1>();
    add<0, kKept>();
    add<kKept, 2>();
    add<kKept, 0>();
    advance(3);
  }

  HWY_INLINE void store(float* target, std::ptrdiff_t pitch) const {
    amx::store<0>(target, pitch);
    if (kTwoColumns) amx::store<1>(target + kSide, pitch);
    if (kTwoRows) amx::store<2>(target + kSide * pitch, pitch);
    if (kTwoRows && kTwoColumns) amx::store<3>(target + kSide * pitch + kSide, pitch);
  }

 private:
  static constexpr int kKept = -1;  // As a plane: the one that is in the registers.

  // Registers are not renamed, so each is loaded as late as it can be.
  template <int kLeftPlane, int kRightPlane, Once kOnce = Once::kNeither>
  HWY_INLINE void add() const {
    constexpr bool kLeftOnce = kOnce == Once::kLeft;
    constexpr bool kRightOnce = kOnce == Once::kRight;
    const float* left = left_ + std::max(kLeftPlane, 0) * kSide;
    const float* right = right_ + std::max(kRightPlane, 0) * kSide * right_pitch_;
    if (kLeftPlane != kKept) load_tile<4, kLeftOnce>(left, left_pitch_);
    if (kRightPlane != kKept) load_tile<6, kRightOnce>(right, right_pitch_);
    amx::multiply_add<0, 4, 6>();
    if (kTwoColumns && kRightPlane != kKept) load_tile<7, kRightOnce>(right + kSide, right_pitch_);
    if (kTwoRows && kLeftPlane != kKept)
      load_tile<5, kLeftOnce>(left + kSide * left_pitch_, left_pitch_);
    if (kTwoColumns) amx::multiply_add<1, 4, 7>();
    if (kTwoRows) amx::multiply_add<2, 5, 6>();
    if (kTwoRows && kTwoColumns) amx::multiply_add<3, 5, 7>();
  }

  HWY_INLINE void advance(int planes) {
    left_ += planes * kSide;
    right_ += planes * kSide * right_pitch_;
  }

  const float* left_;
  const float* right_;
  std::ptrdiff_t left_pitch_;
  std::ptrdiff_t right_pitch_;
};

// Sums start from 0, as in multiply_block. Those that are to be added, or whose tiles have rows to
// spare, wait in a buffer, and join the result bit by bit while the next block is multiplied.
class AmxLoop {
 public:
  HWY_INLINE AmxLoop(const PairProduct& product, bool splits, const Fetcher& fetcher, float* buffer)
      : product_(product),
        splits_(splits),
        steps_(ceil_div(product.depth, kPairStep)),
        rows_per_step_(static_cast<int>(ceil_div<int64_t>(kAmxBlock, steps_))),
        fetcher_(fetcher),
        buffer_(buffer) {
    fetcher_.spread_over(ceil_div(product.rows, kAmxBlock) * ceil_div(product.columns, kAmxBlock) *
                         steps_);
  }

  HWY_INLINE void run() {
    for (int64_t column = 0; column < product_.columns; column += kAmxBlock) {
      const bool two_columns = product_.columns - column > kSide;
      for (int64_t row = 0; row < product_.rows; row += kAmxBlock) {
        if (product_.rows - row > kSide) {
          two_columns ? multiply<true, true>(row, column) : multiply<true, false>(row, column);
        } else {
          two_columns ? multiply<false, true>(row, column) : multiply<false, false>(row, column);
        }
      }
    }
    drain(kAmxBlock);
  }

 private:
  template <bool kTwoRows, bool kTwoColumns>
  HWY_INLINE void multiply(int64_t row, int64_t column) {
    AmxBlock<kTwoRows, kTwoColumns> block(product_, row, column);
    float* target = product_.result + row * product_.pitch + column;
    const auto rows = static_cast<int>(std::min<int64_t>(product_.rows - row, kAmxBlock));
    for (int64_t step = 0; step < steps_; ++step) {
      fetch_rows(target, step * rows_per_step_, rows);
      if (splits_) {
        block.add_split_step();
      } else if (product_.rows > kAmxBlock) {
        block.template add_step<Once::kLeft>();
      } else {
        block.template add_step<Once::kRight>();
      }
      fetcher_.take_turn();
      drain(rows_per_step_);
    }
    if (!product_.adds && rows % kSide == 0) {
      block.store(target, product_.pitch);
      return;
    }
    block.store(buffer_, kAmxBlock);
    waiting_ = {buffer_, target, rows, kTwoColumns};
  }

  // A long sum's result may have left the cache.
  HWY_INLINE void fetch_rows(const float* target, int64_t first, int rows) const {
    constexpr int kLongSum = 8;  // In steps.
    if (steps_ < kLongSum) return;
    for (int64_t i = first; i < std::min<int64_t>(first + rows_per_step_, rows); ++i) {
      __builtin_prefetch(target + i * product_.pitch, 0, 2);
      __builtin_prefetch(target + i * product_.pitch + kSide, 0, 2);
    }
  }

  HWY_INLINE void drain(int most_rows) {
    const auto join = [&](int at) HWY_ATTR {
      const Vector<float> sum = load<float>(waiting_.sums + at);
      float* target = waiting_.target + at;
      store<float>(product_.adds ? hn::Add(load<float>(target), sum) : sum, target);
    };
    for (int i = std::min(most_rows, waiting_.rows); i > 0; --i, --waiting_.rows) {
      join(0);
      if (waiting_.has_two_columns) join(kSide);
      waiting_.sums += kAmxBlock;
      waiting_.target += product_.pitch;
    }
  }

  struct Waiting {
    const float* sums = nullptr;
    float* target = nullptr;
    int rows = 0;
    bool has_two_columns = false;
  };

  PairProduct product_;
  bool splits_;
  int64_t steps_;
  int rows_per_step_;
  Fetcher fetcher_;
  float* buffer_;
  Waiting waiting_;
};

// The instructions take a subnormal operand as 0, even beside a large one.
HWY_NOINLINE void add_subnormal_terms(const PairProduct& product) {
  const hn::ScalableTag<float> d;
  const auto left = [&](int64_t row, int64_t depth) {
    return product.left.data + row * product.left.pitch + depth / 2;
  };
  const auto right = [&](int64_t depth, int64_t column) HWY_ATTR {
    return number_at(depth,
                     load<float>(product.right.data + depth / 2 * product.right.pitch + column));
  };
  const auto result = [&](int64_t row, int64_t column) {
    return product.result + row * product.pitch + column;
  };
  const auto add_of_left = [&](int64_t row, int64_t first) HWY_ATTR {
    unsigned lanes = is_subnormal(number_at(first, load<float>(left(row, first)))).raw;
    for (; lanes != 0; lanes &= lanes - 1) {
      const int64_t depth = first + 2 * std::countr_zero(lanes);
      for (int64_t column = 0; column < product.columns; column += kSide)
        add_subnormal_term(number_at(depth, splat(*left(row, depth))), right(depth, column),
                           result(row, column));
    }
  };
  for (int64_t row = 0; product.left.is_irregular && row < product.rows; ++row) {
    for (int64_t first = 0; first < product.depth; first += kPairStep) {
      add_of_left(row, first);
      add_of_left(row, first + 1);
    }
  }
  for (int64_t depth = 0; product.right.is_irregular && depth < product.depth; ++depth) {
    for (int64_t column = 0; column < product.columns; column += kSide) {
      if (hn::AllFalse(d, is_subnormal(right(depth, column)))) continue;
      for (int64_t row = 0; row < product.rows; ++row)
        add_subnormal_term(right(depth, column), number_at(depth, splat(*left(row, depth))),
                           result(row, column));
    }
  }
}

void multiply_with(Engine engine, const PairProduct& product, Fetcher& fetcher) {
  if (engine == Engine::kDot || product.depth == 0) {
    multiply_by_dots(product, fetcher);
  } else {
    alignas(kCacheLine) float buffer[kAmxBlock * kAmxBlock];
    AmxLoop(product, engine == Engine::kSplit, fetcher, buffer).run();
  }
  if (product.left.is_irregular || product.right.is_irregular) add_subnormal_terms(product);
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace softfuse::cpu {

void multiply_pairs(Engine engine, const PairProduct& product, Fetcher fetcher) {
  HWY_NAMESPACE::multiply_with(engine, product, fetcher);
}

}  // namespace softfuse::cpu
#endif
