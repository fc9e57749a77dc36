// The steps that top-k and sampling share.
#include "cuda/topk/steps.cuh"

namespace softfuse::cuda {

template void run_on_chunks(const Queue&, const SummaryStep&);
template void run_on_rows(const Queue&, const HeadStep&);

}  // namespace softfuse::cuda
