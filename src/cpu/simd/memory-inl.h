// Moves elements of any type between memory and vectors of the arithmetic type.
#if defined(SOFTFUSE_CPU_SIMD_MEMORY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_MEMORY_INL_H_
#undef SOFTFUSE_CPU_SIMD_MEMORY_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_MEMORY_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "core/layout.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Highway's name for an element type.
template <class T>
using Lane =
    std::conditional_t<std::is_same_v<T, Float16>, hwy::float16_t,
                       std::conditional_t<std::is_same_v<T, BFloat16>, hwy::bfloat16_t, T>>;

// A bfloat16 whose ties round up, in a third of the instructions that ties to even take. Only for
// values whose NaNs have no low bits set, since those would carry into the sign.
struct TiesUpBFloat16 {
  std::uint16_t bits;
};

// A bfloat16 that AVX-512 BF16 rounds, which makes a subnormal 0. Only for an engine with pairs.
struct FlushedBFloat16 {
  std::uint16_t bits;
};

// 16-bit elements move as integers, which every instruction set can load and store in part.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, T>;
template <class Real, class T>
using BitsTag = hn::Rebind<Bits<T>, hn::ScalableTag<Real>>;

// Without a conversion instruction, Highway reads float16's infinities and NaN as numbers from 2^16
// up. Setting every bit of the exponent restores them.
template <class V>
HWY_INLINE V with_float16_specials(V values) {
  if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) {
    return values;
  } else {
    const hn::DFromV<V> d;
    const auto is_special = hn::Ge(hn::Abs(values), hn::Set(d, 0x1p16F));
    return hn::Or(values, hn::IfThenElseZero(is_special, hn::Set(d, kInfinity<float>)));
  }
}

template <class Real, class T>
HWY_INLINE Vector<Real> from_bits(hn::Vec<BitsTag<Real, T>> bits) {
  const hn::ScalableTag<Real> d;
  if constexpr (std::is_same_v<T, Real>) {
    return bits;
  } else if constexpr (std::is_same_v<T, float>) {
    return hn::PromoteTo(d, bits);
  } else {
    const auto elements = hn::BitCast(hn::Rebind<Lane<T>, decltype(d)>(), bits);
    const auto floats = hn::PromoteTo(hn::Rebind<float, decltype(d)>(), elements);
    return from_bits<Real, float>(std::is_same_v<T, Float16> ? with_float16_specials(floats)
                                                             : floats);
  }
}

// The upper half of each word is a TiesUpBFloat16.
HWY_INLINE Vector<std::uint32_t> round_ties_up(Vector<float> values) {
  const hn::ScalableTag<std::uint32_t> words;
  return hn::Add(hn::BitCast(words, values), hn::Set(words, 0x8000));
}

// The bits of two vectors of FlushedBFloat16.
template <class V>
HWY_INLINE Vector<std::uint16_t> round_and_flush(V first, V second) {
  Vector<std::uint16_t> both;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both.raw) : "v"(second.raw), "v"(first.raw));
  return both;
}

// Rounds to nearest.
template <class Real, class T>
HWY_INLINE hn::Vec<BitsTag<Real, T>> to_bits(Vector<Real> values) {
  const BitsTag<Real, T> d;
  if constexpr (std::is_same_v<T, Real>) {
    return values;
  } else if constexpr (std::is_same_v<T, float>) {
    return hn::DemoteTo(d, values);
  } else if constexpr (std::is_same_v<T, TiesUpBFloat16>) {
    return hn::TruncateTo(d, hn::ShiftRight<16>(round_ties_up(values)));
  } else if constexpr (std::is_same_v<T, FlushedBFloat16>) {
    return hn::LowerHalf(d, round_and_flush(values, values));
  } else {
    return hn::BitCast(
        d, hn::DemoteTo(hn::Rebind<Lane<T>, decltype(d)>(), to_bits<Real, float>(values)));
  }
}

template <class Real, class T>
HWY_INLINE Vector<Real> load(const T* source) {
  return from_bits<Real, T>(
      hn::LoadU(BitsTag<Real, T>(), reinterpret_cast<const Bits<T>*>(source)));
}

// The first `count` lanes; the others are -inf.
template <class Real, class T>
HWY_INLINE Vector<Real> load(const T* source, int count) {
  const auto bits = hn::LoadN(BitsTag<Real, T>(), reinterpret_cast<const Bits<T>*>(source), count);
  return hn::IfThenElse(hn::FirstN(hn::ScalableTag<Real>(), count), from_bits<Real, T>(bits),
                        splat(-kInfinity<Real>));
}

template <class Real, class T>
HWY_INLINE void store(Vector<Real> values, T* target) {
  hn::StoreU(to_bits<Real, T>(values), BitsTag<Real, T>(), reinterpret_cast<Bits<T>*>(target));
}

template <class Real, class T>
HWY_INLINE void store(Vector<Real> values, T* target, int count) {
  hn::StoreN(to_bits<Real, T>(values), BitsTag<Real, T>(), reinterpret_cast<Bits<T>*>(target),
             count);
}

// Two vectors, which narrow to bfloat16 in the shuffles of one.
template <class Real, class T>
HWY_INLINE void store(Vector<Real> first, Vector<Real> second, T* target) {
  if constexpr (std::is_same_v<T, TiesUpBFloat16>) {
    const hn::ScalableTag<std::uint16_t> d;
    const auto upper_halves = hn::ConcatOdd(d, hn::BitCast(d, round_ties_up(second)),
                                            hn::BitCast(d, round_ties_up(first)));
    hn::StoreU(upper_halves, d, reinterpret_cast<std::uint16_t*>(target));
  } else if constexpr (std::is_same_v<T, FlushedBFloat16>) {
    hn::StoreU(round_and_flush(first, second), hn::ScalableTag<std::uint16_t>(), &target->bits);
  } else if constexpr (std::is_same_v<T, BFloat16> && std::is_same_v<Real, float>) {
    const hn::ScalableTag<hwy::bfloat16_t> d;
    hn::StoreU(hn::OrderedDemote2To(d, first, second), d,
               reinterpret_cast<hwy::bfloat16_t*>(target));
  } else {
    store<Real>(first, target);
    store<Real>(second, target + kLanes<Real>);
  }
}

// Calls `visit(at)` for each whole vector, and `visit(at, lanes)` for the rest.
template <class Real, class Visit>
HWY_INLINE void across(int count, const Visit& visit) {
  int at = 0;
  for (; at + kLanes<Real> <= count; at += kLanes<Real>) visit(at);
  if (at < count) visit(at, count - at);
}

// target[i] = function(source[i]); the two may be one array.
template <class Real, class In, class Out, class Function>
HWY_INLINE void transform(const In* source, Out* target, int count, const Function& function) {
  constexpr int kStep = kLanes<Real>;
  constexpr int kWorthAligning = 32 * kStep;
  if (count < kStep) {
    store<Real>(function(load<Real>(source, count)), target, count);
    return;
  }
  const auto result = [&](std::ptrdiff_t i) HWY_ATTR { return function(load<Real>(source + i)); };
  // The ends overlap their neighbours. Partial stores are slow on AMD, and misaligned ones
  // anywhere.
  const Vector<Real> first = load<Real>(source);
  const Vector<Real> last = load<Real>(source + count - kStep);
  const std::ptrdiff_t head =
      count < kWorthAligning ? 0 : -reinterpret_cast<std::uintptr_t>(target) / sizeof(Out) % kStep;
  std::ptrdiff_t i = head;
  for (; i <= count - 2 * kStep; i += 2 * kStep)
    store<Real>(result(i), result(i + kStep), target + i);
  if (i < count - kStep) store<Real>(result(i), target + i);
  if (i < count) store<Real>(function(last), target + count - kStep);
  if (head > 0) store<Real>(function(first), target);
}

struct Unchanged {
  template <class V>
  HWY_INLINE V operator()(V values) const {
    return values;
  }
};

// Evenly spaced elements of an array, of a type known only at run time.
struct Line {
  std::byte* data;
  DType dtype;
  int64_t step;

  static Line of(const Operand& array, int64_t offset, int64_t step) {
    return {.data = array.data + offset * size_of(array.dtype), .dtype = array.dtype, .step = step};
  }
};

inline constexpr int kGatherBlock = 64;

// Calls `visit(T{})` like visit_dtype, which is not compiled for this instruction set and so could
// not inline it.
template <class Real, class Visit>
HWY_INLINE void with_element(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat32) {
    visit(float{});
  } else if (dtype == DType::kBFloat16) {
    visit(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    visit(Float16{});
  } else if constexpr (std::is_same_v<Real, double>) {
    visit(double{});
  }
}

template <class Real>
void gather(const Line& line, Real* target, int count) {
  if (line.dtype == DType::kBool) {
    const auto* source = reinterpret_cast<const Keep*>(line.data);
    const int64_t step = line.step;
    for (int i = 0; i < count; ++i) target[i] = widen(source[i * step]);
    return;
  }
  with_element<Real>(line.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
    const T* source = reinterpret_cast<const T*>(line.data);
    if (count == 1) {  // A partial store would keep its reader waiting.
      *target = widen(*source);
      return;
    }
    if (line.step == 1) {
      transform<Real>(source, target, count, Unchanged());
      return;
    }
    for (int first = 0; first < count; first += kGatherBlock) {
      T block[kGatherBlock];
      const int size = std::min(kGatherBlock, count - first);
      for (int i = 0; i < size; ++i) block[i] = source[(first + i) * line.step];
      transform<Real>(block, target + first, size, Unchanged());
    }
  });
}

template <class Real>
void scatter(const Real* source, const Line& line, int count) {
  with_element<Real>(line.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
    T* target = reinterpret_cast<T*>(line.data);
    if (line.step == 1) {
      transform<Real>(source, target, count, Unchanged());
      return;
    }
    for (int first = 0; first < count; first += kGatherBlock) {
      T block[kGatherBlock];
      const int size = std::min(kGatherBlock, count - first);
      transform<Real>(source + first, block, size, Unchanged());
      for (int i = 0; i < size; ++i) target[(first + i) * line.step] = block[i];
    }
  });
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
