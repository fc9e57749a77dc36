// One step of a row whose keys come tile by tile.
#if defined(SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#undef SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#else
#define SOFTFUSE_CPU_MATMUL_ONLINE_SOFTMAX_INL_H_
#endif

#include "core/matmul/matmul.h"
#include "cpu/simd/fragment-inl.h"
#include "cpu/simd/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Calls `visit(Weight{})` with the type of the weights that a product takes as they are.
template <class Real, class Visit>
HWY_INLINE void with_weight_for(Engine engine, const Visit& visit) {
  if constexpr (kHasPairs<Real>) {
    if (engine != Engine::kFma) {
      visit(TiesUpBFloat16{});
      return;
    }
  }
  visit(Real{});
}

// Weights in bfloat16 would need less, but their sum goes into a state.
template <class Weight>
using ResultFor = std::conditional_t<std::is_same_v<Weight, TiesUpBFloat16>, Float16, Weight>;

// Makes a fragment's weights from its scores and their `max`, and returns the rescale factor of the
// row's accumulator. They and their sum are exact enough for a `Result`.
template <class Result, class Real, class T, class Weight, class Fetch, class ScoreOf = Unchanged>
HWY_INLINE Real exponentiate(const MatmulSource& problem, const SourceRow<Real>& row,
                             const Fragment& fragment, const T* scores, Real max,
                             RunningState<Real>& running, Weight* weights, Fetch prefetcher,
                             const ScoreOf& score_of = {}) {
  // With nothing to rescale yet, a short row is spared an exp and a pass over its accumulator.
  if (running.sum == 0 && !running.covers(max)) running.reference = max;
  const Real rescale = running.update_max(max);
  const State<Real> tile = reduce_chunk<Result>(scores, fragment.count(), running.reference,
                                                weights, prefetcher, score_of);
  running.add(total(tile.sum));
  if (std::isnan(total(tile.sum))) running.max = max_or_nan(running.max, tile.max);
  if (problem.dropout.active) {
    drop_unscaled(problem.dropout_of(row.index), fragment,
                  reinterpret_cast<Bits<Weight>*>(weights));
  }
  return rescale;
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
