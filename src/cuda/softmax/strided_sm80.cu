// Rows along a strided axis, rows in any rarer layout, and float64. A block holds a tile of
// neighbouring rows in registers. Where those rows are adjacent in memory, so are a warp's lanes.
// A row longer than a tile is done online: chunks, their merge, and a second pass.
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/online_softmax.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/softmax/grid.cuh"
#include "cuda/softmax/kernels.h"

namespace softfuse::cuda {
namespace {

// The entries of one thread: `held` of them, at first, first + step, ... in `row`.
struct Share {
  int64_t row;
  int64_t first;
  int step;
  int held;
};

// A thread's entries, of one type in and out and evenly spaced. With kRows = 2, each 32-bit word
// has an entry of two adjacent rows. Rows are unpacked one at a time, which saves a third of the
// registers.
template <class T, int kRows, int kSlots>
class PlainEntries {
 public:
  using Real = float;
  using Scores = ThreadScores<float, kSlots>;
  static constexpr int kWidth = kRows;
  static constexpr bool kIsPlain = true;

  __device__ __forceinline__ PlainEntries(const RowProblem& problem, const Share& share)
      : problem_(problem), share_(share) {
    const Word hidden = bits_of(-kInfinity<float>) * (kWidth == 2 ? 0x10001U : 1U);
    for_each_slot(problem.x, [&](int slot, const Word* entry) {
      words_[slot] = slot < share.held ? *entry : hidden;
    });
  }

  __device__ __forceinline__ Scores scores(int row) const {
    Scores scores;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float values[4 / sizeof(T)];
      Packed<T, 4 / sizeof(T)>{{words_[slot]}}.unpack(values);
      scores.values[slot] = values[row];
    }
    return scores;
  }

  __device__ __forceinline__ void set_results(int row, const Scores& results) {
    constexpr unsigned kReplaceHalf[] = {0x3254, 0x5410};
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const std::uint32_t bits = bits_of(results.values[slot]);
      words_[slot] = kWidth == 1 ? bits : __byte_perm(words_[slot], bits, kReplaceHalf[row]);
    }
  }

  __device__ __forceinline__ void store() const {
    for_each_slot(problem_.out, [&](int slot, Word* entry) {
      if (slot < share_.held) *entry = static_cast<Word>(words_[slot]);
    });
  }

 private:
  using Word = std::conditional_t<kWidth * sizeof(T) == 4, std::uint32_t, std::uint16_t>;

  // In the low half, for a 16-bit type.
  __device__ static std::uint32_t bits_of(float value) {
    const float values[] = {value, 0};
    return Packed<T, 4 / sizeof(T)>::pack(values).words[0];
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_slot(const Matrix& array, const Visit& visit) const {
    T* entry = in_global_memory(array.at<T>(problem_.rows, share_.row)) +
               share_.first * array.entries.step[0];
    const int64_t step = share_.step * array.entries.step[0];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot, entry += step)
      visit(slot, reinterpret_cast<Word*>(entry));
  }

  const RowProblem& problem_;
  Share share_;
  std::uint32_t words_[kSlots];
};

// The same for any types, any strides, and the score options.
template <class Arithmetic>
class GeneralEntries {
 public:
  using Real = Arithmetic;
  using Scores = ThreadScores<Real, kFewSlots>;
  static constexpr int kWidth = 1;
  static constexpr bool kIsPlain = false;

  __device__ __forceinline__ GeneralEntries(const RowProblem& problem, const Share& share)
      : problem_(problem),
        row_(share.row),
        fragment_(problem.entries, share.first, 0, share.held * share.step, share.step) {
    problem.read(problem.row<Real>(row_), fragment_, scores_.values);
  }

  __device__ __forceinline__ Scores scores(int /*row*/) const { return scores_; }
  __device__ __forceinline__ void set_results(int /*row*/, const Scores& results) {
    scores_ = results;
  }

  __device__ __forceinline__ void store() {
    if (problem_.dropout.active) drop();
    fragment_.store(problem_.out, problem_.out.offset(problem_.rows, row_), scores_.values);
  }

 private:
  __device__ __forceinline__ void drop() {
    const RowDropout dropout = problem_.dropout_of(row_);
    unsigned dropped = 0;
#pragma unroll 1
    for (int slot = 0; slot < kFewSlots; ++slot)
      dropped |= (dropout.drops(fragment_.entry(slot)) ? 1U : 0U) << slot;
#pragma unroll
    for (int slot = 0; slot < kFewSlots; ++slot) {
      scores_.values[slot] *=
          (dropped >> slot & 1U) != 0 ? 0 : static_cast<Real>(problem_.dropout.scale);
    }
  }

  const RowProblem& problem_;
  int64_t row_;
  GlobalFragment<kFewSlots, 1> fragment_;
  Scores scores_;
};

// `states` receives the chunks, or holds the state of each row to normalise by.
template <class Entries, class Real = typename Entries::Real>
__global__ __maxnreg__(96) void strided_rows_kernel(int64_t first_block,
                                                    const __grid_constant__ RowProblem problem,
                                                    const __grid_constant__ StridedPlan plan,
                                                    Stage stage, State<Real>* states) {
  constexpr int kWidth = Entries::kWidth;
  constexpr int kSlots = Entries::Scores::kSize;
  const int64_t block = first_block + blockIdx.x;
  const int64_t chunk = plan.chunks == 1 ? 0 : block / plan.row_tiles;
  const int column = static_cast<int>(threadIdx.x) & (plan.columns - 1);
  const int part = static_cast<int>(threadIdx.x) >> (__ffs(plan.columns) - 1);
  const int64_t row = ((block - chunk * plan.row_tiles) * plan.columns + column) * kWidth;
  const bool has_row = row < problem.rows.count;

  const int64_t start = chunk * plan.parts * kSlots;
  const int length = static_cast<int>(min(problem.length() - start, int64_t{plan.parts} * kSlots));
  const Share share{.row = has_row ? row : 0,
                    .first = start + part,
                    .step = plan.parts,
                    .held = has_row ? ceil_div(length - part, plan.parts) : 0};

  const bool masked = !Entries::kIsPlain && problem.masking.given;
  Entries entries(problem, share);

#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int64_t own_row = share.row + i;
    auto scores = entries.scores(i);
    if (problem.left_out.present()) {
      const int own = problem.left_out_among(own_row, start, length) - part;
      scores.hide_unless([&](int slot) { return slot * plan.parts != own; });
    }
    if (stage == Stage::kNormalise) {
      const State<Real> state =
          problem.state_given() ? problem.state.read<Real>(problem.rows, own_row) : states[own_row];
      scores.normalise(settled(state, masked), problem.logs());
    } else {
      const State<Real> state =
          scores.solve(ColumnScope<Real>(plan.columns),
                       stage == Stage::kChunks ? RowEpilogue::kState : problem.epilogue, masked);
      const bool leads = has_row && part == 0;
      if (leads && stage == Stage::kChunks) {
        states[own_row * plan.chunks + chunk] = state;
      } else if (leads && problem.reduces()) {
        problem.write_result(own_row, state);
      }
    }
    entries.set_results(i, scores);
  }
  if (stage != Stage::kChunks && !problem.reduces()) entries.store();
}

template <class Entries>
void launch_stages(const RowLaunch& call) {
  using Real = typename Entries::Real;
  const StridedPlan& plan = call.plan.strided;
  run_stages<Real>(call, plan.chunks, [&](Stage stage, State<Real>* states) {
    launch(strided_rows_kernel<Entries>, call.queue, grid_of(call.plan), call.problem, plan, stage,
           states);
  });
}

template <class T, int kRows>
void launch_plain(const RowLaunch& call) {
  if (call.plan.strided.slots == kFewSlots) {
    launch_stages<PlainEntries<T, kRows, kFewSlots>>(call);
  } else {
    launch_stages<PlainEntries<T, kRows, kManySlots>>(call);
  }
}

}  // namespace

void launch_strided(const RowLaunch& call) {
  if (call.problem.wide) {
    launch_stages<GeneralEntries<double>>(call);
  } else if (!call.plan.plain) {
    launch_stages<GeneralEntries<float>>(call);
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
