// The step that finds what the filters keep, and those that use its cut.
#include "core/sample/correction.h"
#include "core/sample/report.h"
#include "cuda/topk/steps.cuh"

namespace softfuse::cuda {

template void run_on_rows(const Queue&, const CutStep&);
template void run_on_chunks(const Queue&, const FilteredStep&);
template void run_on_rows(const Queue&, const ReportStep&);
template void run_on_rows(const Queue&, const CorrectionStep&);

}  // namespace softfuse::cuda
