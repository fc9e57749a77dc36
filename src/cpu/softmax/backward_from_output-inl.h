// The plain form of GradientProblem, for softmax and log_softmax from their result. It rounds like
// the general one, but works on the arrays where they lie.
#if defined(SOFTFUSE_CPU_SOFTMAX_BACKWARD_FROM_OUTPUT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SOFTMAX_BACKWARD_FROM_OUTPUT_INL_H_
#undef SOFTFUSE_CPU_SOFTMAX_BACKWARD_FROM_OUTPUT_INL_H_
#else
#define SOFTFUSE_CPU_SOFTMAX_BACKWARD_FROM_OUTPUT_INL_H_
#endif

#include "core/softmax/gradient.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// What the entries at one place of the result and of its upstream add to their row's sum, and their
// gradient.
template <bool kLogs>
struct OutputEntries {
  Vector<float> result;
  Vector<float> upstream;

  // Nothing flows back from a result that is the problem's `constant`.
  template <class T, class... Lanes>
  static HWY_INLINE OutputEntries read(const T* results, const T* upstream, float constant,
                                       Lanes... lanes) {
    const Vector<float> result = load<float>(results, lanes...);
    return {result,
            hn::IfThenZeroElse(hn::Eq(result, splat(constant)), load<float>(upstream, lanes...))};
  }

  [[nodiscard]] HWY_INLINE Vector<float> term() const {
    return kLogs ? upstream : hn::Mul(result, upstream);
  }

  [[nodiscard]] HWY_INLINE Vector<float> gradient(Vector<float> weight, float slope) const {
    const Vector<float> of_score =
        kLogs ? hn::Add(hn::Mul(unbounded_exp<float>(result), weight), upstream)
              : hn::Mul(result, hn::Add(weight, upstream));
    return hn::Mul(of_score, splat(slope));
  }
};

// Whether each row's gradients follow from its own sum alone, with one slope for all, in one type.
inline bool has_plain_outputs(const GradientProblem& problem) {
  return problem.from_output && !problem.wide && !problem.masking.mask.present() &&
         !problem.masking.narrows() && !problem.temperature.present() && !problem.state.present() &&
         !problem.row_upstream.present() && !problem.keeps_anything() &&
         problem.x_gradient.present() && problem.entries.rank == 1 &&
         problem.upstream.dtype == problem.x.dtype && problem.x_gradient.dtype == problem.x.dtype;
}

// Of the entries that a row sees.
class FromOutput {
 public:
  using Row = GradientProblem::Row<float>;

  static bool serves(const GradientProblem& problem) {
    return problem.from_output && !problem.wide && !problem.masking.mask.present() &&
           problem.x_gradient.present() && problem.upstream.dtype == problem.x.dtype &&
           problem.is_contiguous(problem.x) && problem.is_contiguous(problem.upstream) &&
           problem.is_contiguous(problem.x_gradient);
  }

  static HWY_INLINE Totals<double, GradientSums> measure(const GradientProblem& problem,
                                                         const Row& row, Span span) {
    Totals<double, GradientSums> totals{.max = 0};
    with_element<float>(problem.x.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
      const Inputs<T> inputs(problem, row.x_offset + span.first, row.second_offset + span.first);
      if (problem.logs()) {
        totals.sums[GradientSums::kUpstream] = sum<true>(inputs, span.size());
      } else {
        totals.sums[GradientSums::kDot] = sum<false>(inputs, span.size());
      }
    });
    return totals;
  }

  static HWY_INLINE void apply(const GradientProblem& problem, const Row& row, float weight,
                               Span span) {
    with_element<float>(problem.x.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
      with_element<float>(problem.x_gradient.dtype, [&]<class Out>(Out /*element*/) HWY_ATTR {
        Out* gradients =
            reinterpret_cast<Out*>(problem.x_gradient.data) + row.gradient_offset + span.first;
        const Inputs<T> inputs(problem, row.x_offset + span.first, row.second_offset + span.first);
        const float slope = row.scorer.linear_slope();
        problem.logs() ? write<true>(inputs, weight, slope, gradients, span.size())
                       : write<false>(inputs, weight, slope, gradients, span.size());
      });
    });
  }

  // Whole rows of a problem that has_plain_outputs().
  static void solve(const GradientProblem& problem, int64_t first, int64_t last) {
    with_element<float>(problem.x.dtype, [&]<class T>(T /*element*/) HWY_ATTR {
      (problem.logs() ? solve_as<true, T> : solve_as<false, T>)(problem, first, last);
    });
  }

 private:
  static constexpr int kStep = kLanes<float>;

  template <class T>
  struct Inputs {
    const T* results;
    const T* upstream;
    float constant;

    HWY_INLINE Inputs(const GradientProblem& problem, int64_t of_result, int64_t of_upstream)
        : results(reinterpret_cast<const T*>(problem.x.data) + of_result),
          upstream(reinterpret_cast<const T*>(problem.upstream.data) + of_upstream),
          constant(problem.constant_entry<float>()) {}

    template <bool kLogs>
    [[nodiscard]] HWY_INLINE OutputEntries<kLogs> at(int64_t entry, auto... lanes) const {
      return OutputEntries<kLogs>::read(results + entry, upstream + entry, constant, lanes...);
    }
  };

  template <bool kLogs, class T>
  static HWY_INLINE double sum(const Inputs<T> inputs, int64_t count) {
    double total = 0;
    for (int64_t first = 0; first < count; first += Fragment::kSize) {
      const auto size = static_cast<int>(std::min<int64_t>(count - first, Fragment::kSize));
      total += sum_of_vectors<float>(size, [&](int at, auto... lanes) HWY_ATTR {
        return inputs.template at<kLogs>(first + at, lanes...).term();
      });
    }
    return total;
  }

  template <bool kLogs, class T, class Out>
  static HWY_INLINE void write(const Inputs<T> inputs, float weight, float slope, Out* gradients,
                               int64_t count) {
    const auto value = [&](int64_t at, auto... lanes) HWY_ATTR {
      return inputs.template at<kLogs>(at, lanes...).gradient(splat(weight), slope);
    };
    // Later rows are fetched meanwhile, if they follow as they usually do, or memory would idle.
    constexpr int64_t kNearest = 4096;
    const auto ahead = static_cast<std::uintptr_t>(std::max(count * int64_t{sizeof(T)}, kNearest));
    int64_t at = 0;
    for (; at + 2 * kStep <= count; at += 2 * kStep) {
      for (int i = 0; i < 2 * kStep; i += kCacheLine / sizeof(T)) {
        prefetch(reinterpret_cast<std::uintptr_t>(inputs.results + at + i) + ahead);
        prefetch(reinterpret_cast<std::uintptr_t>(inputs.upstream + at + i) + ahead);
      }
      store<float>(value(at), value(at + kStep), gradients + at);
    }
    if (at + kStep <= count) {
      store<float>(value(at), gradients + at);
      at += kStep;
    }
    if (const auto lanes = static_cast<int>(count - at); lanes > 0)
      store<float>(value(at, lanes), gradients + at, lanes);
  }

  // The sums of some short rows come first, or each would wait for its own.
  template <bool kLogs, class T>
  static HWY_NOINLINE void solve_as(const GradientProblem& problem, int64_t first, int64_t last) {
    constexpr int kLargestBatch = 8;
    const int64_t length = problem.length();
    const int64_t batch = std::clamp<int64_t>(Fragment::kSize / (length + 1), 1, kLargestBatch);
    const float slope = problem.narrow_scorer.linear_slope();
    const auto inputs_of = [&](int64_t row) HWY_ATTR {
      return Inputs<T>(problem, problem.x.offset(problem.rows, row),
                       problem.upstream.offset(problem.rows, row));
    };
    for (; first < last; first += batch) {
      const int64_t size = std::min(batch, last - first);
      float weights[kLargestBatch];
      for (int64_t i = 0; i < size; ++i)
        weights[i] = static_cast<float>(-sum<kLogs>(inputs_of(first + i), length));
      for (int64_t i = 0; i < size; ++i) {
        write<kLogs>(inputs_of(first + i), weights[i], slope,
                     problem.x_gradient.at<T>(problem.rows, first + i), length);
      }
    }
  }
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
