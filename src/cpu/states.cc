// merge_states and state_logsumexp.
#include "cpu/backend.h"
#include "cpu/parallel.h"

namespace softfuse::cpu {

void run(const MergeProblem& problem, int threads) {
  constexpr int kElementsPerMerge = 32;  // What one merge costs, in softmax's elements.
  parallel_for(problem.rows.count, useful_threads(threads, problem.rows.count * kElementsPerMerge),
               [&](int64_t first, int64_t last, int /*thread*/) {
                 for (int64_t row = first; row < last; ++row) problem.solve(row);
               });
}

}  // namespace softfuse::cpu
