// How the row kernels read scores and write results: one interface, for plain rows and for all
// others.
#if defined(SOFTFUSE_CPU_SOFTMAX_ROW_ACCESS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SOFTMAX_ROW_ACCESS_INL_H_
#undef SOFTFUSE_CPU_SOFTMAX_ROW_ACCESS_INL_H_
#else
#define SOFTFUSE_CPU_SOFTMAX_ROW_ACCESS_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "core/problems.h"
#include "cpu/simd/fragment-inl.h"
#include "cpu/simd/stream-inl.h"
#include "cpu/softmax/bfloat16-inl.h"
#include "cpu/softmax/tiles.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// The address one chunk after an entry, if entries and rows follow one another as they usually do.
HWY_INLINE std::uintptr_t chunk_after(const RowProblem& problem, const Operand& array, int64_t row,
                                      int64_t entry) {
  const int64_t offset = offset_of(problem.rows, array.strides, row) + entry + kRowChunk;
  return reinterpret_cast<std::uintptr_t>(array.data) + offset * size_of(array.dtype);
}

inline constexpr int64_t kNoRow = -1;

HWY_INLINE Prefetcher prefetcher_for(const RowProblem& problem, int64_t row, int64_t entry,
                                     int64_t written_row) {
  const std::uintptr_t read = chunk_after(problem, problem.x, row, entry);
  // With nothing to write, the second-level cache fetches further ahead.
  constexpr int kFarBytes = 16384;
  const bool writes = written_row != kNoRow && !problem.reduces();
  return {read, writes ? chunk_after(problem, problem.out, written_row, entry) : read + kFarBytes};
}

// Rows of one type, unit stride and no score options, which are read where they lie.
template <class Arithmetic, class T>
class PlainRows {
 public:
  using Real = Arithmetic;
  using Score = T;
  static constexpr bool kIsPlain = true;

  explicit PlainRows(const RowProblem& problem)
      : problem_(problem), streams_(is_worth_streaming(problem)) {}

  HWY_INLINE const T* scores(int64_t row, int64_t start, int /*count*/, Real* /*buffer*/) const {
    return problem_.x.at<const T>(problem_.rows, row) + start;
  }

  // For the time that a chunk of `row` is reduced, if that chunk of `written_row` is written about
  // then.
  [[nodiscard]] HWY_INLINE Prefetcher prefetcher(int64_t row, int64_t start,
                                                 int64_t written_row) const {
    return prefetcher_for(problem_, row, start, streams_ ? kNoRow : written_row);
  }

  template <RowEpilogue kEpilogue, class In, class Function>
  HWY_INLINE void write(int64_t row, int64_t start, int count, const In* source,
                        Function function) {
    constexpr bool kTiesUp = kEpilogue == RowEpilogue::kSoftmax && std::is_same_v<T, BFloat16>;
    auto* out =
        problem_.out.at<std::conditional_t<kTiesUp, TiesUpBFloat16, T>>(problem_.rows, row) + start;
    if (!streams_) {
      transform<Real>(source, out, count, function);
      return;
    }
    constexpr int kPiece = LineStream::kPieceBytes / sizeof(T);
    for (int at = 0; at < count; at += kPiece) {
      const int size = std::min(kPiece, count - at);
      transform<Real>(source + at, stream_.place_for(out + at), size, function);
      stream_.commit(size * static_cast<int>(sizeof(T)));
    }
  }

 private:
  // A result this large leaves the caches before anyone reads it. In place, its lines are there
  // already. Streaming gains on AVX-512 Xeons, and loses on AVX2 EPYCs. Arithmetic bounds a
  // 16-bit row, which gains only where its kept exponentials need the cache.
  static bool is_worth_streaming(const RowProblem& problem) {
    constexpr int64_t kLargeBytes = 8 << 20;
    constexpr int kLongRow = 16 * kRowChunk;
    if (sizeof(T) == 2 && problem.length() < kLongRow) return false;
    return HWY_TARGET != HWY_AVX2 && !problem.reduces() && problem.out.data != problem.x.data &&
           problem.rows.count * problem.length() >= kLargeBytes / int64_t{sizeof(T)} &&
           (problem.length() >= kRowChunk || problem.out.strides.step[0] == problem.length());
  }

  LineStream stream_;
  const RowProblem& problem_;
  bool streams_;
};

// Any other rows pass through a buffer, on each side that needs one.
template <class Arithmetic>
class GeneralRows {
 public:
  using Real = Arithmetic;
  using Score = Real;
  static constexpr bool kIsPlain = false;

  explicit GeneralRows(const RowProblem& problem)
      : problem_(problem),
        reads_in_place_(problem.x.dtype == dtype_of<Real>() && problem.is_contiguous(problem.x) &&
                        !problem.has_score_options()),
        writes_in_place_(problem.is_contiguous(problem.out) && !problem.dropout.active) {}

  HWY_INLINE const Real* scores(int64_t row, int64_t start, int count, Real* buffer) const {
    if (reads_in_place_) return problem_.x.at<const Real>(problem_.rows, row) + start;
    read_scores(problem_, row, start, count, buffer);
    return buffer;
  }

  [[nodiscard]] Prefetcher prefetcher(int64_t row, int64_t start, int64_t written_row) const {
    return prefetcher_for(problem_, row, start, written_row);
  }

  template <RowEpilogue kEpilogue, class Function>
  void write(int64_t row, int64_t start, int count, const Real* source, Function function) const {
    if (writes_in_place_) {
      with_element<Real>(problem_.out.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
        transform<Real>(source, problem_.out.at<T>(problem_.rows, row) + start, count, function);
      });
      return;
    }
    alignas(kCacheLine) Real results[kRowChunk];
    transform<Real>(source, results, count, function);
    if (problem_.dropout.active) drop(problem_, row, start, count, results, 1);
    Fragment(problem_.entries, start, count)
        .store(problem_.out, problem_.out.offset(problem_.rows, row), results);
  }

 private:
  const RowProblem& problem_;
  bool reads_in_place_;
  bool writes_in_place_;
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
