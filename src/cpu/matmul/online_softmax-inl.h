// One step of a row whose keys come tile by tile.
#if defined(SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#undef SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#else
#define SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#endif

#include "core/matmul/matmul.h"
#include "cpu/simd/run-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Makes a run's weights, and returns the decay of the row's accumulator. Meanwhile, the memory from
// `ahead` is fetched.
template <class Real>
HWY_INLINE Real weigh(const MatmulSource& problem, const SourceRow<Real>& row, const Run& run,
                      const Real* scores, RunningState<Real>& running, Real* weights,
                      std::uintptr_t ahead) {
  const Real decay = running.admit(run.max(scores));
  Prefetcher prefetcher(ahead, ahead);
  const State<Real> tile =
      reduce_leaf<Real>(scores, run.count(), running.reference, weights, prefetcher);
  running.add(total(tile.sum));
  if (std::isnan(total(tile.sum))) running.max = max_or_nan(running.max, tile.max);
  if (problem.dropout.active) drop_unscaled(problem.dropout_of(row.index), run, weights);
  return decay;
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
