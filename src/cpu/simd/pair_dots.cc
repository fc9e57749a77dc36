// The product of two bfloat16 matrices as dot products of their rows, which are read where they
// lie. Beside a few rows, packing the other operand would take as long as multiplying it.
#include "cpu/simd/pairs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/pair_dots.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/chunk-inl.h"
#include "cpu/simd/pair_terms-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::uint16_t> kHalves;

// The longer operand passes by once, a few rows at a time, and the other is kept in cache.
constexpr int kPassing = 4;
constexpr int kKept = 6;

HWY_INLINE const std::uint16_t* row_of(const MatrixView& matrix, int64_t row) {
  return reinterpret_cast<const std::uint16_t*>(matrix.data) + row * matrix.row_step;
}

struct Sums {
  float* first;
  std::ptrdiff_t passing_step;
  std::ptrdiff_t kept_step;

  [[nodiscard]] HWY_INLINE float* at(int64_t passing, int64_t kept) const {
    return first + passing * passing_step + kept * kept_step;
  }
};

// What is fetched, as a distance from the start of each passing row, which grows with each step.
struct Ahead {
  std::ptrdiff_t bytes;
  std::ptrdiff_t pace;
};

// Calls `visit(at, read)` for each step of depth. The last is filled up with 0.
template <class Visit>
HWY_INLINE void for_each_step(int64_t depth, const Visit& visit) {
  int64_t at = 0;
  for (; at + kPairStep <= depth; at += kPairStep)
    visit(at, [](const std::uint16_t* source) HWY_ATTR { return hn::LoadU(kHalves, source); });
  if (at == depth) return;
  visit(at, [rest = hn::FirstN(kHalves, depth - at)](const std::uint16_t* source)
                HWY_ATTR { return hn::MaskedLoad(rest, kHalves, source); });
}

// The total of each of four vectors, all in one order.
HWY_INLINE auto totals_of(const Vector<float>* four) {
  const hn::Repartition<double, decltype(kFloats)> wide;
  const auto fold = [](auto d, Vector<float> first, Vector<float> second) HWY_ATTR {
    const auto a = hn::BitCast(d, first);
    const auto b = hn::BitCast(d, second);
    return hn::Add(hn::BitCast(kFloats, hn::InterleaveLower(d, a, b)),
                   hn::BitCast(kFloats, hn::InterleaveUpper(d, a, b)));
  };
  const auto halve = [](auto both) HWY_ATTR {
    const hn::Half<hn::DFromV<decltype(both)>> half;
    return hn::Add(hn::LowerHalf(half, both), hn::UpperHalf(half, both));
  };
  return halve(halve(fold(wide, fold(kFloats, four[0], four[1]), fold(kFloats, four[2], four[3]))));
}

// Of kPassing rows, the last of which stands in for any that are missing, with kRows kept ones.
// Returns whether it has found a subnormal among the former, if it `kWatches`.
template <int kRows, bool kWatches>
HWY_NOINLINE bool multiply_block(const MatrixView& passing, const MatrixView& kept, const Sums sums,
                                 Ahead ahead) {
  if constexpr (kRows > 1) {
    if (kept.rows < kRows) return multiply_block<kRows - 1, kWatches>(passing, kept, sums, ahead);
  }
  const std::uint16_t* lines[kPassing];
  for (int i = 0; i < kPassing; ++i)
    lines[i] = row_of(passing, std::min<int64_t>(i, passing.rows - 1));
  Vector<float> acc[kRows * kPassing];
  HWY_UNROLL(32)
  for (int i = 0; i < kRows * kPassing; ++i) acc[i] = hn::Zero(kFloats);
  SubnormalWatch watch;
  const auto add_step = [&](int64_t at, const auto& read) HWY_ATTR __attribute__((always_inline)) {
    Vector<float> pairs[kPassing];
    HWY_UNROLL(4)
    for (int i = 0; i < kPassing; ++i) {
      const auto halves = read(lines[i] + at);
      if constexpr (kWatches) watch.see(halves);
      prefetch(reinterpret_cast<std::uintptr_t>(lines[i]) + ahead.bytes);
      pairs[i] = hn::BitCast(kFloats, halves);
    }
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      const auto other = hn::BitCast(kFloats, read(row_of(kept, row) + at));
      HWY_UNROLL(4)
      for (int i = 0; i < kPassing; ++i)
        acc[row * kPassing + i] = PairDot::add(other, pairs[i], acc[row * kPassing + i]);
    }
    ahead.bytes += ahead.pace;
  };
  for_each_step(kept.columns, add_step);
  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    const auto totals = totals_of(acc + row * kPassing);
    if (sums.passing_step == 1 && passing.rows == kPassing) {
      hn::StoreU(totals, hn::Full128<float>(), sums.at(0, row));
      continue;
    }
    for (int i = 0; i < kPassing; ++i) {
      if (i < passing.rows) *sums.at(i, row) = hn::ExtractLane(totals, i);
    }
  }
  return watch.saw_any();
}

bool has_subnormals(const MatrixView& matrix) {
  SubnormalWatch watch;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for_each_step(matrix.columns, [&](int64_t at, const auto& read)
                                      HWY_ATTR { watch.see(read(row_of(matrix, row) + at)); });
  }
  return watch.saw_any();
}

HWY_NOINLINE float subnormal_terms(const std::uint16_t* first, const std::uint16_t* second,
                                   int64_t depth) {
  alignas(kCacheLine) float terms[kLanes<float>] = {};
  for_each_step(depth, [&](int64_t at, const auto& read) HWY_ATTR {
    for (int half = 0; half < 2; ++half) {
      const auto one = number_at(half, hn::BitCast(kFloats, read(first + at)));
      const auto other = number_at(half, hn::BitCast(kFloats, read(second + at)));
      add_subnormal_term(one, other, terms);
      add_subnormal_term(other, one, terms);
    }
  });
  return hn::ReduceSum(kFloats, load<float>(terms));
}

// Returns whether the group has a subnormal. The blocks share the fetching of what lies `ahead`.
HWY_INLINE bool multiply_group(const MatrixView& group, const MatrixView& kept, Sums sums,
                               std::ptrdiff_t ahead) {
  const auto blocks = static_cast<int>(ceil_div(kept.rows, kKept));
  const int pace = ceil_div(kCacheLine, blocks);
  const auto smaller = static_cast<int>(kept.rows) / blocks;
  const auto larger_blocks = static_cast<int>(kept.rows) % blocks;
  bool is_irregular = false;
  for (int i = 0, row = 0; i < blocks; ++i) {
    // Of nearly equal size, since a small one would wait for its own sums.
    const int rows = smaller + static_cast<int>(i < larger_blocks);
    const auto multiply = i == 0 ? multiply_block<kKept, true> : multiply_block<kKept, false>;
    is_irregular |= multiply(group, kept.rows_from(row, rows), sums, {ahead, pace});
    row += rows;
    sums.first = sums.at(0, rows);
    ahead += pace * ceil_div(kept.columns, kPairStep);
  }
  return is_irregular;
}

void multiply_rows(const MatrixView& passing, const MatrixView& kept, const Sums& sums) {
  const bool kept_is_irregular = has_subnormals(kept);
  const int64_t groups = ceil_div<int64_t>(passing.rows, kPassing);
  // Where memory sets the pace, a group's rows lie far apart, so that each continues a long stream.
  const int64_t apart = kept.rows <= kKept ? groups : 1;
  const int64_t advance = apart > 1 ? 1 : kPassing;
  const std::ptrdiff_t ahead = advance * passing.row_step * int64_t{sizeof(BFloat16)};
  for (int64_t first = 0; first < groups * advance; first += advance) {
    const auto rows = std::min<int64_t>(ceil_div(passing.rows - first, apart), kPassing);
    MatrixView group = passing.rows_from(first, static_cast<int>(rows));
    group.row_step *= apart;
    const Sums own{sums.at(first, 0), sums.passing_step * apart, sums.kept_step};
    const bool is_irregular = multiply_group(group, kept, own, ahead) || kept_is_irregular;
    for (int64_t i = 0; is_irregular && i < rows; ++i) {
      for (int64_t row = 0; row < kept.rows; ++row)
        *own.at(i, row) += subnormal_terms(row_of(group, i), row_of(kept, row), kept.columns);
    }
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace softfuse::cpu {

void multiply_unpacked(float* result, std::ptrdiff_t pitch, const MatrixView& rows,
                       const MatrixView& columns) {
  if (rows.rows <= columns.rows) {
    HWY_NAMESPACE::multiply_rows(columns, rows, {result, 1, pitch});
  } else {
    HWY_NAMESPACE::multiply_rows(rows, columns, {result, pitch, 1});
  }
}

}  // namespace softfuse::cpu
#endif
