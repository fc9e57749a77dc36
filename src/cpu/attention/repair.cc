#include "cpu/attention/repair.h"

#include "core/attention/pages.h"
#include "core/attention/repair.h"

namespace softfuse::cpu {
namespace {

struct OneThread : ThreadScope {
  static constexpr int kLanes = 1;
  static constexpr int kColumns = 128;

  static int lane() { return 0; }
  static auto from(auto value, int /*lane*/) { return value; }
};

template <class Real>
auto writing_to(Real* acc) {
  return [acc](int64_t column, double value) { acc[column] = static_cast<Real>(value); };
}

}  // namespace

template <class Real, class Problem>
void repair_result(const Problem& problem, const MatmulWorkTile& work_tile, int64_t row, Span keys,
                   Real* acc) {
  softfuse::repair_result<Real, OneThread>(problem, work_tile, work_tile.rows.first + row, keys,
                                           writing_to(acc));
}

template <class Real>
void repair_query_gradient(const AttentionGradientProblem& problem, const FoldWorkTile& work_tile,
                           int64_t row, Real* acc) {
  softfuse::repair_query_gradient<Real, OneThread>(problem, work_tile, work_tile.rows.first + row,
                                                   writing_to(acc));
}

template void repair_result(const MatmulProblem&, const MatmulWorkTile&, int64_t, Span, float*);
template void repair_result(const MatmulProblem&, const MatmulWorkTile&, int64_t, Span, double*);
template void repair_result(const AttentionProblem&, const MatmulWorkTile&, int64_t, Span, float*);
template void repair_result(const AttentionProblem&, const MatmulWorkTile&, int64_t, Span, double*);
template void repair_result(const PagedProblem&, const MatmulWorkTile&, int64_t, Span, float*);
template void repair_result(const PagedProblem&, const MatmulWorkTile&, int64_t, Span, double*);
template void repair_query_gradient(const AttentionGradientProblem&, const FoldWorkTile&, int64_t,
                                    float*);
template void repair_query_gradient(const AttentionGradientProblem&, const FoldWorkTile&, int64_t,
                                    double*);

}  // namespace softfuse::cpu
