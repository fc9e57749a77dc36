// One row at a time, with vectors along it.
#include <algorithm>
#include <array>

#include "cpu/isa.h"
#include "cpu/merge_tree.h"
#include "cpu/softmax/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/softmax/row_tiles.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/softmax/row_access-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class T>
constexpr T kMinusInfinity = -kInfinity<T>;
template <>
constexpr Float16 kMinusInfinity<Float16>{0xfc00};
template <>
constexpr BFloat16 kMinusInfinity<BFloat16>{0xff80};

int chunk_length(const RowProblem& problem, int64_t chunk) {
  return static_cast<int>(std::min<int64_t>(problem.length() - chunk * kRowChunk, kRowChunk));
}

// Exponentials are exact enough for a `Result`.
template <class Rows, class Result, class Real = typename Rows::Real>
class RowSolver {
 public:
  explicit RowSolver(const RowProblem& problem) : rows_(problem), problem_(problem) {}

  // Rows of one chunk go through each step in batches. Alone, a short row would wait on the
  // latency of its own max, sum and division.
  void solve_short_rows(int64_t first, int64_t last) {
    constexpr int kLargestBatch = 8;
    const auto length = static_cast<int>(problem_.length());
    const int pitch = round_up(length, (std::is_same_v<Kept, Real> ? 1 : 2) * kLanes<Real>);
    const int batch = std::clamp(kRowChunk / 2 / pitch, 1, kLargestBatch);
    const Score* scores[kLargestBatch];
    Real maxima[kLargestBatch];
    State<Real> states[kLargestBatch];

    for (int64_t row = first; row < last; row += batch) {
      const auto size = static_cast<int>(std::min<int64_t>(batch, last - row));
      const auto weights = [&](int i) { return weights_ + i * pitch; };
      for (int i = 0; i < size; ++i)
        scores[i] = scores_to_reduce(row + i, 0, length, buffer_ + i * pitch);
      for (int i = 0; i < size; ++i) maxima[i] = max_of<Real>(scores[i], length);
      Prefetcher prefetcher = rows_.prefetcher(row, 0, row);
      for (int i = 0; i < size; ++i)
        states[i] = reduce_chunk<Result>(scores[i], length, maxima[i], weights(i), prefetcher);

      if (problem_.epilogue == RowEpilogue::kSoftmax) {
        for (int i = 0; i < size; ++i)
          write_scaled(row + i, 0, length, weights(i), 1 / total(settle(states[i]).sum));
      } else if (problem_.logs()) {
        for (int i = 0; i < size; ++i)
          write_logs(row + i, 0, length, scores[i],
                     Normaliser<Real>::of(in_double(settle(states[i])), true));
      } else {
        for (int i = 0; i < size; ++i) problem_.write_result(row + i, in_double(states[i]));
      }
    }
  }

  // Softmax keeps a row's exponentials in `scratch`, and log_softmax finds the row still in cache.
  // Each chunk is written just before that chunk of the next row is reduced, so memory and
  // arithmetic are both busy throughout.
  void solve_long_rows(int64_t first, int64_t last, std::byte* scratch) {
    auto* kept = reinterpret_cast<Kept*>(scratch);
    const int64_t chunks = ceil_div(problem_.length(), kRowChunk);
    const bool keeps = problem_.epilogue == RowEpilogue::kSoftmax;
    State<double> states[kKeptChunks];
    State<double> state{};
    for (int64_t row = first; row <= last; ++row) {
      const int64_t written = row == first || problem_.reduces() ? kNoRow : row - 1;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        Kept* weights = keeps ? kept + chunk * kRowChunk : weights_;
        if (written != kNoRow && keeps) {
          write_from_weights(written, chunk, weights, chunk_factor(states[chunk].max, state));
        } else if (written != kNoRow) {
          write_chunk_logs(written, chunk, state);
        }
        if (row < last) states[chunk] = reduce(row, chunk, weights, written);
      }
      if (row == last) break;
      state = merge_in_order(0, chunks, [&](int64_t chunk) { return states[chunk]; });
      if (problem_.reduces()) problem_.write_result(row, state);
      state = settle(state);
    }
  }

  State<double> reduce(int64_t row, int64_t chunk) { return reduce(row, chunk, weights_, kNoRow); }

  void normalise(int64_t row, int64_t first, int64_t last, const State<double>& state) {
    // A row that may also be solved whole must get the same bits here.
    const bool by_own_max = problem_.length() <= kKeptChunks * kRowChunk;
    for (int64_t chunk = first; chunk < last; ++chunk) {
      if (problem_.logs()) {
        write_chunk_logs(row, chunk, state);
      } else if (problem_.state_given()) {
        write_from_scores(row, chunk, state,
                          [](auto x) HWY_ATTR { return unbounded_exp<Result>(x); });
      } else if (by_own_max) {
        const State<double> own = reduce(row, chunk, weights_, row);
        write_from_weights(row, chunk, weights_, chunk_factor(own.max, state));
      } else {
        write_from_scores(row, chunk, state,
                          [](auto x) HWY_ATTR { return bounded_exp<Result>(x); });
      }
    }
  }

 private:
  using Score = typename Rows::Score;
  using Kept = KeptWeight<Real, Result>;

  HWY_INLINE const Score* scores_to_reduce(int64_t row, int64_t start, int count, Real* buffer) {
    const Score* scores = rows_.scores(row, start, count, buffer);
    const int left_out = problem_.left_out_among(row, start, count);
    if (left_out < 0) return scores;
    auto* copy = reinterpret_cast<Score*>(buffer);
    if (copy != scores) std::memcpy(copy, scores, count * sizeof(Score));
    std::memcpy(copy + left_out, &kMinusInfinity<Score>, sizeof(Score));
    return copy;
  }

  template <class Any>
  [[nodiscard]] HWY_INLINE State<Any> settle(const State<Any>& state) const {
    return settled(state, !Rows::kIsPlain && problem_.masking.given);
  }

  // A probability is exp(score - its chunk's max) times this, whether that exponential was kept or
  // is computed again; so a row has the same bits however its chunks were shared among threads.
  HWY_INLINE static Real chunk_factor(double chunk_max, const State<double>& row) {
    const double inverse = 1 / total(row.sum);
    return static_cast<Real>(chunk_max == row.max ? inverse
                                                  : exp_below(chunk_max, row.max) * inverse);
  }

  HWY_NOINLINE State<double> reduce(int64_t row, int64_t chunk, Kept* weights,
                                    int64_t written_row) {
    const int64_t start = chunk * kRowChunk;
    const int count = chunk_length(problem_, chunk);
    const Score* scores = scores_to_reduce(row, start, count, buffer_);
    const Real max = max_of<Real>(scores, count);
    Prefetcher prefetcher = rows_.prefetcher(row, start, written_row);
    return in_double(reduce_chunk<Result>(scores, count, max, weights, prefetcher));
  }

  HWY_NOINLINE void write_chunk_logs(int64_t row, int64_t chunk, const State<double>& state) {
    const int64_t start = chunk * kRowChunk;
    const int count = chunk_length(problem_, chunk);
    write_logs(row, start, count, rows_.scores(row, start, count, buffer_),
               Normaliser<Real>::of(state, true));
  }

  HWY_NOINLINE void write_from_weights(int64_t row, int64_t chunk, const Kept* weights,
                                       Real factor) {
    write_scaled(row, chunk * kRowChunk, chunk_length(problem_, chunk), weights, factor);
  }

  template <class Exp>
  HWY_NOINLINE void write_from_scores(int64_t row, int64_t chunk, const State<double>& state,
                                      const Exp& exp) {
    const int64_t start = chunk * kRowChunk;
    const int count = chunk_length(problem_, chunk);
    const auto max = splat(static_cast<Real>(state.max));
    Prefetcher prefetcher = rows_.prefetcher(row, start, row);
    write_scaled(row, start, count, rows_.scores(row, start, count, buffer_),
                 chunk_factor(state.max, state), [&](Vector<Real> score) HWY_ATTR {
                   prefetcher.advance<kLanes<Real> * sizeof(Score)>();
                   return exp(hn::Sub(score, max));
                 });
  }

  // Writes the probabilities weight(source) * factor.
  template <class In, class Weight = Unchanged>
  HWY_INLINE void write_scaled(int64_t row, int64_t start, int count, const In* source, Real factor,
                               const Weight& weight = {}) {
    if (HWY_UNLIKELY(std::isnan(factor))) {
      write_nans(row, start, count, source);
      return;
    }
    rows_.template write<RowEpilogue::kSoftmax>(
        row, start, count, source,
        [=](Vector<Real> value) HWY_ATTR { return hn::Mul(weight(value), splat(factor)); });
  }

  // Which of two NaNs a product keeps is up to the compiler, so it could vary with the address.
  // TiesUpBFloat16 also needs a NaN without low bits.
  template <class In>
  HWY_NOINLINE void write_nans(int64_t row, int64_t start, int count, const In* source) {
    rows_.template write<RowEpilogue::kSoftmax>(row, start, count, source,
                                                [](Vector<Real> /*unused*/)
                                                    HWY_ATTR { return splat(kNaN<Real>); });
  }

  HWY_INLINE void write_logs(int64_t row, int64_t start, int count, const Score* scores,
                             Normaliser<Real> logs) {
    rows_.template write<RowEpilogue::kLogSoftmax>(
        row, start, count, scores, [=](Vector<Real> score) HWY_ATTR {
          return hn::Sub(hn::Sub(score, splat(logs.max)), splat(logs.factor));
        });
  }

  alignas(kCacheLine) Real buffer_[kRowChunk];  // For scores that are not read where they lie.
  alignas(kCacheLine) Kept weights_[kRowChunk];
  Rows rows_;
  const RowProblem& problem_;
};

template <class Solver>
void solve(const RowProblem& problem, int64_t first, int64_t last, std::byte* scratch) {
  if (problem.length() <= kRowChunk) {
    Solver(problem).solve_short_rows(first, last);
  } else {
    Solver(problem).solve_long_rows(first, last, scratch);
  }
}

template <class Solver>
void reduce(const RowProblem& problem, int64_t row, int64_t chunk, State<double>* state,
            std::byte* /*scratch*/) {
  *state = Solver(problem).reduce(row, chunk);
}

template <class Solver>
void normalise(const RowProblem& problem, int64_t row, int64_t first, int64_t last,
               const State<double>* state, std::byte* /*scratch*/) {
  Solver(problem).normalise(row, first, last, *state);
}

template <class Rows, class Result = typename Rows::Real, class Solver = RowSolver<Rows, Result>>
constexpr TileKernels kTable{
    .solve = solve<Solver>, .reduce_chunk = reduce<Solver>, .normalise = normalise<Solver>};

TileKernels pick_row_kernels(const RowProblem& problem) {
  const bool plain = problem.is_plain() && problem.has_unit_stride();
  if (problem.wide) {
    return plain && problem.x.dtype == DType::kFloat64 ? kTable<PlainRows<double, double>>
                                                       : kTable<GeneralRows<double>>;
  }
  if (!plain) return kTable<GeneralRows<float>>;
  return visit_narrow_dtype(problem.x.dtype, [&]<class T>(T /*element*/) {
    // The other results have, or subtract, a logarithm of the sum in float32.
    return problem.epilogue == RowEpilogue::kSoftmax ? kTable<PlainRows<float, T>, T>
                                                     : kTable<PlainRows<float, T>>;
  });
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {

TileKernels row_kernels(const RowProblem& problem) {
  return SOFTFUSE_DISPATCH(pick_row_kernels)(problem);
}

}  // namespace softfuse::cpu
#endif
