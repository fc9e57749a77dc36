// The plain form of GradientProblem, for softmax and log_softmax from their result. It rounds like
// the general one, but works on the arrays in place where it can, and in one loop.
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

class FromOutput {
 public:
  using Row = GradientProblem::Row<float>;

  static bool serves(const GradientProblem& problem, const Row& row, const Fragment& fragment) {
    const bool is_visible = fragment.entry(0) >= row.visible.first &&
                            fragment.entry(fragment.count()) <= row.visible.last;
    return problem.from_output && is_visible && !problem.masking.mask.present() &&
           problem.x_gradient.present();
  }

  static HWY_NOINLINE Totals<float, GradientSums> measure(const GradientProblem& problem,
                                                          const Row& row,
                                                          const Fragment& fragment) {
    alignas(kCacheLine) float buffers[3][Fragment::kSize];
    const float* result = fragment.view(problem.x, row.x_offset, buffers[0]);
    const float* upstream = fragment.view(problem.upstream, row.second_offset, buffers[1]);
    const auto constant = problem.constant_entry<float>();
    const bool logs = problem.logs();
    float* terms = buffers[2];
    const int64_t next = fragment.entry(Fragment::kSize);
    const Prefetcher inputs(address_of(problem.x, row.x_offset + next),
                            address_of(problem.upstream, row.second_offset + next));
    for_each_slot(fragment, inputs, [=](int i) HWY_ATTR {
      terms[i] = (logs ? 1 : result[i]) * unless_constant(upstream[i], result[i], constant);
    });
    Totals<float, GradientSums> totals{.max = 0};
    totals.sums[logs ? GradientSums::kUpstream : GradientSums::kDot] = fragment.sum(terms);
    return totals;
  }

  static HWY_NOINLINE void apply(const GradientProblem& problem, const Row& row, float weight,
                                 const Fragment& fragment) {
    alignas(kCacheLine) float buffers[4][Fragment::kSize];
    const float* result = fragment.view(problem.x, row.x_offset, buffers[0]);
    const float* upstream = fragment.view(problem.upstream, row.second_offset, buffers[1]);
    const auto constant = problem.constant_entry<float>();
    const float slope = row.scorer.linear_slope();
    float* in_place = fragment.in_place(problem.x_gradient, row.gradient_offset);
    float* gradients = in_place != nullptr ? in_place : buffers[2];
    const std::uintptr_t next =
        address_of(problem.x_gradient, row.gradient_offset + fragment.entry(Fragment::kSize));
    if (problem.logs()) {
      float* probabilities = buffers[3];
      fragment.exp(result, 0.0F, probabilities);
      for_each_slot(fragment, {next, next}, [=](int i) HWY_ATTR {
        const float from = unless_constant(upstream[i], result[i], constant);
        gradients[i] = (probabilities[i] * weight + from) * slope;
      });
    } else {
      for_each_slot(fragment, {next, next}, [=](int i) HWY_ATTR {
        const float from = unless_constant(upstream[i], result[i], constant);
        gradients[i] = result[i] * (weight + from) * slope;
      });
    }
    if (in_place == nullptr) fragment.store(problem.x_gradient, row.gradient_offset, gradients);
  }

 private:
  template <class Visit>
  static HWY_INLINE void for_each_slot(const Fragment& fragment, Prefetcher prefetcher,
                                       const Visit& visit) {
    constexpr int kBlock = 64;
    int first = 0;
    for (; first + kBlock <= fragment.count(); first += kBlock) {
      prefetcher.advance<kBlock * sizeof(float)>();
      for (int i = 0; i < kBlock; ++i) visit(first + i);
    }
    for (int i = first; i < fragment.count(); ++i) visit(i);
  }

  static HWY_INLINE float unless_constant(float upstream, float result, float constant) {
    return result == constant ? 0 : upstream;
  }
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
