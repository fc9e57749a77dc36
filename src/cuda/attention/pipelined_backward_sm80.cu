// 16-bit attention's backward pass by mma.sync, in five products. A block keeps some keys of k and
// v with their gradients, and the tiles of q and upstream that see them stream past in two stages:
//
//   S = k q^T,  dP = v upstream^T,  dv += P upstream,  dk += dS q,  dq += dS^T k
//
// A warp has 16 keys, so the first four need nothing from other warps. dq sums over all the keys:
// dS passes through shared memory, behind a visit's only barrier, and the warps split the result.
#include "cuda/attention/query_terms.cuh"
#include "cuda/attention/transposed_scores.cuh"
#include "cuda/common/lines.cuh"
#include "cuda/common/swizzled_tile.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kWarps = BackwardShape::kKeys / kWarpRows;
constexpr int kThreads = kWarps * kWarpSize;

struct ListedVisit : Visit {
  std::byte* q;  // Of its matrix.
  std::byte* upstream;
};

// A warp's 16 keys of a bias, with a row for each query. Each four rows swap their halves, so that
// ldmatrix meets eight banks of vectors.
class BiasColumns {
 public:
  __device__ explicit BiasColumns(std::byte* memory) : memory_(memory) {}

  [[nodiscard]] __device__ static unsigned lane() { return lane_index(); }
  [[nodiscard]] __device__ std::byte* at(unsigned row, unsigned half) const {
    return memory_ + (2 * row + (half ^ row / 4 % 2)) * kVectorBytes;
  }
  [[nodiscard]] __device__ std::byte* own(int step) const {
    return at(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2) + step * 16 * 2 * kVectorBytes;
  }

 private:
  std::byte* memory_;
};

template <class T, int kSize>
struct Storage {
  static constexpr int kKeys = BackwardShape::kKeys;
  static constexpr int kRows = BackwardShape{kSize}.rows();
  static constexpr int kListed = 4 * kWarpSize;
  static constexpr bool kStagesBias = true;
  using Columns = BiasColumns;
  using Operand = SwizzledTile<T, kSize>;
  // Its rows are too short for a swizzle, and cp.async does not write them.
  using ScoreGradients = SharedTile<T, kRows>;

  std::byte k[kKeys * Operand::kRowBytes];
  // Of q and upstream. Before the first visit, v passes through here on its way to registers.
  std::byte stages[2][2 * kRows * Operand::kRowBytes];
  T score_gradients[2][kKeys][ScoreGradients::kPitch];
  VisitedRows<kRows> rows[2];
  ListedVisit visits[kListed];
  int found[kListed / kWarpSize];  // By each warp.
  unsigned claim;
};

template <class T, int kSize, CompiledOptions kOptions>
class PipelinedBackward {
 public:
  using Shared = Storage<T, kSize>;
  static_assert(sizeof(Shared) <= BackwardShape::kSharedBytes);

  __device__ static Shared& shared() { return *reinterpret_cast<Shared*>(dynamic_shared_memory()); }

  __device__ __forceinline__ PipelinedBackward(const AttentionGradientProblem& problem,
                                               const NotedBackwardPlan& plan)
      : problem_(problem), plan_(plan) {}

  __device__ __forceinline__ void run(const KeyWorkTile& work_tile) {
    Finder finder(problem_, plan_, work_tile);
    if (!finder.has_candidates()) return;
    stage_keys(work_tile, finder.keys());
    int count = list_visits(finder, work_tile.block);
    values_[0] = Weights<T, kSize>::load(queries(0).from(warp_ * kWarpRows, 0));
    __syncthreads();
#pragma unroll 1
    for (;; count = list_visits(finder, work_tile.block)) {
      visit_all(count);
      if (!finder.has_candidates()) break;
    }
  }

  __device__ __forceinline__ void store(const KeyWorkTile& work_tile) {
    const int key = work_tile.block * kKeys + warp_ * kWarpRows;
    const auto store_one = [&](const Fold& fold, Accumulator<float, kSize>& acc, float factor) {
      if (!fold.is_wanted) return;
      const MatrixView whole = fold.out.at(fold.kept, work_tile.head).moved(work_tile.part);
      acc.map([&](int /*half*/, int /*slot*/, float sum) { return sum * factor; });
      store_by_lines<T, false>(whole.cut({key, key + kWarpRows}, {0, kSize}), acc,
                               dynamic_shared_memory() + warp_ * kSpareBytes);
    };
    store_one(problem_.fold, of_keys_[0], problem_.narrow_scorer.scale);
    store_one(problem_.value_fold, of_values_[0], 1);
  }

 private:
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kRows = Shared::kRows;
  static constexpr bool kMayMask = kOptions != CompiledOptions::kNone;
  // A warp's share of dq has two strips of rows.
  static constexpr int kShareRows = 2 * kWarpRows;
  static constexpr int kShareColumns = kSize * (kRows / kShareRows) / kWarps;

  using Finder = VisitFinder<kRows, kKeys, kMayMask>;
  using Operand = typename Shared::Operand;
  using Scores = TransposedScores<T, Shared, kOptions>;
  using Gradient = Accumulator<float, kSize>[1];

  __device__ static Operand keys() { return {shared().k}; }
  __device__ static Operand queries(int visit) { return {shared().stages[visit % 2]}; }
  __device__ static Operand upstream(int visit) { return queries(visit).from(kRows, 0); }
  __device__ static typename Shared::ScoreGradients score_gradients(int visit) {
    return {shared().score_gradients[visit % 2][0]};
  }

  // A NaN in the padding after so many keys would send q's gradient to be repaired.
  __device__ __forceinline__ void stage_keys(const KeyWorkTile& work_tile, int count) const {
    const int64_t matrix = problem_.fold.matrix(work_tile.head, 0);
    const int first = work_tile.block * kKeys;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      MatrixView own = operand<T>(i == 0 ? problem_.k : problem_.v, problem_.batch, matrix);
      own.rows = min(own.rows, int64_t{first} + count);
      stage_rows<kThreads, kKeys>(i == 0 ? keys() : queries(0), own, first);
    }
    commit_staged();
  }

  // Each of some threads looks at a candidate. Returns how many of those have to be visited.
  __device__ __forceinline__ int list_visits(Finder& finder, int block) const {
    FoundTile found;
    if (threadIdx.x < Shared::kListed) {
      found = finder.look_ahead(static_cast<int>(threadIdx.x), [&](int index, bool masks) {
        return Visit::flags_of(problem_, plan_, index, {block * kKeys, (block + 1) * kKeys}, masks);
      });
    }
    finder.skip(Shared::kListed);
    const unsigned lanes = __ballot_sync(~0U, static_cast<int>(found.index >= 0));
    if (threadIdx.x < Shared::kListed) shared().found[warp_] = __popc(lanes);
    __syncthreads();
    int count = 0;
    int place = __popc(lanes & ((1U << lane_index()) - 1));
#pragma unroll
    for (int warp = 0; warp < Shared::kListed / kWarpSize; ++warp) {
      if (warp == warp_) place += count;
      count += shared().found[warp];
    }
    if (found.index >= 0) shared().visits[place] = describe(found, block);
    show_staged();
    return same_in_warp(count);
  }

  [[nodiscard]] __device__ __forceinline__ ListedVisit describe(FoundTile found, int block) const {
    const RowTile tile = plan_.tiles[found.index];
    const std::byte* mask = nullptr;
    if (kMayMask && (found.flags & Visit::kMasks) != 0) {
      mask = mask_of_tile(problem_, tile.matrix, tile.tile) +
             int64_t{block} * kKeys * size_of(problem_.masking.mask.dtype);
    }
    return {{found.flags, block, tile.matrix, tile.tile, found.turn, mask},
            operand<T>(problem_.q, problem_.batch, tile.matrix).data,
            operand<T>(problem_.upstream, problem_.batch, tile.matrix).data};
  }

  __device__ __forceinline__ void stage(int index, int count) const {
    if (index < count) {
      const ListedVisit& visit = shared().visits[index];
      const auto stage_one = [&](Operand tile, MatrixView matrix, std::byte* data) {
        matrix.data = data;
        stage_rows<kThreads, kRows>(tile, matrix, visit.tile * kRows);
      };
      stage_one(queries(index), problem_.q.first, visit.q);
      stage_one(upstream(index), problem_.upstream.first, visit.upstream);
      // The last warps have no turns to see to.
      if (const int row = kThreads - 1 - static_cast<int>(threadIdx.x); row < kRows) {
        const auto [first, rows] =
            VisitedRows<kRows>::source(problem_, plan_, visit.flags, visit.matrix, visit.tile);
        if (row < rows) {
          copy_vector(shared().rows[index % 2].terms + row,
                      static_cast<const RowTerms<float>*>(first) + row);
        }
      }
    }
    commit_staged();
  }

  __device__ __forceinline__ void visit_all(int count) {
    stage(0, count);
    stage(1, count);
    await_staged(1);
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const bool waits = awaits_turn(index) && !target(index).has_turn(shared().visits[index].turn);
      // With no branch in it, the usual visit can hide its exponentials among its products.
      const int flags = same_in_warp(static_cast<int>(shared().visits[index].flags));
      flags == 0 ? add_to_keys(index, 0) : add_to_keys(index, flags);
      if (waits) target(index).acquire_turn(shared().visits[index].turn);
      show_staged();
      if (index > 0) pass_turn(index - 1);
      stage(index + 2, count);
      if (problem_.wants_queries()) add_to_queries(index);
    }
    __syncthreads();
    if (count > 0) pass_turn(count - 1);
  }

  [[nodiscard]] __device__ __forceinline__ QueryAccumulator<float> target(int index) const {
    const Visit& visit = shared().visits[index];
    return QueryAccumulator<float>::of(plan_, visit.matrix, visit.tile, visit.block);
  }

  // Both of these stall their warps, so two threads share them.
  [[nodiscard]] __device__ __forceinline__ bool awaits_turn(int index) const {
    return threadIdx.x == kWarpSize && problem_.wants_queries() && shared().visits[index].turn != 0;
  }
  __device__ __forceinline__ void pass_turn(int index) const {
    if (threadIdx.x == 0 && problem_.wants_queries())
      target(index).pass_turn(shared().visits[index].block);
  }

  __device__ __forceinline__ void zero_unsafe_rows(int index) const {
    constexpr int kVectors = kSize / kVector<T>;
#pragma unroll 1
    for (auto at = static_cast<int>(threadIdx.x); at < kRows * kVectors; at += kThreads) {
      if (!shared().visits[index].template is_unsafe<kRows>(problem_, plan_, at / kVectors))
        continue;
      for (const Operand tile : {queries(index), upstream(index)})
        *reinterpret_cast<uint4*>(tile.at(at / kVectors, at % kVectors * kVector<T>)) = {};
    }
    __syncthreads();
  }

  // The first four products. Leaves the warp's rows of dS in shared memory.
  __device__ __forceinline__ void add_to_keys(int index, unsigned flags) {
    const Visit& visit = shared().visits[index];
    if ((flags & Visit::kUnsafe) != 0) [[unlikely]]
      zero_unsafe_rows(index);
    const VisitedRows<kRows>& rows = shared().rows[index % 2];
    const auto own = score_gradients(index).from(warp_ * kWarpRows, 0);
    Scores steps(problem_, plan_, visit, rows, flags, Scores::preload(rows, lane_index()), warp_,
                 BiasColumns(own.end(0)));

    Accumulator<float, kRows> scores[1];
    Accumulator<float, kRows> dots[1];
    multiply_strips<kSize, true>(scores, strips_in(keys().from(warp_ * kWarpRows, 0)),
                                 queries(index));
    multiply_strips<true>(dots, values_, upstream(index));
    steps.score(scores[0]);
    const Weights<T, kRows> probabilities[] = {steps.exponentiate(0, scores[0])};
    multiply_strips<false>(of_values_, probabilities, upstream(index));
    const Weights<T, kRows> gradients[] = {steps.differentiate(0, scores[0], dots[0])};
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      *reinterpret_cast<std::uint32_t*>(own.at(row_in_warp(i % 2), column_of(i / 2 * 2))) =
          gradients[0].words[i];
    }
    multiply_strips<false>(of_keys_, gradients, queries(index));
  }

  __device__ __forceinline__ void add_to_queries(int index) const {
    const int first_row = warp_ % (kRows / kShareRows) * kShareRows;
    const int first_column = warp_ / (kRows / kShareRows) * kShareColumns;
    Accumulator<float, kShareColumns> acc[2];
    multiply_strips<kKeys, false>(acc, strips_in<true>(score_gradients(index).from(0, first_row)),
                                  keys().from(0, first_column));
    float* terms = target(index).terms;
    const bool overwrites = shared().visits[index].turn == 0;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      acc[strip].map([&](int /*half*/, int /*slot*/, float sum) {
        return sum * problem_.narrow_scorer.scale;
      });
      QueryTerms<float, 1>{terms, (first_row / kWarpRows + strip) * kWarpSize + lane_index(),
                           kRows / kWarpRows * kWarpSize, static_cast<int>(problem_.depth())}
          .add(acc[strip], first_column, overwrites);
    }
  }

  const AttentionGradientProblem& problem_;
  const NotedBackwardPlan& plan_;
  int warp_ = warp_index();
  Weights<T, kSize> values_[1];
  Gradient of_keys_;
  Gradient of_values_;
};

// A block claims its work tile once it runs, so that none waits for one that has yet to start.
template <class T, int kSize, CompiledOptions kOptions>
__global__ __launch_bounds__(kThreads, 1) void pipelined_backward_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ NotedBackwardPlan plan) {
  PipelinedBackward<T, kSize, kOptions> mainloop(problem, plan);
  const volatile unsigned& claim = mainloop.shared().claim;  // It takes no register on the way.
  if (threadIdx.x == 0) mainloop.shared().claim = atomicAdd(plan.claimed, 1);
  __syncthreads();
  if (plan.work_tile(claim).block >= plan.blocks) return;
  mainloop.run(plan.work_tile(claim));
  mainloop.store(plan.work_tile(claim));
}

__global__ __launch_bounds__(kNoteWarps* kWarpSize) void row_notes_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ NotedBackwardPlan plan) {
  const int index = static_cast<int>(blockIdx.x) * kNoteWarps + warp_index();
  if (index < plan.all_tiles) take_notes(problem, plan, RowTileEntry(problem, plan, index), index);
}

}  // namespace

void launch_pipelined(const Queue& queue, const AttentionGradientProblem& problem,
                      const MatmulPlan& shape, std::byte* workspace) {
  const NotedBackwardPlan plan(problem, shape, workspace);
  clear_tables(queue, plan);
  launch(row_notes_kernel, queue,
         {.blocks = ceil_div(plan.all_tiles, kNoteWarps), .threads = kNoteWarps * kWarpSize},
         problem, plan);
  visit_type_and_size(shape, [&]<class T, class Size>(T, Size) {
    if constexpr (Size::value <= BackwardShape::kWidest) {
      launch(shape.plain
                 ? pipelined_backward_kernel<T, Size::value, CompiledOptions::kNone>
                 : pipelined_backward_kernel<T, Size::value, CompiledOptions::kAllButDropout>,
             queue,
             {.blocks = plan.work_tiles, .threads = kThreads, .shared_bytes = shape.shared_bytes},
             problem, plan);
      launch_query_gradient(query_gradient_kernel<SharedTile<T, Size::value>>, queue, problem, plan,
                            TileShape{sizeof(T), false}.bytes(shape.tiling.rows, Size::value));
    }
  });
}

}  // namespace softfuse::cuda
