// The plain backward passes along a strided axis, with a vector lane for each of some neighbouring
// rows. A row's bits do not depend on which rows those are.
#if defined(SOFTFUSE_CPU_SOFTMAX_BACKWARD_COLUMNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SOFTMAX_BACKWARD_COLUMNS_INL_H_
#undef SOFTFUSE_CPU_SOFTMAX_BACKWARD_COLUMNS_INL_H_
#else
#define SOFTFUSE_CPU_SOFTMAX_BACKWARD_COLUMNS_INL_H_
#endif

#include <algorithm>

#include "cpu/loss/gradient-inl.h"
#include "cpu/softmax/backward_from_output-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

class ColumnGradients {
 public:
  static bool serves(const GradientProblem& problem, Pass pass) {
    constexpr int kFewestRows = 4;
    const auto has_adjacent_rows = [](const Matrix& array) { return array.strides.step[0] == 1; };
    if (problem.chunks.per_row > 1 || problem.rows.size[0] < kFewestRows ||
        problem.is_contiguous(problem.x) || !has_adjacent_rows(problem.x) ||
        !has_adjacent_rows(problem.x_gradient)) {
      return false;
    }
    if (pass == Pass::kWhole)
      return has_plain_outputs(problem) && has_adjacent_rows(problem.upstream);
    return has_plain_gradients(problem) && !problem.targets.order.present() &&
           problem.x.dtype == problem.x_gradient.dtype;
  }

  static void solve(const GradientProblem& problem, int64_t first, int64_t last) {
    with_element<float>(problem.x.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
      auto* of_output = problem.logs() ? from_output<true, T> : from_output<false, T>;
      while (first < last) {
        const int64_t in_axis = problem.rows.size[0] - first % problem.rows.size[0];
        const auto count = static_cast<int>(std::min<int64_t>({last - first, in_axis, kWidth}));
        (problem.from_output ? of_output : from_coefficients<T>)(problem, first, count);
        first += count;
      }
    });
  }

 private:
  static constexpr int kStep = kLanes<float>;
  static constexpr int kWidth = 512;  // Memory serves shorter runs badly.

  // The same entry of neighbouring rows.
  template <class T>
  struct Lines {
    T* first;
    int64_t step;

    Lines(const GradientProblem& problem, const Matrix& array, int64_t row)
        : first(array.at<T>(problem.rows, row)), step(array.entries.step[0]) {}

    // Also fetches a later line, since the hardware does not foresee the jump.
    HWY_INLINE T* at(int64_t entry, int row) const {
      constexpr int kLinesAhead = 4;
      T* own = first + entry * step + row;
      prefetch(reinterpret_cast<std::uintptr_t>(own) + kLinesAhead * step * sizeof(T));
      return own;
    }
  };

  template <bool kLogs, class T>
  static HWY_NOINLINE void from_output(const GradientProblem& problem, int64_t first, int count) {
    constexpr int kChain = 16;  // Entries that are added up in float.
    const Lines<const T> results(problem, problem.x, first);
    const Lines<const T> upstream(problem, problem.upstream, first);
    const Lines<T> gradients(problem, problem.x_gradient, first);
    const auto constant = problem.constant_entry<float>();
    const auto read = [&](int64_t entry, int at, auto... lanes) HWY_ATTR {
      return OutputEntries<kLogs>::read(results.at(entry, at), upstream.at(entry, at), constant,
                                        lanes...);
    };
    alignas(kCacheLine) double totals[kWidth];
    alignas(kCacheLine) float sums[kWidth];
    const int padded = round_up(count, kStep);
    std::fill_n(totals, padded, 0.0);
    for (int64_t done = 0; done < problem.length(); done += kChain) {
      std::fill_n(sums, padded, 0.0F);
      for (int64_t entry = done; entry < std::min(done + kChain, problem.length()); ++entry) {
        across<float>(count, [&](int at, auto... lanes) HWY_ATTR {
          store<float>(hn::Add(load<float>(sums + at), read(entry, at, lanes...).term()),
                       sums + at);
        });
      }
      for (int i = 0; i < padded; ++i) totals[i] += sums[i];
    }
    for (int i = 0; i < padded; ++i) sums[i] = static_cast<float>(-totals[i]);
    const float slope = problem.narrow_scorer.linear_slope();
    for (int64_t entry = 0; entry < problem.length(); ++entry) {
      across<float>(count, [&](int at, auto... lanes) HWY_ATTR {
        store<float>(read(entry, at, lanes...).gradient(load<float>(sums + at), slope),
                     gradients.at(entry, at), lanes...);
      });
    }
  }

  template <class T>
  static HWY_NOINLINE void from_coefficients(const GradientProblem& problem, int64_t first,
                                             int count) {
    const Coefficients<float>* with = &problem.kept<float>(first);
    if (!std::all_of(with, with + count,
                     [](const auto& row) { return row.silent || is_proportional(row); })) {
      for (int i = 0; i < count; ++i) {
        apply_generally(problem, problem.reduce_row<float>(first + i), with[i],
                        {0, problem.length()});
      }
      return;
    }
    const Lines<const T> scores(problem, problem.x, first);
    const Lines<T> gradients(problem, problem.x_gradient, first);
    const auto has_target = [&](int i) { return with[i].target >= 0 && !with[i].silent; };
    alignas(kCacheLine) float maxima[kWidth] = {};
    alignas(kCacheLine) float factors[kWidth] = {};
    alignas(kCacheLine) float silences[kWidth] = {};
    float at_targets[kWidth];  // Read first, since the gradients may take their place.
    for (int i = 0; i < count; ++i) {
      maxima[i] = with[i].max;
      factors[i] = with[i].inverse_sum * with[i].weight;
      silences[i] = with[i].silent ? 1 : 0;
      if (has_target(i)) at_targets[i] = widen(scores.first[with[i].target * scores.step + i]);
    }
    for (int64_t entry = 0; entry < problem.length(); ++entry) {
      across<float>(count, [&](int at, auto... lanes) HWY_ATTR {
        const auto gradient =
            proportional_gradient<T>(load<float>(scores.at(entry, at), lanes...),
                                     load<float>(maxima + at), load<float>(factors + at));
        store<float>(hn::IfThenElseZero(hn::Eq(load<float>(silences + at), splat(0.0F)), gradient),
                     gradients.at(entry, at), lanes...);
      });
    }
    for (int i = 0; i < count; ++i) {
      if (!has_target(i)) continue;
      store<float>(target_gradient(with[i], at_targets[i]),
                   gradients.first + with[i].target * gradients.step + i, 1);
    }
  }
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
