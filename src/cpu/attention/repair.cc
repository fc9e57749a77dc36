#include "cpu/attention/repair.h"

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
auto writing_to(Real* sums) {
  return [sums](int64_t column, double value) { sums[column] = static_cast<Real>(value); };
}

}  // namespace

template <class Real, class Problem>
void repair_result(const Problem& problem, const MatmulItem& item, int64_t row, Span keys,
                   Real* sums) {
  softfuse::repair_result<Real, OneThread>(problem, item, item.rows.first + row, keys,
                                           writing_to(sums));
}

template <class Real>
void repair_query_gradient(const AttentionGradientProblem& problem, const FoldItem& item,
                           int64_t row, Real* sums) {
  softfuse::repair_query_gradient<Real, OneThread>(problem, item, item.rows.first + row,
                                                   writing_to(sums));
}

template void repair_result(const MatmulProblem&, const MatmulItem&, int64_t, Span, float*);
template void repair_result(const MatmulProblem&, const MatmulItem&, int64_t, Span, double*);
template void repair_result(const AttentionProblem&, const MatmulItem&, int64_t, Span, float*);
template void repair_result(const AttentionProblem&, const MatmulItem&, int64_t, Span, double*);
template void repair_query_gradient(const AttentionGradientProblem&, const FoldItem&, int64_t,
                                    float*);
template void repair_query_gradient(const AttentionGradientProblem&, const FoldItem&, int64_t,
                                    double*);

}  // namespace softfuse::cpu
