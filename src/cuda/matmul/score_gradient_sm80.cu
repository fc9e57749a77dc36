// The gradient of a, of a mask or of a temperature. A block loops over a strip of keys. It makes
// each tile of upstream times v transposed, and differentiates the scores in the same registers.
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {
namespace {

template <class T>
using TileAccumulator = Accumulator<Arithmetic<T>, kDepth<T>>;

// A step multiplies kDepth columns for one tile, while the next step's operands load.
template <class T, bool kPlain>
class Strip {
 public:
  using Real = Arithmetic<T>;
  using Rows = ThreadRows<T, kPlain>;
  using Key = typename Rows::Key;
  using Tile = SharedTile<T, kDepth<T>>;

  __device__ __forceinline__ Strip(const ScoreGradientProblem& problem, const MatmulPlan& plan,
                                   const ScoreTile& strip, int first_row)
      : problem_(problem),
        plan_(plan),
        rows_(problem, strip.matrix, strip.rows.first + first_row),
        terms_{problem.terms<Real>(rows_[0].index), problem.terms<Real>(rows_[1].index)},
        first_row_(first_row),
        a_(operand<T>(problem.a, problem.batch, strip.matrix)
               .cut(strip.rows, {0, problem.length()})),
        upstream_(operand<T>(problem.upstream, problem.batch, strip.matrix)
                      .cut(strip.rows, {0, problem.width()})),
        v_(operand<T>(problem.v, problem.batch, strip.matrix)) {
    const Span seen = overlap(strip.keys, keys_in_warp(problem, strip.matrix, strip.rows));
    end_ = static_cast<Key>(seen.last);
    begin_ = seen.size() == 0 ? end_ : static_cast<Key>(seen.first) & -kDepth<T>;
  }

  // Where shared memory is free.
  __device__ static std::byte* end_of(const ScoreGradientProblem& problem, const MatmulPlan& plan) {
    return upstream_in(plan, problem.panels > 1 ? 2 : 1).end(0);
  }

  // For each tile in turn.
  __device__ __forceinline__ TileAccumulator<T> differentiate(Key key) {
    TileAccumulator<T> gradients;
    if (key < begin_ || key >= end_) return gradients;
    if (key == begin_) {
      __syncthreads();
      stage(key, 0);
    }
#pragma unroll 1
    for (int64_t panel = 0; panel < problem_.panels; ++panel) {
      await_staged();
      __syncthreads();
      const Tile upstream = upstream_for(panel);
      const Tile values = values_in(turn_);
      turn_ ^= 1;
      const bool is_last = panel + 1 == problem_.panels;
      stage(is_last ? key + kDepth<T> : key, is_last ? 0 : panel + 1);
      multiply_add<true>(gradients, Left<T>::template load<false>(upstream.from(first_row_, 0)),
                         values, kDepth<T>, problem_.tf32);
    }
    const Left<T> raw = raw_for(key).read(first_row_, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real scores[kRowSlots<T>];
      Real slopes[kRowSlots<T>];
      raw.get_row(half, scores);
      rows_.score(half, key, scores, slopes);
      rows_.differentiate(problem_, problem_.of, half, key, terms_[half], scores, slopes,
                          gradients);
    }
    return gradients;
  }

  // After differentiate(key).
  [[nodiscard]] __device__ std::byte* spare(Key key) const {
    return raw_for(key).spare(first_row_);
  }

 private:
  static constexpr int kThreads = kTileThreads<T, kPlain>;
  using Raw = RawTile<T, kDepth<T>>;

  __device__ __forceinline__ void stage(Key key, int64_t panel) const {
    if (key >= end_) return;
    const auto keys = static_cast<int>(clamped<Key>(end_ - key, 0, kDepth<T> + Raw::kMargin));
    const int64_t first = panel * kDepth<T>;
    const auto depth = static_cast<int>(clamped(problem_.width() - first, 0, kDepth<T>));
    if (panel == 0) {
      raw_for(key).template stage<kThreads>(a_.columns_from(key, keys), problem_.x.end);
      if constexpr (!kPlain) rows_.prefetch_mask(key);
    }
    if (key == begin_ || !keeps_upstream()) {
      stage_tile<kThreads, kThreads / 2, false>(
          upstream_for(panel), upstream_.columns_from(first, depth), plan_.tiling.rows, kDepth<T>);
    }
    stage_tile<kThreads, kDepth<T>, true>(
        values_in(turn_), v_.rows_from(key, min(keys, kDepth<T>)).columns_from(first, depth),
        kDepth<T>, kDepth<T>);
    commit_staged();
  }

  [[nodiscard]] __device__ bool keeps_upstream() const { return problem_.panels <= 2; }

  // Two stages, each with a tile of a and one of v; and then those of upstream.
  [[nodiscard]] __device__ Raw raw_for(Key key) const {
    return {dynamic_shared_memory() + ((key & kDepth<T>) != 0 ? plan_.stage_bytes : 0), a_};
  }
  [[nodiscard]] __device__ Tile values_in(int stage) const {
    return Tile::in(dynamic_shared_memory() + stage * plan_.stage_bytes).from(plan_.tiling.rows, 0);
  }
  [[nodiscard]] __device__ Tile upstream_for(int64_t panel) const {
    return upstream_in(plan_, keeps_upstream() ? static_cast<int>(panel) : turn_);
  }
  __device__ static Tile upstream_in(const MatmulPlan& plan, int place) {
    return Tile::in(dynamic_shared_memory() + 2 * plan.stage_bytes)
        .from(place * plan.tiling.rows, 0);
  }

  const ScoreGradientProblem& problem_;
  const MatmulPlan& plan_;
  Rows rows_;
  RowTerms<Real> terms_[2];
  int first_row_;
  MatrixView a_;
  MatrixView upstream_;
  MatrixView v_;
  Key begin_;
  Key end_;
  int turn_ = 0;
};

template <class T, bool kPlain>
__global__
__launch_bounds__(kTileThreads<T, kPlain>, kTileBlocks<T, kPlain>) void score_gradient_kernel(
    int64_t first_block, const __grid_constant__ ScoreGradientProblem problem,
    const __grid_constant__ MatmulPlan plan) {
  using Own = Strip<T, kPlain>;
  constexpr int kSums = kDepth<T> / 2;
  const FoldWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  const int first_row = warp_index() * kWarpRows;
  const MatrixView target =
      work_tile.target.cut({first_row, first_row + kWarpRows}, {0, work_tile.target.columns});

  // A sum lays all of its tiles over one another. It waits in shared memory, to spare registers.
  const bool sums = !kPlain && problem.sums();
  auto* waiting = reinterpret_cast<Arithmetic<T>*>(Own::end_of(problem, plan)) + threadIdx.x;
  for (int i = 0; i < kSums && sums; ++i) waiting[i * blockDim.x] = 0;

#pragma unroll 1
  for (int64_t visit = work_tile.visits.first;
       visit < (kPlain ? work_tile.visits.first + 1 : work_tile.visits.last); ++visit) {
    const ScoreTile tile = problem.tile(work_tile, kPlain ? 0 : visit);
    const auto columns = static_cast<int>(overlap(tile.keys, {0, problem.length()}).size());
    Own strip(problem, plan, tile, first_row);
#pragma unroll 1
    for (int at = 0; at < columns; at += kDepth<T>) {
      TileAccumulator<T> gradients = strip.differentiate(tile.keys.first + at);
      if (sums) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) waiting[i * blockDim.x] += gradients.values[i];
      } else {
        store_accumulator<T, true>(target.columns_from(at, min(columns - at, kDepth<T>)), gradients,
                                   strip.spare(tile.keys.first + at));
      }
    }
  }

  if (!sums) return;
  TileAccumulator<T> total;
#pragma unroll
  for (int i = 0; i < kSums; ++i) total.values[i] = waiting[i * blockDim.x];
  if (problem.sums_keys) add_keys_into_first(total);
  store_accumulator<T, true>(target, total,
                             SharedTile<T, kDepth<T>>::in(dynamic_shared_memory()).end(first_row));
}

}  // namespace

void launch_matmul(const Queue& queue, const ScoreGradientProblem& problem,
                   const MatmulPlan& plan) {
  launch_form(queue, problem, plan, []<class T, class Plain>(T, Plain) {
    return score_gradient_kernel<T, Plain::value>;
  });
}

}  // namespace softfuse::cuda
