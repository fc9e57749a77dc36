// Rows along a strided axis, rows in any rarer layout, and float64. A block holds a tile of
// neighbouring rows in registers. Where those rows are adjacent in memory, so are a warp's lanes.
// A row longer than a tile is done online: leaves, their merge, and a second pass.
#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/scopes.cuh"
#include "cuda/primitives/vectors.cuh"
#include "cuda/rows/kernels.h"

namespace softfuse::cuda {
namespace {

// The entries of one thread: `held` of them, at first, first + step, ... in `row`.
struct Share {
  int64_t row;
  int64_t first;
  int step;
  int held;
};

// One type in and out, evenly spaced entries, and kRows adjacent rows per access.
template <class T, int kRows, int kSlots>
struct PlainAccess {
  using Real = float;
  using Scores = Fragment<float, kSlots>;
  static constexpr int kWidth = kRows;

  __device__ __forceinline__ static void load(const RowProblem& problem, const Share& share,
                                              Scores (&scores)[kWidth]) {
    // Every load is issued before the first is converted.
    using Word = std::conditional_t<kWidth == 1, T, Packed<T, 2>>;
    Word words[kSlots];
    const float hidden[] = {-kInfinity<float>, -kInfinity<float>};
    for_each_slot(problem, problem.x, problem.x_entries, share, [&](int slot, const T* entry) {
      store_aligned<kWidth>(reinterpret_cast<T*>(&words[slot]), hidden);
      if (slot < share.held) words[slot] = *reinterpret_cast<const Word*>(entry);
    });
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float values[kWidth];
      load_aligned<kWidth>(reinterpret_cast<const T*>(&words[slot]), values);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) scores[i].values[slot] = values[i];
    }
  }

  __device__ __forceinline__ static void store(const RowProblem& problem, const Share& share,
                                               const Scores (&scores)[kWidth]) {
    for_each_slot(problem, problem.out, problem.out_entries, share, [&](int slot, T* entry) {
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = scores[i].values[slot];
      if (slot < share.held) store_aligned<kWidth>(entry, values);
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ static void for_each_slot(const RowProblem& problem,
                                                       const Operand& array, const Strides& entries,
                                                       const Share& share, const Visit& visit) {
    T* entry =
        in_global_memory(array.at<T>(problem.rows, share.row)) + share.first * entries.step[0];
    const int64_t step = share.step * entries.step[0];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot, entry += step) visit(slot, entry);
  }
};

// Any types, any strides, and the score options.
template <class Arithmetic>
struct GeneralAccess {
  using Real = Arithmetic;
  static constexpr int kSlots = kFewSlots;
  using Scores = Fragment<Real, kSlots>;
  static constexpr int kWidth = 1;

  __device__ __forceinline__ static void load(const RowProblem& problem, const Share& share,
                                              Scores (&scores)[1]) {
    for_each_entry(problem, problem.x, problem.x_entries, share, [&](int slot, const auto* entry) {
      scores[0].values[slot] = slot < share.held ? widen(*entry) : -kInfinity<Real>;
    });
    if (problem.has_score_options()) {
      problem.scorer<Real>(share.row).apply(scores[0].values, kSlots);
      scores[0].hide_unless([&](int slot) { return slot < share.held; });
    }
  }

  __device__ __forceinline__ static void store(const RowProblem& problem, const Share& share,
                                               Scores (&scores)[1]) {
    for_each_entry(problem, problem.out, problem.out_entries, share,
                   [&]<class T>(int slot, T* entry) {
                     if (slot < share.held) *entry = narrow<T>(scores[0].values[slot]);
                   });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ static void for_each_entry(const RowProblem& problem,
                                                        const Operand& array,
                                                        const Strides& entries, const Share& share,
                                                        const Visit& visit) {
    const int64_t row_offset = offset_of(problem.rows, array.strides, share.row);
    int64_t offsets[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      offsets[slot] =
          row_offset + offset_of(problem.entries, entries, share.first + slot * share.step);
    }
    visit_dtype<Real>(array.dtype, [&](auto element) {
      auto* data = in_global_memory(reinterpret_cast<decltype(element)*>(array.data));
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) visit(slot, data + offsets[slot]);
    });
  }
};

enum class Pass : std::uint8_t { kWhole, kLeaves, kNormalise };

// `states` receives the leaves, or holds the state of each row to normalise by.
template <class Access, class Real = typename Access::Real>
__global__ __launch_bounds__(kMaxStridedThreads) void strided_rows_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ StridedPlan plan, Pass pass, State<Real>* states) {
  constexpr int kWidth = Access::kWidth;
  constexpr int kSlots = Access::Scores::kSize;
  const int64_t block = first_block + blockIdx.x;
  const int64_t leaf = plan.leaves == 1 ? 0 : block / plan.row_tiles;
  const int column = static_cast<int>(threadIdx.x) & (plan.columns - 1);
  const int part = static_cast<int>(threadIdx.x) >> (__ffs(plan.columns) - 1);
  const int64_t row = ((block - leaf * plan.row_tiles) * plan.columns + column) * kWidth;
  const bool has_row = row < problem.rows.count;

  const int64_t start = leaf * plan.parts * kSlots;
  const int length = static_cast<int>(min(problem.length() - start, int64_t{plan.parts} * kSlots));
  const Share share{.row = has_row ? row : 0,
                    .first = start + part,
                    .step = plan.parts,
                    .held = has_row ? ceil_div(length - part, plan.parts) : 0};

  typename Access::Scores scores[kWidth];
  Access::load(problem, share, scores);

#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int64_t own_row = share.row + i;
    if (pass == Pass::kNormalise) {
      scores[i].normalise(
          problem.state_given() ? problem.state.read<Real>(problem.rows, own_row) : states[own_row],
          problem.logs());
      continue;
    }
    const Sink sink = pass == Pass::kLeaves ? Sink::kState : problem.sink;
    const State<Real> state = scores[i].solve(ColumnScope<Real>(plan.columns), sink);
    if (!has_row || part != 0) continue;
    if (pass == Pass::kLeaves) {
      states[own_row * plan.leaves + leaf] = state;
    } else if (problem.reduces()) {
      problem.write_result(own_row, state);
    }
  }
  if (pass != Pass::kLeaves && !problem.reduces()) Access::store(problem, share, scores);
}

template <class Access>
void launch_passes(const RowLaunch& call) {
  using Real = typename Access::Real;
  const StridedPlan& plan = call.plan.strided;
  const auto run = [&](Pass pass, State<Real>* states) {
    launch(strided_rows_kernel<Access>, call.queue, grid_of(call.plan), call.problem, plan, pass,
           states);
  };
  if (call.problem.state_given()) {
    run(Pass::kNormalise, nullptr);
  } else if (plan.leaves == 1) {
    run(Pass::kWhole, nullptr);
  } else {
    run(Pass::kLeaves, reinterpret_cast<State<Real>*>(call.workspace));
    const Leaves<Real> merged = merge_leaves<Real>(call, plan.leaves, 1);
    if (!call.problem.reduces()) run(Pass::kNormalise, merged.states);
  }
}

template <class T, int kRows>
void launch_plain(const RowLaunch& call) {
  if (call.plan.strided.slots == kFewSlots) {
    launch_passes<PlainAccess<T, kRows, kFewSlots>>(call);
  } else {
    launch_passes<PlainAccess<T, kRows, kManySlots>>(call);
  }
}

}  // namespace

void launch_strided(const RowLaunch& call) {
  if (call.problem.wide) {
    launch_passes<GeneralAccess<double>>(call);
  } else if (!call.plan.plain) {
    launch_passes<GeneralAccess<float>>(call);
  } else {
    visit_narrow_dtype(call.problem.x.dtype, [&]<class T>(T /*element*/) {
      if (call.plan.strided.width == 1) {
        launch_plain<T, 1>(call);
      } else {
        launch_plain<T, 4 / sizeof(T)>(call);
      }
    });
  }
}

}  // namespace softfuse::cuda
