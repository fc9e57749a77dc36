// A *map* is count() items that do not depend on one another. A backend calls solve<Fragment>(item)
// for each, on any thread; cost() is about how many entries of a softmax take as long as one item.
#pragma once

#include "core/problems.h"
#include "core/totals.h"

namespace softfuse {

// Only named here, so that a change to one family compiles no other again.
struct TopKProblem;
struct Targets;
struct LossProblem;
struct GradientProblem;
struct DivergenceProblem;
struct MatrixView;
struct Tiling;
struct Logits;
struct MatmulSource;
struct MatmulProblem;
struct ScoreGradientProblem;
struct ValueGradientProblem;
struct AttentionProblem;
struct PagedProblem;
struct AttentionGradientProblem;
struct LinearProblem;
struct LinearTopKProblem;
struct ProductProblem;
struct LinearLossProblem;
struct LinearGradientProblem;
struct LinearSampleProblem;

// How a backend likes its maps cut. It does not depend on the thread count, so neither do sums.
struct MapShape {
  int fragment_size;  // Its fragments' kSize.
  int64_t items;      // Enough to keep it busy.
};

}  // namespace softfuse

// Every map, for a backend's explicit instantiations.
// clang-format off
#define SOFTFUSE_FOR_EACH_MAP(X)                                                                \
  X(MergeMap) X(StateGradientMap) X(SumMap) X(LossProblem) X(GradientProblem)                   \
  X(MaskGradientMap) X(ChosenScoresMap) X(RowTermsMap) X(MergeOutputsMap)                       \
  X(OutputGradientMap) X(CopyMap) X(FillMap) X(ScatterMap) X(MergeTotalsMap) X(BestMap)         \
  X(HitMap) X(DivergenceProblem) X(BoundMap<GradientProblem>) X(BoundMap<DivergenceProblem>)    \
  X(StretchMap) X(UpstreamMap) X(OrderMap) X(MoveRowsMap) X(SinkMap) X(VisibleKeysMap)          \
  X(BlockMaskMap) X(InfiniteQueryMap) X(AcceptMap)
// clang-format on
