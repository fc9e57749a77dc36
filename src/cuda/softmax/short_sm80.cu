// Rows that one warp can hold. A block copies a tile of whole rows into shared memory, groups of
// lanes solve them there, and the block writes the tile back: however short or misaligned the rows,
// global memory sees only wide, coalesced accesses.
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/online_softmax.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/staging.cuh"
#include "cuda/softmax/grid.cuh"
#include "cuda/softmax/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int kCopySteps = 4;

// See Plan.
enum class Form : std::uint8_t { kPlain, kScaled, kRanged, kGeneral };

// One lane's share of a row: of every `lanes` fragments of kWidth entries, it takes one. It has
// room for kSlots entries, and at least kFilled.
template <int kFragmentLength, int kSlots, int kFilled>
class LaneShare {
 public:
  static constexpr int kWidth = kFragmentLength;
  using Scores = ThreadScores<float, kSlots, (kWidth > 4 ? kWidth : 4)>;

  __device__ LaneShare(int length, const TilePlan& tile)
      : lanes_(kWidth == 1 && kSlots <= kLaneSlots / 2 ? 1 : tile.lanes),
        first_(static_cast<int>(threadIdx.x & (lanes_ - 1)) * kWidth),
        held_(first_ + (tile.slots - kWidth) * lanes_ < length ? tile.slots : tile.slots - kWidth) {
  }

  [[nodiscard]] __device__ LaneScope scope() const { return LaneScope(lanes_); }
  [[nodiscard]] __device__ bool leads() const { return first_ == 0; }
  [[nodiscard]] __device__ int entry(int slot) const {
    return first_ + slot / kWidth * kWidth * lanes_ + slot % kWidth;
  }
  [[nodiscard]] __device__ bool holds(int slot) const {
    return slot < kFilled || slot / kWidth * kWidth < held_;
  }

  // Reads the fragments that `wanted(first entry)` picks.
  template <class T, class Wanted>
  __device__ __forceinline__ Scores load(const T* row, bool aligned, float otherwise,
                                         const Wanted& wanted) const {
    Scores scores;
#pragma unroll
    for (float& value : scores.values) value = otherwise;
    if (aligned) {
      for_each_fragment(row, [&](int slot, const T* fragment) {
        if (wanted(first_ + slot * lanes_)) load_aligned<kWidth>(fragment, scores.values + slot);
      });
    } else {
      for_each_fragment(row, [&](int slot, const T* fragment) {
        if (!wanted(first_ + slot * lanes_)) return;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) scores.values[slot + i] = widen(fragment[i]);
      });
    }
    return scores;
  }

  template <Form kForm, class T>
  __device__ __forceinline__ Scores read(const RowProblem& problem, int64_t index, const T* staged,
                                         bool is_staged) const {
    if constexpr (kForm != Form::kGeneral) {
      Scores scores = load(staged, true, -kInfinity<float>, [](int /*first*/) { return true; });
      if constexpr (kForm != Form::kPlain)
        problem.narrow_scorer.apply_factors(scores.values, kSlots);
      if (kForm == Form::kRanged && problem.masking.narrows()) {
        const Span visible = problem.masking.visible(problem.rows, index, problem.length());
        const unsigned seen = slots_before(visible.last) & ~slots_before(visible.first);
        scores.hide_unless([&](int slot) { return (seen >> slot & 1U) != 0; });
      }
      return scores;
    } else {
      const SourceRow<float> row = problem.row<float>(index);
      return scores(problem, row,
                    is_staged ? staged : reinterpret_cast<const T*>(problem.x.data) + row.x_offset);
    }
  }

  // What is visible of the row, with the score options applied.
  template <class T>
  __device__ __forceinline__ Scores scores(const RowProblem& problem, const SourceRow<float>& row,
                                           const T* source) const {
    const auto begin = static_cast<int>(row.visible.first);
    const auto end = static_cast<int>(row.visible.last);
    Scores scores = load(source, is_aligned<kWidth>(source), 0,
                         [&](int first) { return first + kWidth > begin && first < end; });
    const auto score = [&]<int kCount>(std::integral_constant<int, kCount>, int slot) {
      const int first = first_ + slot * lanes_;
      const GlobalFragment<kCount, kWidth, RowKind::kInGroups> fragment(
          problem.entries, first, begin - first, end - first, kWidth * lanes_);
      problem.score(row, fragment, scores.values + slot);
    };
    score(std::integral_constant<int, std::min(kSlots, +kLaneSlots)>{}, 0);
    if constexpr (kSlots > kLaneSlots)
      score(std::integral_constant<int, kSlots - kLaneSlots>{}, kLaneSlots);
    return scores;
  }

  // Scales the probabilities. Where a lane's fragments are whole draws, it also drops entries;
  // otherwise it returns true, and drop() is left to do.
  __device__ __forceinline__ bool start_dropout(const RowProblem& problem, int64_t row,
                                                Scores& scores) const {
    const auto scale = static_cast<float>(problem.dropout.scale);
    if (kWidth != kDrawsPerBlock || problem.masking.start % kDrawsPerBlock != 0) {
      scores.map([&](float probability) { return probability * scale; });
      return true;
    }
    const RowDropout dropout = problem.dropout_of(row);
#pragma unroll
    for (int slot = 0; slot < kSlots; slot += kDrawsPerBlock) {
      const Draws draws = dropout.block_at(first_ + slot * lanes_);
#pragma unroll
      for (int i = 0; i < kDrawsPerBlock; ++i) {
        scores.values[slot + i] *= draws.is_below(i, dropout.threshold) ? 0 : scale;
      }
    }
    return false;
  }

  // Zeroes the dropped entries of a row of results, which its lanes have stored. Here lanes take
  // the entries of one draw together, whichever lanes held them.
  __device__ void drop(const RowProblem& problem, int64_t row, std::byte* results) const {
    __syncwarp();
    if (results == nullptr) return;
    const RowDropout dropout = problem.dropout_of(row);
    const auto length = static_cast<int>(problem.length());
    const bool is_float = problem.out.dtype == DType::kFloat32;
#pragma unroll 1
    for (int first = first_ / kWidth * kDrawsPerBlock; first < length;
         first += lanes_ * kDrawsPerBlock) {
      dropout.for_each(first, kDrawsPerBlock, [&](int i, bool dropped) {
        if (!dropped || first + i >= length) return;
        if (is_float) {
          reinterpret_cast<std::uint32_t*>(results)[first + i] = 0;
        } else {
          reinterpret_cast<std::uint16_t*>(results)[first + i] = 0;
        }
      });
    }
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, bool aligned, const Scores& scores) const {
    if (aligned) {
      for_each_fragment(row, [&](int slot, T* fragment) {
        store_aligned<kWidth>(fragment, scores.values + slot);
      });
    } else {
      for_each_fragment(row, [&](int slot, T* fragment) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) fragment[i] = narrow<T>(scores.values[slot + i]);
      });
    }
  }

 private:
  // A bit for each slot that has an earlier entry.
  [[nodiscard]] __device__ unsigned slots_before(int64_t entry) const {
    const int ahead = max(static_cast<int>(entry) - first_, 0);
    const int pitch = kWidth * lanes_;
    const int slots = (ahead >> (__ffs(pitch) - 1)) * kWidth + min(ahead & (pitch - 1), kWidth);
    return __funnelshift_lc(~0U, 0, slots);
  }

  template <class T, class Visit>
  __device__ __forceinline__ void for_each_fragment(T* row, const Visit& visit) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; slot += kWidth) {
      if (holds(slot)) visit(slot, row + first_ + slot * lanes_);
    }
  }

  int lanes_;
  int first_;
  int held_;
};

constexpr int registers_for(Form form, int slots) {
  if (form == Form::kGeneral) return 112;
  return slots < kLaneSlots ? 64 : 80;
}

// The entries that the states of a tile's rows leave out, if any.
class LeftOut {
 public:
  // Each thread loads a first one, which arrives with the tile.
  __device__ LeftOut(const RowProblem& problem, int64_t first_row, int rows)
      : problem_(problem),
        first_row_(first_row),
        rows_(rows),
        first_(of(static_cast<int>(threadIdx.x))) {}

  template <class T>
  __device__ __forceinline__ void hide(T* staged, int pitch) const {
    if (!problem_.left_out.present()) return;
    int entry = first_;
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x); row < rows_; entry = of(row)) {
      if (entry >= 0) staged[row * pitch + entry] = narrow<T>(-kInfinity<float>);
      row += static_cast<int>(blockDim.x);
    }
    __syncthreads();
  }

  template <class Share>
  __device__ __forceinline__ void hide(const Share& share, int row,
                                       typename Share::Scores& scores) const {
    if (!problem_.left_out.present()) return;
    scores.hide_unless([&, entry = of(row)](int slot) { return share.entry(slot) != entry; });
  }

 private:
  [[nodiscard]] __device__ int of(int row) const {
    const auto length = static_cast<int>(problem_.length());
    return row < rows_ ? problem_.left_out_among(first_row_ + row, 0, length) : -1;
  }

  const RowProblem& problem_;
  int64_t first_row_;
  int rows_;
  int first_;
};

template <class T, class Share, Form kForm>
__global__ __maxnreg__(registers_for(kForm, Share::Scores::kSize)) void short_rows_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ TilePlan tile) {
  constexpr bool kPlain = kForm != Form::kGeneral;  // In its layout and types, at least.
  const int length = static_cast<int>(problem.length());
  const int64_t first_row = (first_block + blockIdx.x) * tile.rows;
  const int rows = static_cast<int>(min(int64_t{tile.rows}, problem.rows.count - first_row));
  // Only a reduction gives a warp more than a segment.
  constexpr bool kOnlyReduces = Share::Scores::kSize > kLaneSlots;
  const RowEpilogue epilogue = kOnlyReduces ? RowEpilogue::kState : problem.epilogue;
  const bool reduces = kOnlyReduces || problem.reduces();
  const bool staged_in = kPlain || tile.stage_in;
  const bool staged_out = kPlain || tile.stage_out;
  const int warp = warp_index();

  std::byte* in_room = dynamic_shared_memory();
  std::byte* out_room = in_room + tile.out_start;
  const T* x = reinterpret_cast<const T*>(problem.x.data) + first_row * tile.pitch;
  // Calls `visit` with the tile's place in a dense output, as a pointer to the output's type.
  const auto with_out = [&](const auto& visit) {
    const auto typed = [&](auto element) {
      visit(reinterpret_cast<decltype(element)*>(problem.out.data) + first_row * length);
    };
    if constexpr (kPlain) {
      typed(T{});
    } else {
      visit_narrow_dtype(problem.out.dtype, typed);
    }
  };

  await_previous_kernel();
  let_next_kernel_start();
  if (staged_in) {
    const int count = (rows - 1) * tile.pitch + length;
    stage_in<kCopySteps>(in_room, x, count, problem.x.end, warp, warp_count());
  }
  commit_staged();
  const Share share(length, tile);
  const int own_row = first_row_of_thread(tile.lanes, tile.spacing, warp);
  const int rows_per_pass = static_cast<int>(blockDim.x) >> (__ffs(tile.lanes) - 1);
  const LeftOut left_out(problem, first_row, rows);
  await_staged();
  __syncthreads();
  if (staged_in) left_out.hide(staged_at(in_room, x), tile.pitch);

#pragma unroll 1
  for (int pass_row = 0; pass_row < rows; pass_row += rows_per_pass) {
    // Lanes past the last row must still join the shuffles. They work on the unused end of the
    // tile, or on the last row again, and nothing of theirs reaches global memory.
    const int row = pass_row + own_row;
    const int64_t global_row = first_row + min(row, rows - 1);
    auto scores = share.template read<kForm>(problem, global_row,
                                             staged_at(in_room, x) + row * tile.pitch, staged_in);
    if (!staged_in) left_out.hide(share, row, scores);

    const bool masked = kForm != Form::kPlain && problem.masking.given;
    if (!kPlain && !kOnlyReduces && problem.state_given()) {
      scores.normalise(settled(problem.state.read<float>(problem.rows, global_row), masked),
                       problem.logs());
    } else if (const auto state = scores.solve(share.scope(), epilogue, masked); reduces) {
      if (row < rows && share.leads()) problem.write_result(global_row, state);
      continue;
    }

    bool drops = false;
    if constexpr (!kPlain)
      drops = problem.dropout.active && share.start_dropout(problem, global_row, scores);
    std::byte* results = nullptr;
    with_out([&]<class Out>(Out* out) {
      if (!staged_out && row >= rows) return;
      Out* target = staged_out ? staged_at(out_room, out) + row * length
                               : problem.out.at<Out>(problem.rows, global_row);
      share.store(target, kPlain || is_aligned<Share::kWidth>(target), scores);
      results = reinterpret_cast<std::byte*>(target);
    });
    // A row of NaN stays one.
    if (drops)
      share.drop(problem, global_row,
                 row < rows && !std::isnan(scores.values[0]) ? results : nullptr);
  }

  if (reduces || !staged_out) return;
  __syncthreads();
  with_out([&](auto* out) { stage_out<kCopySteps>(out, out_room, rows * length, warp); });
}

template <class T, class Share, Form kForm>
__global__ __maxnreg__(registers_for(kForm, Share::Scores::kSize)) void direct_rows_kernel(
    int64_t first_block, const __grid_constant__ RowProblem problem,
    const __grid_constant__ TilePlan tile) {
  const int length = static_cast<int>(problem.length());
  const int64_t own =
      (first_block + blockIdx.x) * tile.rows + (threadIdx.x >> (__ffs(tile.lanes) - 1));
  const int64_t row = min(own, problem.rows.count - 1);
  const Share share(length, tile);
  const T* x = problem.x.at<T>(problem.rows, row);
  T* out = problem.out.at<T>(problem.rows, row);
  await_previous_kernel();
  let_next_kernel_start();
  auto scores = share.template read<kForm>(problem, row, in_global_memory(x), false);
  LeftOut(problem, row, 1).hide(share, 0, scores);
  const auto state = scores.solve(share.scope(), problem.epilogue, false);
  if (own > row) return;
  if (!problem.reduces()) {
    share.store(in_global_memory(out), true, scores);
  } else if (share.leads()) {
    problem.write_result(row, state);
  }
}

using ShortKernel = void (*)(int64_t, RowProblem, TilePlan);

// The kernel for the first of the rising sizes that holds `slots`. More than kBelow are in use.
template <class T, Form kForm, int kWidth, int kBelow, int kSize, int... kLarger>
ShortKernel smallest_kernel(int slots) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (slots > kSize) return smallest_kernel<T, kForm, kWidth, kSize, kLarger...>(slots);
  }
  // One lane takes all of a row this short, so a size with no gap below it is filled exactly.
  constexpr int kFilled = kSize == kBelow + 1 ? kSize : kBelow;
  return short_rows_kernel<T, LaneShare<kWidth, kSize, kFilled>, kForm>;
}

template <class T, Form kForm, int kSize = 8>
ShortKernel direct_kernel_for(const TilePlan& tile) {
  constexpr int kStep = 8;
  if constexpr (kSize < kReductionSlots) {
    constexpr int kNext = kSize < kLaneSlots ? kSize + kStep : kReductionSlots;
    if (tile.slots > kSize) return direct_kernel_for<T, kForm, kNext>(tile);
  }
  return direct_rows_kernel<T, LaneShare<kVector<T>, kSize, std::min(kSize - kStep, +kLaneSlots)>,
                            kForm>;
}

template <class T, Form kForm>
ShortKernel kernel_for(const TilePlan& tile) {
  if constexpr (kForm == Form::kPlain &&
                sizeof(T) == 4) {  // It waits for memory even with slots to spare.
    return tile.width > 1
               ? smallest_kernel<T, kForm, kVector<T>, 0, 8, 16, 32, kReductionSlots>(tile.slots)
               : smallest_kernel<T, kForm, 1, 0, 1, 2, 3, 7, 16, 24, 32, kReductionSlots>(
                     tile.slots);
  } else if constexpr (kForm == Form::kPlain) {
    return tile.width > 1
               ? smallest_kernel<T, kForm, kVector<T>, 0, 8, 16, 24, 32, kReductionSlots>(
                     tile.slots)
               : smallest_kernel<T, kForm, 1, 0, 1, 2, 3, 5, 7, 12, 16, 20, 24, 32,
                                 kReductionSlots>(tile.slots);
  } else if constexpr (kForm == Form::kRanged) {
    return tile.width > 1 ? smallest_kernel<T, kForm, kVector<T>, 0, 16, 24, 32>(tile.slots)
                          : smallest_kernel<T, kForm, 1, 0, 7, 16, 20, 24, 32>(tile.slots);
  } else {
    return tile.width > 1
               ? smallest_kernel<T, kForm, kVector<T>, 0, 16, 32, kReductionSlots>(tile.slots)
               : smallest_kernel<T, kForm, 1, 0, 16, 32, kReductionSlots>(tile.slots);
  }
}

}  // namespace

void launch_short(const RowLaunch& call) {
  const ShortKernel kernel = visit_narrow_dtype(call.problem.x.dtype, [&]<class T>(T /*element*/) {
    if (call.plan.direct) {
      return (call.plan.plain ? direct_kernel_for<T, Form::kPlain>
                              : direct_kernel_for<T, Form::kScaled>)(call.plan.tile);
    }
    if (call.plan.plain) return kernel_for<T, Form::kPlain>(call.plan.tile);
    return (call.plan.ranged ? kernel_for<T, Form::kRanged>
                             : kernel_for<T, Form::kGeneral>)(call.plan.tile);
  });
  Grid grid = grid_of(call.plan);
  grid.dependent = true;
  launch(kernel, call.queue, grid, call.problem, call.plan.tile);
}

}  // namespace softfuse::cuda
