// The plain form of GradientProblem for top-k. The general one asks of each entry whether it was
// chosen; this one treats all as unchosen, and then visits the k that were.
#if defined(SOFTFUSE_CPU_TOPK_BACKWARD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_TOPK_BACKWARD_INL_H_
#undef SOFTFUSE_CPU_TOPK_BACKWARD_INL_H_
#else
#define SOFTFUSE_CPU_TOPK_BACKWARD_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "cpu/loss/gradient-inl.h"
#include "cpu/merge_tree.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

class ChosenGradients {
 public:
  static bool serves(const GradientProblem& problem) {
    return problem.chosen.active && problem.chosen.k > 0 && problem.chosen.k <= Fragment::kSize &&
           !problem.wide && !problem.has_score_options() && !problem.keeps_anything() &&
           !problem.state.present() && has_rows_in_place(problem);
  }

  // Returns false, with nothing written, for a row that has a score which is not finite.
  template <class T, class Out>
  static HWY_INLINE bool solve(const GradientProblem& problem, int64_t row, const T* scores,
                               Out* gradients) {
    const Chosen& chosen = problem.chosen;
    const auto k = static_cast<int>(chosen.k);
    const auto length = static_cast<int>(problem.length());
    const double* best = chosen.scores + row * k;
    if (!std::all_of(best, best + k, [](double score) { return std::isfinite(score); }))
      return false;

    alignas(kCacheLine) double weights[Fragment::kSize];
    NoPrefetcher none;
    const double max = *std::max_element(best, best + k);
    const State<double> own = reduce_chunk<double>(best, k, max, weights, none);
    const State<double> whole = chosen.renormalize ? own : state_of(scores, length);
    if (whole.max != max) return false;  // These are not the row's best entries.
    const double inverse_sum = 1 / total(whole.sum);

    const int64_t offset = problem.upstream.offset(problem.rows, row);
    double upstream[Fragment::kSize];
    double dot = 0;
    for (int i = 0; i < k; ++i) {
      upstream[i] = problem.upstream.number_at(offset + i * problem.upstream.entries.step[0]);
      dot += upstream[i] * (problem.logs() ? 1 : weights[i] * inverse_sum);
    }

    if (chosen.renormalize) {
      std::fill_n(gradients, length, Out{});
    } else {
      const Coefficients<float> with{.max = static_cast<float>(max),
                                     .inverse_sum = static_cast<float>(inverse_sum),
                                     .weight = static_cast<float>(-dot)};
      apply_proportionally(scores, gradients, length, with, -1);
    }
    for (int i = 0; i < k; ++i) {
      const double probability = weights[i] * inverse_sum;
      const double gradient =
          problem.logs() ? upstream[i] - probability * dot : probability * (upstream[i] - dot);
      store<float>(splat(static_cast<float>(gradient)),
                   gradients + chosen.index(problem.rows, row, i), 1);
    }
    return true;
  }

 private:
  template <class T>
  static HWY_INLINE State<double> state_of(const T* scores, int length) {
    return merge_in_order(0, ceil_div(length, kRowChunk), [&](int64_t chunk) HWY_ATTR {
      const T* first = scores + chunk * kRowChunk;
      const auto count = static_cast<int>(std::min<int64_t>(scores + length - first, kRowChunk));
      const auto next = reinterpret_cast<std::uintptr_t>(first) + kRowChunk * sizeof(T);
      Prefetcher prefetcher(next, next);
      alignas(kCacheLine) float unused[kRowChunk];
      return in_double(
          reduce_chunk<float>(first, count, max_of<float>(first, count), unused, prefetcher));
    });
  }
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
