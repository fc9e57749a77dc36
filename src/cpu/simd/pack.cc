// Lays operands out as pairs, in squares of 16 lines and one step of depth.
#include "cpu/simd/pairs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/pack.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/pair_terms-inl.h"
#include "cpu/simd/transpose-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kSide = kLanes<float>;
constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::uint32_t> kWords;
constexpr hn::ScalableTag<std::uint16_t> kHalves;

// Up to 16 elements of a source. The others count as 0.
template <class T>
struct Half {
  const T* first;
  std::ptrdiff_t step;
  int64_t count;

  HWY_INLINE auto load() const {
    const BitsTag<float, T> d;
    const auto* bits = reinterpret_cast<const Bits<T>*>(first);
    if (step == 1 && count >= kSide) return hn::LoadU(d, bits);
    if (count <= 0) return hn::Zero(d);
    if (step == 1) return hn::LoadN(d, bits, count);
    Bits<T> gathered[kSide] = {};
    for (int64_t i = 0; i < count && i < kSide; ++i) gathered[i] = bits[i * step];
    return hn::LoadU(d, gathered);
  }
};

// Makes one vector of pairs from two halves: end to end, or if `kAcross`, one from each.
template <class T>
class Pairer {
 public:
  using Element = T;
  static constexpr int kPlanes = 1;
  static constexpr int kPartner = 1;  // How much deeper a pair's second number is.

  // A defaulted one would be compiled for the baseline instruction set.
  HWY_INLINE Pairer() {}  // NOLINT(modernize-use-equals-default)

  template <bool kAcross>
  HWY_INLINE void make(Half<T> first, Half<T> second, float* target, std::ptrdiff_t /*plane*/) {
    Vector<std::uint16_t> both;
    if constexpr (std::is_same_v<T, float>) {
      both = round_and_flush(first.load(), second.load());
    } else {
      both = hn::Combine(kHalves, second.load(), first.load());
      watch_.see(both);
    }
    if constexpr (kAcross) {
      const auto lane = hn::Iota(kHalves, 0);
      const auto from =
          hn::Or(hn::ShiftRight<1>(lane), hn::ShiftLeft<4>(hn::And(lane, hn::Set(kHalves, 1))));
      both = hn::TableLookupLanes(both, hn::IndicesFromVec(kHalves, from));
    }
    hn::StoreU(hn::BitCast(kFloats, both), kFloats, target);
  }

  [[nodiscard]] HWY_INLINE bool is_irregular() const { return watch_.saw_any(); }

 private:
  SubnormalWatch watch_;
};

// Likewise for the three planes of float32. Both operands pair the two halves of a step, which
// takes no shuffle.
class Splitter {
 public:
  using Element = float;
  static constexpr int kPlanes = 3;
  static constexpr int kPartner = kSide;

  HWY_INLINE Splitter() : least_(hn::Set(kWords, 0xffffffff)), most_(splat(0.0F)) {}

  template <bool kAcross>
  HWY_INLINE void make(Half<float> first, Half<float> second, float* target, std::ptrdiff_t plane) {
    Vector<float> rest[] = {first.load(), second.load()};
    note(rest[0], rest[1]);
    const auto upper = hn::Set(kWords, 0xffff0000);
    HWY_UNROLL(3)
    for (int i = 0; i < kPlanes; ++i) {
      Vector<std::uint32_t> bits[2];
      for (int j = 0; j < 2; ++j) {
        // Rounding the first plane leaves the others without a bias.
        bits[j] = i == 0 ? round_ties_up(rest[j]) : hn::BitCast(kWords, rest[j]);
        rest[j] = hn::Sub(rest[j], hn::BitCast(kFloats, hn::And(bits[j], upper)));
      }
      const auto pairs = hn::OrAnd(hn::ShiftRight<16>(bits[0]), bits[1], upper);
      hn::StoreU(hn::BitCast(kFloats, pairs), kFloats, target + i * plane);
    }
  }

  [[nodiscard]] HWY_INLINE bool is_irregular() const {
    const auto tiny = hn::Set(kWords, 2 * with_bits<std::uint32_t>(0x1p-100F));
    return !hn::AllFalse(kWords, hn::Lt(least_, tiny)) ||
           !hn::AllFalse(kFloats, hn::Ge(most_, splat(0x1p127F)));
  }

 private:
  // A NaN is regular: max() passes over it, and it stays NaN in the second plane.
  HWY_INLINE void note(Vector<float> first, Vector<float> second) {
    for (const Vector<float> size : {hn::Abs(first), hn::Abs(second)}) {
      const auto bits = hn::BitCast(kWords, size);
      least_ = hn::Min(least_, hn::Sub(hn::Add(bits, bits), hn::Set(kWords, 1)));
      most_ = hn::Max(size, most_);
    }
  }

  Vector<std::uint32_t> least_;
  Vector<float> most_;
};

// Each vector holds one line's step, or if `kAcross`, one pair of each line. A square that
// `kIsWhole` is contiguous that way, and has no edge.
template <bool kAcross, bool kIsWhole, class Maker>
HWY_INLINE void make_square(Maker& maker, const MatrixView& square, float* target,
                            std::ptrdiff_t pitch, std::ptrdiff_t plane) {
  using T = typename Maker::Element;
  const auto* first = reinterpret_cast<const T*>(square.data);
  const auto half = [&](int line, int depth) HWY_ATTR -> Half<T> {
    const T* at = first + line * square.row_step + depth * square.column_step;
    if (kIsWhole) return {at, 1, kSide};
    if (kAcross) return {at, square.row_step, depth < square.columns ? square.rows : 0};
    return {at, square.column_step, line < square.rows ? square.columns - depth : 0};
  };
  for (int i = 0; i < kSide; ++i, target += pitch) {
    const int depth = Maker::kPartner == 1 ? 2 * i : i;
    maker.template make<kAcross>(kAcross ? half(0, depth) : half(i, 0),
                                 kAcross ? half(0, depth + Maker::kPartner) : half(i, kSide),
                                 target, plane);
  }
}

template <class Maker, bool kAcross>
HWY_NOINLINE void pack_as(const MatrixView lines, bool is_left, Pairs& pairs) {
  constexpr int kSquare = kSide * kSide;
  alignas(kCacheLine) float spare[Maker::kPlanes * kSquare];
  Maker maker;
  float* const data = pairs.data;
  const std::ptrdiff_t pitch = pairs.pitch;
  const std::ptrdiff_t plane = is_left ? kSide : kSide * pitch;
  const bool transposes = is_left == kAcross;
  const auto pack_square = [&](int64_t line, int64_t depth) HWY_ATTR {
    MatrixView square = lines;
    square.data += (line * lines.row_step + depth * lines.column_step) *
                   int64_t{sizeof(typename Maker::Element)};
    square.rows -= line;
    square.columns -= depth;
    float* target =
        data + line * (is_left ? pitch : 1) + depth / kPairStep * Maker::kPlanes * plane;
    const bool is_whole =
        square.rows >= kSide && square.columns >= kPairStep && (kAcross || lines.column_step == 1);
    float* made = transposes ? spare : target;
    const std::ptrdiff_t made_pitch = transposes ? kSide : pitch;
    const std::ptrdiff_t made_plane = transposes ? kSquare : plane;
    if (is_whole) {
      make_square<kAcross, true>(maker, square, made, made_pitch, made_plane);
    } else {
      make_square<kAcross, false>(maker, square, made, made_pitch, made_plane);
    }
    for (int i = 0; transposes && i < Maker::kPlanes; ++i) {
      for (int at = 0; at < kSide; at += kBlockLanes<float>) {
        transpose_block(spare + i * kSquare + at, kSide, target + i * plane + at * pitch, pitch);
      }
    }
  };
  // In the source's order.
  for (int64_t outer = 0; outer < (kAcross ? lines.columns : lines.rows);
       outer += kAcross ? kPairStep : kSide) {
    for (int64_t inner = 0; inner < (kAcross ? lines.rows : lines.columns);
         inner += kAcross ? kSide : kPairStep) {
      pack_square(kAcross ? inner : outer, kAcross ? outer : inner);
    }
  }
  pairs.is_irregular = maker.is_irregular();
}

template <class Maker>
void pack_with(const MatrixView& lines, bool is_left, Pairs& pairs) {
  (lines.is_transposed() ? pack_as<Maker, true> : pack_as<Maker, false>)(lines, is_left, pairs);
}

void pack(Engine engine, const MatrixView& lines, bool is_left, Pairs& pairs) {
  if (engine == Engine::kSplit) {
    pack_with<Splitter>(lines, is_left, pairs);
  } else if (lines.dtype == DType::kFloat32) {
    pack_with<Pairer<float>>(lines, is_left, pairs);
  } else {
    pack_with<Pairer<BFloat16>>(lines, is_left, pairs);
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace softfuse::cpu {

void pack_left(Engine engine, const MatrixView& lines, Pairs& target) {
  HWY_NAMESPACE::pack(engine, lines, true, target);
}

void pack_right(Engine engine, const MatrixView& lines, Pairs& target) {
  HWY_NAMESPACE::pack(engine, lines, false, target);
}

}  // namespace softfuse::cpu
#endif
