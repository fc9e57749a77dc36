// The linear operations and plain products: plans a problem and starts its kernels.
#include <array>

#include "core/linear/loss.h"
#include "cuda/common/blas.h"
#include "cuda/linear/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int64_t kManyUses = 256;

// Each row of a tile then takes two of L2's lines. That costs about a tenth of a product, and more
// than the copy of a small operand that has very many uses.
bool straddles_lines(const MatrixView& factor, int64_t uses) {
  constexpr int64_t kLineBytes = 128;
  constexpr int64_t kVeryManyUses = 8192;
  constexpr int64_t kSmallBytes = 8 << 20;
  const int64_t bytes = size_of(factor.dtype);
  const int64_t pitch = bytes * (factor.is_transposed() ? factor.column_step : factor.row_step);
  return uses >= kVeryManyUses && factor.rows * factor.columns * bytes <= kSmallBytes &&
         pitch >= 8 * kLineBytes && pitch % kLineBytes != 0;
}

template <class Problem>
void launch_planned(const Queue& queue, const Problem& problem) {
  if (const LinearPlan plan = plan_linear(problem, queue.limits()); plan.hopper) {
    if constexpr (kWithHopper) {
      plan.has_floats() ? sm90::launch_floats(queue, problem, plan)
                        : sm90::launch_linear(queue, problem, plan);
    }
  } else {
    launch_linear(queue, problem, plan);
  }
}

template <class Problem>
void launch_loss(const Queue& queue, const Problem& problem) {
  if constexpr (kWithHopper) {
    const LinearPlan plan = plan_linear(problem, queue.limits());
    if (plan.has_any_options) {
      sm90::launch_with_any_options(queue, problem, plan);
    } else {
      sm90::launch_linear(queue, problem, plan);
    }
  }
}

bool routes(const Queue& queue, const LinearTopKProblem& problem) {
  return plan_linear(problem, queue.limits()).epilogue == EpilogueKind::kRouting;
}

bool goes_to_blas(const ProductProblem& problem) {
  return is_library_product(problem) && has_blas();
}

// By the middle-sized of the three matrices, which shrinks with the tiles of logits.
std::size_t blas_workspace_bytes(const ProductProblem& problem) {
  const MatrixView& x = problem.logits.x;
  const int64_t columns = problem.logits.weight.rows;
  std::array entries{x.rows * x.columns, x.rows * columns, x.columns * columns};
  std::ranges::sort(entries);
  return cuda::blas_workspace_bytes(entries[1] * size_of(x.dtype));
}

// cuBLAS is 5 to 40 times slower unless each operand's contiguous lines are whole vectors, however
// far apart they start. So what lies past the last whole one is a product of its own.
std::array<Span, 2> ragged_and_whole(int64_t size, bool is_contiguous) {
  const int64_t whole = is_contiguous ? size / kFragmentSize * kFragmentSize : size;
  return {Span{whole, size}, Span{0, whole}};
}

void multiply_in_blas(const Queue& queue, const ProductProblem& problem, std::byte* workspace) {
  const MatrixView& left = problem.logits.x;
  const MatrixView right = problem.logits.weight.transposed();
  const MatrixView out = as_matrix_view(problem.out, problem.logits);
  for (const Span rows : ragged_and_whole(out.rows, left.is_transposed())) {
    for (const Span columns : ragged_and_whole(out.columns, true)) {
      Blend blend = problem.blend;
      for (const Span terms :
           ragged_and_whole(left.columns, !left.is_transposed() || right.is_transposed())) {
        if (std::min({rows.size(), columns.size(), terms.size()}) == 0) continue;
        multiply(queue, {left.cut(rows, terms), 0}, {right.cut(terms, columns), 0},
                 {out.cut(rows, columns), 0}, 1, {workspace, blas_workspace_bytes(problem)}, blend,
                 problem.in_order);
        blend.adds = true;
      }
    }
  }
}

}  // namespace

// An operand that is not aligned is staged element by element, for every tile that it meets.
bool prefers_copy(const Queue& /*queue*/, const MatrixView& factor, int64_t uses) {
  return uses >= kManyUses && (!is_aligned_either_way(factor) || straddles_lines(factor, uses));
}

// Most forms of Hopper's kernel take only the weight transposed.
bool prefers_rows(const Queue& queue, const MatrixView& x, int64_t uses) {
  return uses >= kManyUses && queue.limits().largest_cluster > 1 && size_of(x.dtype) <= 4;
}

bool reads_transposed_x(const Queue& queue, const LinearProblem& problem) {
  return reads_transposed_x(problem, queue.limits());
}

bool prefers_logits(const Queue& queue, const LinearProblem& problem) {
  return prefers_logits(problem, queue.limits());
}

bool prefers_logits(const Queue& queue, const LinearTopKProblem& problem) {
  return prefers_logits(problem, queue.limits());
}

Tiling tiling(const Queue& queue, const LinearProblem& problem) {
  return plan_linear(problem, queue.limits()).tiling;
}

std::size_t workspace_size(const Queue& /*queue*/, const LinearProblem& /*problem*/) { return 0; }

void run(const Queue& queue, const LinearProblem& problem, std::byte* /*workspace*/) {
  launch_planned(queue, problem);
  if (problem.logits.chunks > 1) launch_correction(queue, problem);
}

Tiling tiling(const Queue& queue, const LinearTopKProblem& problem) {
  return plan_linear(problem, queue.limits()).tiling;
}

std::size_t workspace_size(const Queue& queue, const LinearTopKProblem& problem) {
  if (routes(queue, problem)) return 0;
  return ListLevels(problem, problem.logits.tiling.columns, nullptr).bytes;
}

void run(const Queue& queue, const LinearTopKProblem& problem, std::byte* workspace) {
  if (routes(queue, problem)) {
    if constexpr (kWithHopper)
      sm90::launch_linear(queue, problem, plan_linear(problem, queue.limits()));
    return;
  }
  const ListLevels lists(problem, problem.logits.tiling.columns, workspace);
  launch_planned(queue, ChoiceProblem{problem, lists.levels.front(), lists.states});
  launch_list_merges(queue, problem, lists);
}

Tiling tiling(const Queue& queue, const ProductProblem& problem) {
  // With one slot, no sum is split. The others see to that themselves.
  if (problem.logits.live.present() || goes_to_blas(problem)) return {};
  return plan_linear(problem, queue.limits()).tiling;
}

std::size_t workspace_size(const Queue& queue, const ProductProblem& problem) {
  if (problem.logits.live.present()) {
    return plan_live_product(problem, queue.limits()).most_pieces * sm90::kPieceBytes;
  }
  return goes_to_blas(problem) ? blas_workspace_bytes(problem) : 0;
}

void run(const Queue& queue, const ProductProblem& problem, std::byte* workspace) {
  if (problem.logits.live.present()) {
    if constexpr (kWithHopper) {
      sm90::launch_live_product(queue, problem, plan_live_product(problem, queue.limits()),
                                workspace);
    }
  } else if (goes_to_blas(problem)) {
    multiply_in_blas(queue, problem, workspace);
  } else {
    launch_planned(queue, problem);
  }
}

bool fuses_loss(const Queue& queue, const ScoreSource& source, const Targets& targets,
                const Logits& logits) {
  return fuses_loss(source, targets, logits, queue.limits());
}

Tiling tiling(const Queue& queue, const LinearLossProblem& problem) {
  return plan_linear(problem, queue.limits()).tiling;
}

void run(const Queue& queue, const LinearLossProblem& problem) {
  launch_target_columns(queue, problem);
  launch_loss(queue, problem);
  launch_chunk_merge(queue, problem);
}

Tiling tiling(const Queue& queue, const LinearGradientProblem& problem) {
  return plan_linear(problem, queue.limits()).tiling;
}

void run(const Queue& queue, const LinearGradientProblem& problem) {
  if (problem.left.weights.data != nullptr) {
    launch_gradient_of_weights(queue, problem);
  } else {
    launch_loss(queue, problem);
  }
}

}  // namespace softfuse::cuda
