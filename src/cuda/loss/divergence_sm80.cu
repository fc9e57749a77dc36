// A divergence of contiguous rows without masks. Finding a chunk's row and finishing it take as
// long as a segment's arithmetic, so a warp takes many chunks, and has a lane do those steps for
// each. Where a row is one chunk, the forward pass finds the states too, and reads memory once.
#include "core/product.h"
#include "cuda/common/launch.cuh"
#include "cuda/loss/kernels.h"
#include "cuda/loss/segment_pair.cuh"

namespace softfuse::cuda {
namespace {

using Row = DivergenceProblem::Row<float>;
using Sums = DivergenceSums;

// Tells the compiler what the launcher has checked, which it forgets at each wait. A plain call is
// a KL of logits as they are.
template <bool kPlain>
__device__ __forceinline__ void assume_checked(const DivergenceProblem& problem) {
  assume_none(problem.masking);
  assume_none(problem.teacher.masking);
  if constexpr (kPlain) {
    __builtin_assume(!problem.mixes);
    __builtin_assume(problem.maxima == nullptr);
    __builtin_assume(problem.teacher.maxima == nullptr);
  }
}

// What lanes tell one another of a chunk. It is the part of a Row that differs between rows.
struct Chunk {
  int64_t x_offset;
  int64_t teacher_offset;
  int64_t gradient_offset;
  int64_t first_max;  // See Distribution::maxima.
  int first_segment;
  bool counts;
  TemperatureScale<float> temperatures[2];
  Normaliser<float> normalisers[2];
  union {
    DivergenceProblem::Coefficients<float> coefficients;
    struct {
      float rests[2];
      float sums[Sums::kCount];
    } found;
  };

  template <Pass kPass>
  __device__ __forceinline__ static Chunk at(const DivergenceProblem& problem, int64_t place,
                                             int first_segment) {
    const Row row = kPass == Pass::kWhole ? problem.unnormalised_row<float>(place)
                                          : problem.reduce_row<float>(place);
    Chunk chunk{row.x_offset,
                row.teacher.x_offset,
                row.gradient_offset,
                row.first_chunk,
                first_segment,
                row.visible.size() > 0,
                {row.scorer.temperature_scale, row.teacher.scorer.temperature_scale},
                {row.normaliser, row.teacher.normaliser}};
    if (kPass == Pass::kApply) chunk.coefficients = problem.from_saved<float>(place);
    return chunk;
  }

  template <bool kPlain>
  [[nodiscard]] __device__ __forceinline__ Row row(const DivergenceProblem& problem) const {
    const auto of = [&](const Distribution& model, int which, int64_t offset) {
      Scorer<float> scorer = model.narrow_scorer;
      scorer.temperature_scale = temperatures[which];
      const SourceRow<float> own{.x_offset = offset,
                                 .visible = {0, counts ? problem.length() : 0},
                                 .scorer = kPlain ? Scorer<float>{} : scorer};
      return Distribution::Row<float>{own, normalisers[which], first_max};
    };
    return {of(problem, 0, x_offset), of(problem.teacher, 1, teacher_offset), 0, gradient_offset};
  }
};

// A group of lanes at work on a chunk.
template <class T, bool kPlain>
class ChunkPass {
 public:
  __device__ __forceinline__ ChunkPass(const DivergenceProblem& problem, const PairPlan& plan,
                                       Chunk& chunk, uint4* room)
      : problem_(problem),
        plan_(plan),
        chunk_(chunk),
        room_(room),
        row_(chunk.row<kPlain>(problem)) {}

  __device__ __forceinline__ void apply() const {
    T* target = reinterpret_cast<T*>(problem_.x_gradient.data) + row_.gradient_offset;
#pragma unroll 1
    for (int turn = 0; turn < plan_.chunk_segments; ++turn) {
      fetch(target, turn).for_each_fragment([&](const auto& fragment) {
        assume_checked<kPlain>(problem_);
        problem_.apply(row_, chunk_.coefficients, fragment);
      });
    }
  }

  // From the last segment back, which the search for the states has left in shared memory.
  template <bool kFindsStates>
  __device__ __forceinline__ void measure(bool reports) {
    T* x = reinterpret_cast<T*>(problem_.x.data) + row_.x_offset;
    int turn = plan_.chunk_segments - 1;
    Pair pair = kFindsStates ? find_states(x, reports) : fetch(x, turn);
    float sums[Sums::kCount][kVector<T>] = {};
#pragma unroll 1
    for (;; pair = fetch(x, turn)) {
      pair.for_each_fragment([&](const auto& fragment) {
        assume_checked<kPlain>(problem_);
        problem_.add_terms(row_, fragment, [&](int which, const auto& term) {
#pragma unroll
          for (int i = 0; i < kVector<T>; ++i) sums[which][i] += term(i);
        });
      });
      if (--turn < 0) break;
    }
    const float of_student = problem_.beta > 0 ? pair.total(sums[Sums::kStudent]) : 0;
    const float of_teacher = problem_.beta < 1 ? pair.total(sums[Sums::kTeacher]) : 0;
    if (!reports) return;
    chunk_.found.sums[Sums::kStudent] = of_student;
    chunk_.found.sums[Sums::kTeacher] = of_teacher;
  }

 private:
  using Pair = SegmentPair<T>;

  [[nodiscard]] __device__ __forceinline__ Pair fetch(T* target_row, int turn) const {
    assume_checked<kPlain>(problem_);
    return {problem_, plan_.vectors, row_, target_row, chunk_.first_segment + turn, room_};
  }

  // Normalises the row, and gives its last segment.
  __device__ __forceinline__ Pair find_states(T* x, bool reports) {
    State<float> states[] = {State<float>::empty(), State<float>::empty()};
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      const Pair pair = fetch(x, turn);
      pair.add_to(states, row_);
      if (turn + 1 < plan_.chunk_segments) continue;
      const auto [student, teacher] = states;
      row_.normaliser = problem_.normaliser_of(student.max, student.sum - 1);
      row_.teacher.normaliser = problem_.normaliser_of(teacher.max, teacher.sum - 1);
      if (reports) {
        chunk_.normalisers[0].max = student.max;
        chunk_.normalisers[1].max = teacher.max;
        chunk_.found.rests[0] = student.sum - 1;
        chunk_.found.rests[1] = teacher.sum - 1;
      }
      return pair;
    }
  }

  const DivergenceProblem& problem_;
  const PairPlan& plan_;
  Chunk& chunk_;
  uint4* room_;
  Row row_;
};

// In place of the problem's map.
__device__ void conclude(const DivergenceProblem& problem, int64_t place, const Chunk& chunk,
                         const double* sums) {
  const int64_t row = problem.targets.order.row_at(place);
  problem.write_row(row, place, sums, chunk.counts);
  const auto save = [&](const SavedRows& saved, int model, double extra) {
    saved.write(problem.rows, row,
                {chunk.counts ? chunk.normalisers[model].max : -kInfinity<float>,
                 chunk.counts ? chunk.found.rests[model] : -1, extra, 1});
  };
  save(problem.targets.saved, 0, sums[Sums::kStudent]);
  save(problem.teacher_saved, 1, 0);
}

template <class T, bool kPlain, Pass kPass>
__global__ __maxnreg__(kPlain ? 72 : 96) void divergence_kernel(
    int64_t first_block, const __grid_constant__ DivergenceProblem problem,
    const __grid_constant__ PairPlan plan) {
  __shared__ uint4 rooms[kPairWarps][kPairVectors];
  alignas(Chunk) __shared__ std::byte of_warps[kPairWarps][kWarpSize * sizeof(Chunk)];
  const int warp = warp_index();
  auto* chunks = reinterpret_cast<Chunk*>(of_warps[warp]);
  const int64_t first = ((first_block + blockIdx.x) * kPairWarps + warp) * plan.warp_chunks;
  await_previous_kernel();
  assume_checked<kPlain>(problem);
  const int64_t all = problem.targets.order.live.among(problem.rows.count) * problem.chunks.per_row;
  const int count =
      __shfl_sync(~0U, static_cast<int>(clamped(all - first, 0, plan.warp_chunks)), 0);
  const int lane = lane_index();
  if (lane < count) {
    int64_t place = first + lane;
    const int64_t index = kPass == Pass::kWhole ? 0 : take_digit(place, problem.chunks.per_row);
    chunks[lane] = Chunk::at<kPass>(problem, place, static_cast<int>(index) * plan.chunk_segments);
  }
  __syncwarp();

  const int lanes = plan.vectors.lanes;
  const int shift = __ffs(lanes) - 1;
#pragma unroll 1
  for (int done = 0; done < count; done += kWarpSize >> shift) {
    // Lanes past the last chunk only join the shuffles.
    const int own = done + (lane >> shift);
    Chunk& chunk = chunks[min(own, count - 1)];
    ChunkPass<T, kPlain> pass(problem, plan, chunk, rooms[warp]);
    if constexpr (kPass == Pass::kApply) {
      if (own < count) pass.apply();
    } else if (__any_sync(~0U, chunk.counts) != 0) {
      __syncwarp();
      pass.template measure<kPass == Pass::kWhole>(own < count && (lane & (lanes - 1)) == 0);
    }
  }
  __syncwarp();

  if (kPass == Pass::kApply || lane >= count) return;
  const Chunk& chunk = chunks[lane];
  Totals<double, Sums> totals;
  for (int i = 0; i < Sums::kCount && chunk.counts; ++i) totals.sums[i] = chunk.found.sums[i];
  if constexpr (kPass == Pass::kWhole) {
    conclude(problem, first + lane, chunk, totals.sums);
  } else {
    problem.chunks.totals[first + lane] = totals;
  }
}

}  // namespace

void launch_row_reduction(const Queue& queue, const DivergenceProblem& problem,
                          const PairPlan& plan, Pass pass) {
  const auto kernel_for = [&]<class T, bool kPlain>(T /*element*/, std::bool_constant<kPlain>) {
    if (pass == Pass::kApply) return divergence_kernel<T, kPlain, Pass::kApply>;
    return pass == Pass::kWhole ? divergence_kernel<T, kPlain, Pass::kWhole>
                                : divergence_kernel<T, kPlain, Pass::kMeasure>;
  };
  const auto is_as_given = [](const Distribution& model) {
    return !model.has_score_options() && model.maxima == nullptr;
  };
  const bool is_plain = !problem.mixes && is_as_given(problem) && is_as_given(problem.teacher);
  const auto kernel = visit_narrow_dtype(problem.x.dtype, [&](auto element) {
    return is_plain ? kernel_for(element, std::true_type{})
                    : kernel_for(element, std::false_type{});
  });
  const Grid grid{.blocks = ceil_div(problem.rows.count * problem.chunks.per_row,
                                     kPairWarps * plan.warp_chunks),
                  .threads = kPairWarps * kWarpSize,
                  .dependent = true};
  launch(kernel, queue, grid, problem, plan);
}

}  // namespace softfuse::cuda
