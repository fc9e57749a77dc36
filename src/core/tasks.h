// A *task* is count() items that do not depend on one another. A backend calls solve<Run>(item) for
// each, on any thread; cost() is about how many entries of a softmax take as long as one item.
#pragma once

#include "core/problems.h"
#include "core/totals.h"

namespace softfuse {

// Only named here, so that a change to one family compiles no other again.
struct TopKProblem;
struct Targets;
struct LossProblem;
struct GradientProblem;
struct Patch;
struct Tiling;
struct Logits;
struct MatmulSource;
struct MatmulProblem;
struct ScoreGradientProblem;
struct ValueGradientProblem;
struct AttentionProblem;
struct AttentionGradientProblem;
struct LinearProblem;
struct LinearTopKProblem;
struct ProductProblem;
struct LinearLossProblem;
struct LinearGradientProblem;

// How a backend likes its tasks cut. It does not depend on the thread count, so neither do sums.
struct TaskShape {
  int run_size;   // Its runs' kSize.
  int64_t items;  // Enough to keep it busy.
};

}  // namespace softfuse

// Every task, for a backend's explicit instantiations.
// clang-format off
#define SOFTFUSE_FOR_EACH_TASK(X)                                                                 \
  X(MergeTask) X(StateGradientTask) X(SumTask) X(LossProblem) X(GradientProblem)                  \
  X(MaskGradientTask) X(ChosenScoresTask) X(RowTermsTask) X(MergeOutputsTask)                     \
  X(OutputGradientTask) X(CopyTask) X(FillTask) X(ScatterTask) X(MergeTotalsTask) X(BoundTask)    \
  X(StretchTask) X(UpstreamTask) X(SinkTask)
// clang-format on
