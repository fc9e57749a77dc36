// The product of a few rows and a weight, which is read where it lies: the time goes into fetching
// it, and a copy would not overlap with that.
#if defined(SOFTFUSE_CPU_SIMD_FEW_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_FEW_ROWS_INL_H_
#undef SOFTFUSE_CPU_SIMD_FEW_ROWS_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_FEW_ROWS_INL_H_
#endif

#include "cpu/simd/gemm-inl.h"
#include "cpu/simd/row_list.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Calls `visit(at, vector_of)` for each vector of `count` elements. The last is filled up with 0.
template <class Real, class Visit>
HWY_INLINE void for_each_vector(int64_t count, const Visit& visit) {
  int64_t at = 0;
  for (; at + kLanes<Real> <= count; at += kLanes<Real>) {
    visit(at, [](const auto* source) HWY_ATTR { return load<Real>(source); });
  }
  if (const auto rest = static_cast<int>(count - at); rest > 0) {
    visit(at, [rest](const auto* source) HWY_ATTR {
      return hn::IfThenElseZero(hn::FirstN(hn::ScalableTag<Real>(), rest),
                                load<Real>(source, rest));
    });
  }
}

// Some neighbouring lines of a matrix, or of a list.
template <class T>
struct SpacedLines {
  const T* first;
  std::ptrdiff_t step;

  HWY_INLINE const T* operator[](int i) const { return first + i * step; }
  [[nodiscard]] HWY_INLINE std::uintptr_t next(int i) const {
    return reinterpret_cast<std::uintptr_t>(first + i * step) + kLinesAtOnce * step * sizeof(T);
  }
};

template <class T>
struct ListedLines {
  const std::byte* const* starts;

  HWY_INLINE const T* operator[](int i) const { return reinterpret_cast<const T*>(starts[i]); }
  [[nodiscard]] HWY_INLINE std::uintptr_t next(int i) const {
    return reinterpret_cast<std::uintptr_t>(starts[i + kListedAhead]);
  }
};

template <class T>
SpacedLines<T> lines_from(const MatrixView& matrix, int64_t line) {
  return {reinterpret_cast<const T*>(matrix.data) + line * matrix.row_step, matrix.row_step};
}

template <class T>
ListedLines<T> lines_from(const RowList& list, int64_t line) {
  return {list.starts + line};
}

// The same place in kFetched of the next lines. The hardware is slow to foresee so many short
// streams.
template <int kFetched, class Lines>
HWY_INLINE void fetch_ahead(const Lines& lines, int first, int64_t at) {
  if (sizeof(*lines[0]) == 2 && at * 2 % kCacheLine != 0) return;
  for (int i = first; i < first + kFetched; ++i) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(lines.next(i) + at * sizeof(*lines[0])), 0, 2);
  }
}

// acc[i] += x . line i
template <int kLines, int kFetched, class Real, class Lines>
HWY_NOINLINE void add_dots(Real* acc, const Real* x, const Lines lines, int64_t length,
                           int first_fetched) {
  constexpr int kChain = 16 * kLanes<Real>;
  Vector<Real> totals[kLines];
  for (int i = 0; i < kLines; ++i) totals[i] = splat(Real{0});
  for (int64_t done = 0; done < length; done += kChain) {
    Vector<Real> dots[kLines];
    for (int i = 0; i < kLines; ++i) dots[i] = splat(Real{0});
    const auto add = [&](int64_t at, const auto& vector_of) HWY_ATTR {
      const Vector<Real> factor = load<Real>(x + done + at);
      fetch_ahead<kFetched>(lines, first_fetched, done + at);
      HWY_UNROLL(8)
      for (int i = 0; i < kLines; ++i) {
        dots[i] = hn::MulAdd(factor, vector_of(lines[i] + done + at), dots[i]);
      }
    };
    for_each_vector<Real>(std::min<int64_t>(length - done, kChain), add);
    for (int i = 0; i < kLines; ++i) totals[i] = hn::Add(totals[i], dots[i]);
  }
  for (int i = 0; i < kLines; ++i) acc[i] += hn::ReduceSum(hn::ScalableTag<Real>(), totals[i]);
}

// acc += x[i] * line i, for each i
template <int kLines, int kFetched, class Real, class Lines>
HWY_NOINLINE void add_lines(Real* acc, const Real* x, const Lines lines, int64_t length,
                            int first_fetched) {
  Vector<Real> factors[kLines];
  for (int i = 0; i < kLines; ++i) factors[i] = splat(x[i]);
  for_each_vector<Real>(length, [&](int64_t at, const auto& vector_of) HWY_ATTR {
    Vector<Real> sum = splat(Real{0});
    fetch_ahead<kFetched>(lines, first_fetched, at);
    HWY_UNROLL(8)
    for (int i = 0; i < kLines; ++i) {
      sum = hn::MulAdd(factors[i], vector_of(lines[i] + at), sum);
    }
    store<Real>(hn::Add(load<Real>(acc + at), sum), acc + at);
  });
}

// result += x * `lines`, whose rows are contiguous; or if `by_class`, x * their transpose.
template <class Real, class Source>
void multiply_by_lines(const Tile<Real>& result, const Tile<Real>& x, int64_t rows,
                       const Source& lines, bool by_class) {
  with_element<Real>(lines.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
    int64_t line = 0;
    const auto take = [&]<int kLines>(std::integral_constant<int, kLines>) HWY_ATTR {
      for (; line + kLines <= lines.rows; line += kLines) {
        const auto first = lines_from<T>(lines, line);
        int64_t row = 0;
        const auto add = [&]<int kFetched>(int64_t last,
                                           std::integral_constant<int, kFetched>) HWY_ATTR {
          for (; row < last; ++row) {
            const auto fetched = static_cast<int>(row) * kFetched;
            if (by_class) {
              add_dots<kLines, kFetched>(result[row] + line, x[row], first, lines.columns, fetched);
            } else {
              add_lines<kLines, kFetched>(result[row], x[row] + line, first, lines.columns,
                                          fetched);
            }
          }
        };
        // Rows share the fetching, or memory would idle through all but the first.
        if (kLines > 1 && rows >= kLines / 2) {
          add(kLines / 2, std::integral_constant<int, std::min(kLines, 2)>());
        } else {
          add(1, std::integral_constant<int, kLines>());
        }
        add(rows, std::integral_constant<int, 0>());
      }
    };
    take(std::integral_constant<int, kLinesAtOnce>());
    take(std::integral_constant<int, 1>());
  });
}

// result += x * the transpose of `weight`, one of whose steps is 1.
template <class Real>
void multiply_few_rows(const Tile<Real>& result, const Tile<Real>& x, int64_t rows,
                       const MatrixView& weight) {
  const bool by_class = weight.column_step == 1;
  multiply_by_lines(result, x, rows, by_class ? weight : weight.transposed(), by_class);
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
