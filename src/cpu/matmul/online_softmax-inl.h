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

// Makes a fragment's weights from its scores and their `max`, and returns the rescale factor of the
// row's accumulator. Meanwhile, the memory from `ahead` is fetched.
template <class Real, class T, class ScoreOf = Unchanged>
HWY_INLINE Real exponentiate(const MatmulSource& problem, const SourceRow<Real>& row,
                             const Fragment& fragment, const T* scores, Real max,
                             RunningState<Real>& running, Real* weights, std::uintptr_t ahead,
                             const ScoreOf& score_of = {}) {
  const Real rescale = running.update_max(max);
  Prefetcher prefetcher(ahead, ahead);
  const State<Real> tile = reduce_chunk<Real>(scores, fragment.count(), running.reference, weights,
                                              prefetcher, score_of);
  running.add(total(tile.sum));
  if (std::isnan(total(tile.sum))) running.max = max_or_nan(running.max, tile.max);
  if (problem.dropout.active) drop_unscaled(problem.dropout_of(row.index), fragment, weights);
  return rescale;
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
