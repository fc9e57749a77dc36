// The steps that draw a token.
#include "core/sample/filtered_draw.h"
#include "cuda/topk/steps.cuh"

namespace softfuse::cuda {

template void run_on_chunks(const Queue&, const ShortDrawStep&);
template void run_on_rows(const Queue&, const PlainDrawStep&);
template void run_on_rows(const Queue&, const DrawStep&);
template void run_on_rows(const Queue&, const TrialStep&);

}  // namespace softfuse::cuda
