// One step of a row whose keys come tile by tile.
#if defined(SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#undef SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#else
#define SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#endif

#include "core/matmul/matmul.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Makes a fragment's weights, and returns the rescale factor of the row's accumulator. Meanwhile,
// the memory from `ahead` is fetched.
template <class Real>
HWY_INLINE Real exponentiate(const MatmulSource& problem, const SourceRow<Real>& row,
                             const Fragment& fragment, const Real* scores,
                             RunningState<Real>& running, Real* weights, std::uintptr_t ahead) {
  const Real rescale = running.update_max(fragment.max(scores));
  Prefetcher prefetcher(ahead, ahead);
  const State<Real> tile =
      reduce_chunk<Real>(scores, fragment.count(), running.reference, weights, prefetcher);
  running.add(total(tile.sum));
  if (std::isnan(total(tile.sum))) running.max = max_or_nan(running.max, tile.max);
  if (problem.dropout.active) drop_unscaled(problem.dropout_of(row.index), fragment, weights);
  return rescale;
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
