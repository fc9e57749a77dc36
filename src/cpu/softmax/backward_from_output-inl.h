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
      const Inputs<T> inputs(problem, row, span.first);
      if (problem.logs()) {
        totals.sums[GradientSums::kUpstream] = sum<true>(problem.entries, inputs, span.size());
      } else {
        totals.sums[GradientSums::kDot] = sum<false>(problem.entries, inputs, span.size());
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
        (problem.logs() ? write<true, T, Out>
                        : write<false, T, Out>)({problem, row, span.first}, weight,
                                                row.scorer.linear_slope(), gradients, span.size());
      });
    });
  }

 private:
  static constexpr int kStep = kLanes<float>;
  static constexpr int kAhead = 1024;  // Entries, of a prefetch.

  template <class T>
  struct Inputs {
    const T* results;
    const T* upstream;
    float constant;

    HWY_INLINE Inputs(const GradientProblem& problem, const Row& row, int64_t first)
        : results(reinterpret_cast<const T*>(problem.x.data) + row.x_offset + first),
          upstream(reinterpret_cast<const T*>(problem.upstream.data) + row.second_offset + first),
          constant(problem.constant_entry<float>()) {}

    [[nodiscard]] HWY_INLINE Inputs from(int64_t entry) const {
      Inputs rest = *this;
      rest.results += entry;
      rest.upstream += entry;
      return rest;
    }
  };

  // target[i] = combine(result, upstream), while the prefetcher passes as many of `Fetched`.
  template <class Fetched, class T, class Combine, class Out>
  static HWY_INLINE void write_each(const Inputs<T> inputs, const Combine& combine, Out* target,
                                    int64_t count, Prefetcher& prefetcher) {
    const auto value = [&](int64_t at, auto... lanes) HWY_ATTR {
      const Vector<float> result = load<float>(inputs.results + at, lanes...);
      return combine(result, hn::IfThenZeroElse(hn::Eq(result, splat(inputs.constant)),
                                                load<float>(inputs.upstream + at, lanes...)));
    };
    int64_t at = 0;
    for (; at + 2 * kStep <= count; at += 2 * kStep) {
      prefetcher.advance<2 * kStep * sizeof(Fetched)>();
      store<float>(value(at), value(at + kStep), target + at);
    }
    for (; at < count; at += kStep) {
      const auto lanes = static_cast<int>(std::min<int64_t>(count - at, kStep));
      store<float>(value(at, lanes), target + at, lanes);
    }
  }

  template <class T>
  static std::uintptr_t ahead_of(const T* entry) {
    return reinterpret_cast<std::uintptr_t>(entry) + kAhead * sizeof(T);
  }

  template <bool kLogs, class T>
  static HWY_NOINLINE double sum(const Extent& entries, const Inputs<T> inputs, int64_t count) {
    const auto term = [](Vector<float> result, Vector<float> upstream)
                          HWY_ATTR { return kLogs ? upstream : hn::Mul(result, upstream); };
    Prefetcher prefetcher(ahead_of(inputs.results), ahead_of(inputs.upstream));
    double total = 0;
    for_each_fragment(entries, {0, count}, [&](const Fragment& fragment) HWY_ATTR {
      alignas(kCacheLine) float terms[Fragment::kSize];
      write_each<T>(inputs.from(fragment.entry(0)), term, terms, fragment.count(), prefetcher);
      total += fragment.sum(terms);
    });
    return total;
  }

  template <bool kLogs, class T, class Out>
  static HWY_NOINLINE void write(const Inputs<T> inputs, float weight, float slope, Out* gradients,
                                 int64_t count) {
    const auto gradient = [&](Vector<float> result, Vector<float> upstream) HWY_ATTR {
      const Vector<float> of_score =
          kLogs ? hn::Add(hn::Mul(unbounded_exp<float>(result), splat(weight)), upstream)
                : hn::Mul(result, hn::Add(splat(weight), upstream));
      return hn::Mul(of_score, splat(slope));
    };
    Prefetcher prefetcher(ahead_of(gradients), ahead_of(gradients));
    write_each<Out>(inputs, gradient, gradients, count, prefetcher);
  }
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
