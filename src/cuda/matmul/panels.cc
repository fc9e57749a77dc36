// softmax_matmul and its gradients for a very wide v. Its product takes so long that exponentiating
// each tile again for each panel of columns costs more than a pass that writes some rows'
// probabilities to scratch memory.
#include "core/array_maps.h"
#include "core/softmax/gradient.h"
#include "cuda/common/blas.h"
#include "cuda/linear/kernels.h"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {
namespace {

// Some rows of some matrices.
struct Panel {
  Span matrices;
  Span rows;
};

EvenBatchedView cut(const BatchedView& batched, const Panel& panel, Span rows) {
  const int64_t step = batched.strides.step[0];
  return {batched.first.moved(panel.matrices.first * step).cut(rows, {0, batched.first.columns}),
          step};
}

Matrix as_rows(const EvenBatchedView& batched) {
  Matrix matrix = batched.first.as_matrix();
  matrix.strides = {{batched.first.row_step, batched.step}};
  return matrix;
}

EvenBatchedView probabilities_in(std::byte* memory, const MatmulSource& problem,
                                 const PanelPlan& plan, const Panel& panel) {
  return {{memory, problem.x.dtype, panel.rows.size(), problem.length(), plan.pitch, 1},
          panel.rows.size() * plan.pitch};
}

// A panel of `a`, as the rows of a problem of their own.
ScoreSource scores_of(const MatmulSource& problem, const Panel& panel) {
  ScoreSource rows;
  rows.narrow_scorer = problem.narrow_scorer;
  rows.wide_scorer = problem.wide_scorer;
  rows.entries = problem.entries;
  rows.rows = {.rank = panel.matrices.size() > 1 ? 2 : 1,
               .count = panel.rows.size() * panel.matrices.size(),
               .size = {panel.rows.size(), panel.matrices.size()}};
  rows.rows.find_inverses();
  rows.x = as_rows(cut(problem.a, panel, panel.rows));
  rows.x.end = problem.x.end;
  return rows;
}

// cuBLAS's float32 products do without the tensor cores.
void multiply_panel(const Queue& queue, const MatmulSource& problem, const Panel& panel,
                    const EvenBatchedView& left, const EvenBatchedView& right,
                    const EvenBatchedView& result, std::span<std::byte> workspace) {
  const auto count = static_cast<int>(panel.matrices.size());
  if (problem.x.dtype != DType::kFloat32) {
    multiply(queue, left, right, result, count, workspace);
  } else if constexpr (kWithHopper) {
    sm90::multiply_floats(queue, left, right, result, count, problem.tf32);
  }
}

Panel whole(const MatmulSource& problem) {
  return {{0, problem.batch.count}, {0, problem.height()}};
}

// With its `end`, for strides that are not negative.
Matrix as_array(const EvenBatchedView& batched, const Panel& panel) {
  const MatrixView& first = batched.first;
  Matrix matrix = as_rows(batched);
  matrix.end = first
                   .moved((panel.matrices.size() - 1) * batched.step +
                          (first.rows - 1) * first.row_step + first.columns)
                   .data;
  return matrix;
}

// The backward pass keeps all probabilities where the gradient of `a` will be.
RowProblem probabilities_for(const ValueGradientProblem& problem) {
  const Panel all = whole(problem);
  RowProblem rows{scores_of(problem, all)};
  rows.out = as_array(cut(problem.a_gradient, all, all.rows), all);
  return rows;
}

// Of a dense copy of an upstream gradient that the products cannot read, such as that of a sum.
int64_t upstream_bytes(const ValueGradientProblem& problem) {
  const BatchedView& upstream = problem.upstream;
  const bool suits = has_aligned_rows(upstream, problem.batch) &&
                     has_separate_aligned_rows(upstream.first) &&
                     (problem.batch.count == 1 || upstream.strides.step[0] != 0);
  return suits ? 0 : problem.rows.count * problem.width() * size_of(problem.x.dtype);
}

BatchedView copy_upstream(const Queue& queue, const ValueGradientProblem& problem,
                          std::byte* memory) {
  const MatrixView& given = problem.upstream.first;
  CopyMap map{.kept = {.rank = 3,
                       .count = problem.rows.count * given.columns,
                       .size = {given.columns, given.rows, problem.batch.count}},
              .source = given.as_matrix(),
              .width = map_shape(queue).fragment_size};
  map.kept.find_inverses();
  map.source.strides = {{given.column_step, given.row_step, problem.upstream.strides.step[0]}};
  const BatchedView dense{{memory, given.dtype, given.rows, given.columns, given.columns, 1},
                          {{given.rows * given.columns}}};
  map.target = dense.first.as_matrix();
  map.target.strides = dense_strides(map.kept);
  run_map(queue, map);
  return dense;
}

// The row operations that fill a panel: its states first, if those are wanted.
template <class Visit>
void for_each_pass(const MatmulProblem& problem, const Panel& panel,
                   const EvenBatchedView& probabilities, const Visit& visit) {
  RowProblem rows{scores_of(problem, panel)};
  if (problem.state.present()) {
    RowProblem states = rows;
    states.epilogue = RowEpilogue::kState;
    states.state = problem.state;
    for (Operand* half : {&states.state.max, &states.state.sum}) {
      half->data +=
          (panel.matrices.first * problem.height() + panel.rows.first) * size_of(half->dtype);
      half->strides = {{1, problem.height()}};
    }
    visit(states);
  }
  rows.out = as_array(probabilities, panel);
  visit(rows);
}

template <class Visit>
void for_each_panel(const MatmulSource& problem, const PanelPlan& plan, const Visit& visit) {
  for (int64_t matrix = 0; matrix < problem.batch.count; matrix += plan.matrices) {
    for (int64_t row = 0; row < problem.height(); row += plan.rows) {
      visit(Panel{overlap({0, problem.batch.count}, {matrix, matrix + plan.matrices}),
                  overlap({0, problem.height()}, {row, row + plan.rows})});
    }
  }
}

}  // namespace

// The probabilities come first. The row operations and the products then take turns with the rest.
std::size_t panel_workspace_size(const Queue& queue, const MatmulProblem& problem,
                                 const PanelPlan& plan) {
  std::size_t rest = blas_workspace_bytes(plan.bytes);
  for_each_panel(problem, plan, [&](const Panel& panel) {
    for_each_pass(
        problem, panel, probabilities_in(nullptr, problem, plan, panel),
        [&](const RowProblem& pass) { rest = std::max(rest, workspace_size(queue, pass)); });
  });
  return plan.bytes + rest;
}

void launch_panels(const Queue& queue, const MatmulProblem& problem, const PanelPlan& plan,
                   std::byte* workspace) {
  const std::span rest(workspace + plan.bytes, blas_workspace_bytes(plan.bytes));
  for_each_panel(problem, plan, [&](const Panel& panel) {
    const EvenBatchedView probabilities = probabilities_in(workspace, problem, plan, panel);
    for_each_pass(problem, panel, probabilities,
                  [&](const RowProblem& pass) { run(queue, pass, rest.data()); });
    multiply_panel(queue, problem, panel, probabilities,
                   cut(problem.v, panel, {0, problem.length()}),
                   cut(problem.out, panel, panel.rows), rest);
  });
}

std::size_t panel_workspace_size(const Queue& queue, const ValueGradientProblem& problem,
                                 const PanelPlan& plan) {
  return plan.bytes + upstream_bytes(problem) +
         std::max(blas_workspace_bytes(plan.bytes),
                  workspace_size(queue, probabilities_for(problem)));
}

void launch_panels(const Queue& queue, const ValueGradientProblem& problem, const PanelPlan& plan,
                   std::byte* workspace) {
  const auto transposed = [](const EvenBatchedView& batched) {
    return EvenBatchedView{batched.first.transposed(), batched.step};
  };
  const int64_t copied = upstream_bytes(problem);
  const BatchedView upstream =
      copied > 0 ? copy_upstream(queue, problem, workspace + plan.bytes) : problem.upstream;
  const std::span rest(workspace + plan.bytes + copied, blas_workspace_bytes(plan.bytes));
  const Panel all = whole(problem);
  const Span keys{0, problem.length()};
  run(queue, probabilities_for(problem), rest.data());
  multiply_panel(queue, problem, all, transposed(cut(problem.a_gradient, all, all.rows)),
                 cut(upstream, all, all.rows), cut(problem.fold.out, all, keys), rest);

  for_each_panel(problem, plan, [&](const Panel& panel) {
    const EvenBatchedView of_probabilities = probabilities_in(workspace, problem, plan, panel);
    multiply_panel(queue, problem, panel, cut(upstream, panel, panel.rows),
                   transposed(cut(problem.v, panel, keys)), of_probabilities, rest);
    GradientProblem rows{scores_of(problem, panel)};
    rows.from_output = true;
    rows.x = rows.x_gradient = as_array(cut(problem.a_gradient, panel, panel.rows), panel);
    rows.upstream = as_array(of_probabilities, panel);
    reduce_rows(queue, rows, Pass::kWhole);
  });
}

}  // namespace softfuse::cuda
