// The launchers of the row kernels, one for each value of Kernel.
#pragma once

#include <cstddef>

#include "core/problems.h"
#include "cuda/backend.h"
#include "cuda/softmax/column_plan.h"
#include "cuda/softmax/transposed_plan.h"

namespace softfuse::cuda {

struct RowLaunch {
  const RowProblem& problem;
  const Plan& plan;
  const Queue& queue;
  std::byte* workspace;
};

void launch_short(const RowLaunch& call);
void launch_block(const RowLaunch& call);
void launch_streamed(const RowLaunch& call);
void launch_strided(const RowLaunch& call);
void launch_transposed(const RowLaunch& call, const TransposedPlan& plan);
void launch_column_states(const RowLaunch& call, const ColumnPlan& plan);
// False, with nothing written, if the device cannot hold a whole row's blocks at once.
bool try_launch_cooperative(const RowLaunch& call);

// Chunks in memory: `per_row` states for one row after another.
template <class Real>
struct Chunks {
  State<Real>* states;
  int64_t per_row;
};

// Merges the chunks at the start of the workspace until each row has at most `at_most`. If the
// problem is a reduction, the last level writes its result.
template <class Real>
Chunks<Real> merge_chunks(const RowLaunch& call, int64_t per_row, int at_most);

enum class Stage : std::uint8_t { kWhole, kChunks, kNormalise };

// For a kernel of tiles, which reads a row again if that has several chunks. `run(stage, states)`
// launches it.
template <class Real, class Run>
void run_stages(const RowLaunch& call, int64_t chunks, const Run& run) {
  if (call.problem.state_given()) {
    run(Stage::kNormalise, nullptr);
  } else if (chunks == 1) {
    run(Stage::kWhole, nullptr);
  } else {
    run(Stage::kChunks, reinterpret_cast<State<Real>*>(call.workspace));
    const Chunks<Real> merged = merge_chunks<Real>(call, chunks, 1);
    if (!call.problem.reduces()) run(Stage::kNormalise, merged.states);
  }
}

namespace sm90 {
void launch_transposed(const RowLaunch& call, const TransposedPlan& plan);
void launch_cluster(const RowLaunch& call);
// On the current device; 1 if this build has no code for Hopper.
int largest_cluster();
}  // namespace sm90

}  // namespace softfuse::cuda
