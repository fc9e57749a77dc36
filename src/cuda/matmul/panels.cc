// softmax_matmul for a very wide v. Its product takes so long that weighing each tile again for
// each panel of columns costs more than a pass that writes some rows' probabilities to scratch
// memory.
#include "cuda/blas.h"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {
namespace {

// Some rows of some matrices.
struct Panel {
  Span matrices;
  Span rows;
};

EvenStack cut(const Stack& stack, const Panel& panel, Span rows) {
  const int64_t step = stack.strides.step[0];
  return {stack.first.moved(panel.matrices.first * step).cut(rows, {0, stack.first.columns}), step};
}

Matrix as_rows(const EvenStack& stack) {
  Matrix matrix = stack.first.as_matrix();
  matrix.strides = {{stack.first.row_step, stack.step}};
  return matrix;
}

EvenStack probabilities_in(std::byte* memory, const MatmulProblem& problem, const PanelPlan& plan,
                           const Panel& panel) {
  return {{memory, problem.x.dtype, panel.rows.size(), problem.length(), plan.pitch, 1},
          panel.rows.size() * plan.pitch};
}

// The row operations that fill a panel: its states first, if those are wanted.
template <class Visit>
void for_each_pass(const MatmulProblem& problem, const Panel& panel, const EvenStack& probabilities,
                   const Visit& visit) {
  RowProblem rows;
  rows.narrow_scorer = problem.narrow_scorer;
  rows.wide_scorer = problem.wide_scorer;
  rows.entries = problem.entries;
  rows.rows = {.rank = panel.matrices.size() > 1 ? 2 : 1,
               .count = panel.rows.size() * panel.matrices.size(),
               .size = {panel.rows.size(), panel.matrices.size()}};
  rows.rows.find_inverses();
  rows.x = as_rows(cut(problem.a, panel, panel.rows));
  rows.x.end = problem.x.end;
  if (problem.state.present()) {
    RowProblem states = rows;
    states.sink = Sink::kState;
    states.state = problem.state;
    for (Operand* half : {&states.state.max, &states.state.sum}) {
      half->data +=
          (panel.matrices.first * problem.height() + panel.rows.first) * size_of(half->dtype);
      half->strides = {{1, problem.height()}};
    }
    visit(states);
  }
  rows.out = as_rows(probabilities);
  visit(rows);
}

template <class Visit>
void for_each_panel(const MatmulProblem& problem, const PanelPlan& plan, const Visit& visit) {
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
  std::size_t rest = kBlasWorkspaceBytes;
  for_each_panel(problem, plan, [&](const Panel& panel) {
    for_each_pass(
        problem, panel, probabilities_in(nullptr, problem, plan, panel),
        [&](const RowProblem& pass) { rest = std::max(rest, workspace_size(queue, pass)); });
  });
  return plan.bytes + rest;
}

void launch_panels(const Queue& queue, const MatmulProblem& problem, const PanelPlan& plan,
                   std::byte* workspace) {
  std::byte* rest = workspace + plan.bytes;
  for_each_panel(problem, plan, [&](const Panel& panel) {
    const EvenStack probabilities = probabilities_in(workspace, problem, plan, panel);
    for_each_pass(problem, panel, probabilities,
                  [&](const RowProblem& pass) { run(queue, pass, rest); });
    multiply(queue, probabilities, cut(problem.v, panel, {0, problem.length()}),
             cut(problem.out, panel, panel.rows), static_cast<int>(panel.matrices.size()), rest);
  });
}

}  // namespace softfuse::cuda
