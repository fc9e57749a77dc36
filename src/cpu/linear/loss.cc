// The fused linear loss: the epilogues that measure a tile of logits or make its gradient, and the
// steps around them. See LossChunks.
#include <algorithm>
#include <utility>

#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/linear/logits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/loss.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/loss/gradient-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kChunk = LossChunk::kLength;

template <class T>
T* weights_of(const LossChunks& left, int64_t place) {
  return reinterpret_cast<T*>(left.weights.data) + place * left.weights.row_step;
}

HWY_NOINLINE Best best_of(const LinearLossProblem& problem, const SourceRow<float>& row,
                          const Fragment& chunk, const float* logits) {
  alignas(kCacheLine) float keys[kChunk];
  std::copy_n(logits, chunk.count(), keys);
  problem.score<Until::kRanking>(row, chunk, keys);
  Best best;
  best.take(chunk, keys);
  return best;
}

HWY_NOINLINE float weighted_gaps(const Fragment& chunk, const float* scores, float shift) {
  alignas(kCacheLine) float weights[kChunk];
  chunk.exp(scores, shift, weights);
  return sum_over<float>(chunk, [&](int i) { return weighted(weights[i], shift - scores[i]); });
}

// Turns a row's logits into scores, and takes its target's out of them.
HWY_INLINE void prepare(const LinearLossProblem& problem, int64_t place, const Fragment& chunk,
                        float* logits) {
  const int64_t first = chunk.entry(0);
  if (problem.bests != nullptr || problem.has_score_options()) {
    const SourceRow<float> row = problem.targets.row_at<float>(problem, place);
    if (problem.bests != nullptr) {
      problem.bests[place * problem.best_parts + first / kChunk] =
          best_of(problem, row, chunk, logits);
    }
    problem.score(row, chunk, logits);
  }
  if (const int64_t at = problem.left.target_columns[place] - first;
      at >= 0 && at < chunk.count()) {
    problem.left.target_scores[place] = std::exchange(logits[at], -kInfinity<float>);
  }
}

// All maxima of some rows come first, or each row would wait for its own.
HWY_NOINLINE void measure_chunks(const LinearLossProblem& problem, Span rows, const Fragment& chunk,
                                 float* logits, int64_t pitch) {
  const LossChunks& left = problem.left;
  const int64_t first = chunk.entry(0);
  const int count = chunk.count();
  const auto result = [&](int64_t place) -> LossChunk& {
    return left.chunks[place * left.per_row + first / kChunk];
  };
  float* scores = logits;
  for (int64_t place = rows.first; place < rows.last; ++place, scores += pitch) {
    prepare(problem, place, chunk, scores);
    result(place).max = max_of<float>(scores, count);
  }
  const bool keeps = left.weights.data != nullptr;
  alignas(kCacheLine) TiesUpBFloat16 buffer[kChunk];
  scores = logits;
  for (int64_t place = rows.first; place < rows.last; ++place, scores += pitch) {
    auto* kept = keeps ? weights_of<TiesUpBFloat16>(left, place) + first : nullptr;
    // A short chunk's last pair of vectors would reach into the next row.
    auto* weights = keeps && count == kChunk ? kept : buffer;
    NoPrefetcher none;
    const State<float> state = reduce_chunk<float>(scores, count, result(place).max, weights, none);
    if (keeps && count < kChunk) std::copy_n(buffer, count, kept);
    const float gaps =
        problem.entropy.present() ? weighted_gaps(chunk, scores, shift_for(state.max)) : 0;
    result(place) = {.max = state.max, .sum = state.sum, .gaps = gaps};
  }
}

void measure_tile(const LinearLossProblem& problem, const LinearWorkTile& part, std::byte* memory,
                  int64_t pitch) {
  constexpr int kRowsAtOnce = 8;
  auto* tile = reinterpret_cast<float*>(memory);
  for (int64_t top = part.rows.first; top < part.rows.last;
       top += kRowsAtOnce, tile += kRowsAtOnce * pitch) {
    for (int64_t at = 0; at < part.classes.size(); at += kChunk) {
      const auto count = static_cast<int>(std::min<int64_t>(part.classes.size() - at, kChunk));
      measure_chunks(problem, overlap(part.rows, {top, top + kRowsAtOnce}),
                     Fragment(problem.entries, part.classes.first + at, count), tile + at, pitch);
    }
  }
}

LossTotals totals_of(const LossChunk* chunks, int64_t count) {
  float max = -kInfinity<float>;
  for (int64_t i = 0; i < count; ++i) max = max_or_nan(max, chunks[i].max);
  LossTotals whole{.max = max};
  for (int64_t i = 0; i < count; ++i) {
    Totals<float, LossSums> own{.max = chunks[i].max};
    own.sums[LossSums::kWeight] = chunks[i].sum;
    own.sums[LossSums::kWeightGap] = chunks[i].gaps;
    own.raise_to(max);
    for (const int which : {LossSums::kWeight, LossSums::kWeightGap})
      whole.sums[which] += own.sums[which];
  }
  return whole;
}

void merge_chunks(const LinearLossProblem& problem, int64_t first, int64_t last) {
  const LossChunks& left = problem.left;
  for (int64_t place = first; place < last; ++place) {
    problem.chunks.at(place, 0) = totals_of(left.chunks + place * left.per_row, left.per_row);
  }
}

// The tile takes the place of x.
void differentiate_tile(const LinearGradientProblem& problem, const LinearWorkTile& part,
                        std::byte* memory, int64_t pitch) {
  GradientProblem rest = problem;
  rest.x = {{.data = memory, .dtype = DType::kFloat32}, {{1}}};
  for (int64_t place = part.rows.first; place < part.rows.last; ++place) {
    auto row = rest.reduce_row<float>(place);
    row.x_offset = (place - part.rows.first) * pitch - part.classes.first;
    apply(rest, row, rest.kept<float>(place), part.classes);
  }
}

// Turns the weights that a forward pass kept into the gradient.
void correct(const LinearGradientProblem& problem, int64_t first, int64_t last) {
  constexpr int kAhead = 4096;  // Bytes.
  const LossChunks& left = problem.left;
  for (int64_t place = first; place < last; ++place) {
    const Coefficients<float>& with = problem.kept<float>(place);
    auto* weights = weights_of<BFloat16>(left, place);
    if (with.silent) {
      std::fill_n(weights, problem.length(), BFloat16{});
      continue;
    }
    const float slope = problem.scorer<float>(problem.targets.order.row_at(place)).linear_slope();
    const auto gradient_at = [&](float score) {
      return exp_below(score, with.max) * (with.inverse_sum * with.weight);
    };
    for (int64_t i = 0; i < left.per_row; ++i) {
      const float own = gradient_at(left.chunks[place * left.per_row + i].max) * slope;
      const auto factor = splat(std::isnan(own) ? kNaN<float> : own);  // For TiesUpBFloat16.
      BFloat16* chunk = weights + i * kChunk;
      for (int at = 0; at < kChunk * int{sizeof(BFloat16)}; at += kCacheLine) {
        prefetch(reinterpret_cast<std::uintptr_t>(chunk) + kAhead + at);
      }
      transform<float>(chunk, reinterpret_cast<TiesUpBFloat16*>(chunk),
                       static_cast<int>(std::min<int64_t>(problem.length() - i * kChunk, kChunk)),
                       [=](Vector<float> weight) HWY_ATTR { return hn::Mul(weight, factor); });
    }
    if (with.target < 0) continue;
    const float score = left.target_scores[place];
    store<float>(splat(with.at_target(score, gradient_at(score)) * slope), weights + with.target,
                 1);
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

template <class Problem>
void for_live_rows(void (*step)(const Problem&, int64_t first, int64_t last), int threads,
                   const Problem& problem, int64_t row_cost) {
  const int64_t rows = problem.logits.live.among(problem.rows.count);
  parallel_for(rows, useful_threads(threads, rows * row_cost),
               [&](int64_t first, int64_t last, int /*thread*/) { step(problem, first, last); });
}

template <class Problem>
void pour_live_rows(void (*epilogue)(const Problem&, const LinearWorkTile&, std::byte*, int64_t),
                    int threads, const Problem& problem, const MatrixView& out,
                    std::byte* workspace) {
  const Logits live = problem.logits.live_part();
  if (live.height() > 0)
    LogitTile(problem).for_part(live).pour_all(epilogue, threads, problem, out, workspace);
}

}  // namespace

// What is left out needs slopes or more sums, or in float16 a stretch.
bool fuses_loss(const ScoreSource& source, const Targets& targets, const Logits& logits) {
  return logits.x.dtype == DType::kBFloat16 && logits.weight.dtype == DType::kBFloat16 &&
         targets.index.present() && targets.per_row == 1 && targets.smoothing == 0 &&
         !source.wide_scores && !source.masking.given && !source.narrow_scorer.caps() &&
         source.length() <= kLongestChunk;
}

Tiling tiling(int /*threads*/, const LinearLossProblem& problem) { return tiling_of(problem); }
Tiling tiling(int /*threads*/, const LinearGradientProblem& problem) { return tiling_of(problem); }

std::size_t workspace_size(int threads, const LinearLossProblem& problem) {
  return LogitTile(problem).workspace_size(threads, 0);
}

std::size_t workspace_size(int threads, const LinearGradientProblem& problem) {
  return problem.left.weights.data != nullptr ? 0 : LogitTile(problem).workspace_size(threads, 0);
}

void run(int threads, const LinearLossProblem& problem, std::byte* workspace) {
  constexpr int kChunkCost = 16;  // In entries.
  const Targets& targets = problem.targets;
  for (int64_t place = 0; place < problem.rows.count; ++place) {
    problem.left.target_columns[place] =
        static_cast<int>(targets.of(problem, targets.order.row_at(place)).index);
  }
  pour_live_rows(SOFTFUSE_DISPATCH(measure_tile), threads, problem, problem.left.weights,
                 workspace);
  for_live_rows(SOFTFUSE_DISPATCH(merge_chunks), threads, problem,
                kChunkCost * problem.left.per_row);
}

void run(int threads, const LinearGradientProblem& problem, std::byte* workspace) {
  if (problem.left.weights.data != nullptr) {
    for_live_rows(SOFTFUSE_DISPATCH(correct), threads, problem, problem.length());
  } else {
    pour_live_rows(SOFTFUSE_DISPATCH(differentiate_tile), threads, problem, problem.gradient,
                   workspace);
  }
}

}  // namespace softfuse::cpu
#endif
